"""The `stepkeeper` command.

Each subcommand is a module of this package with a `main(args)`. Only the one that is asked for
is imported, so those that need no TensorFlow start without it.
"""

import importlib
import importlib.metadata
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from trainers.cli.flags import pick
from trainers.cli.terminal import filtered, harmless

COMMANDS = {
    "train": "Train a bundled model, or resume its run",
    "evaluate": "Evaluate a run's checkpoints, once or as they appear",
    "predict": "Use a trained run on new input",
    "benchmark": "Time a model in eager, graph and XLA mode",
    "status": "Say which runs are running, finished, stopped, failed or killed",
    "stop": "Make a running job save and exit",
    "runs": "Tabulate runs: hyperparameters, last and best values",
    "show": "Print a run's attempts and changes, and whether it is exact",
    "export": "Write every scalar point as CSV, JSON lines or Parquet",
    "plot": "Draw curves into a PNG",
    "thin": "Copy logs that are too large to open, with fewer points",
    "diff": "Show where two runs part: settings, curves and variables",
    "fork": "Start a new run from a checkpoint of another",
    "rewind": "Set a run back to an earlier checkpoint",
    "checkpoints": "List, show, verify, compare, average or export checkpoints",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one subcommand and returns the exit status."""
    warnings.formatwarning = lambda message, *_, **__: harmless(f"Warning: {message}\n")
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding == "ascii":
        sys.stdout.reconfigure(errors="backslashreplace")
    with filtered():
        return _run(list(sys.argv[1:] if argv is None else argv))


def _run(args: list[str]) -> int:
    try:
        if args[:1] == ["--version"]:
            return _print_versions()
        if (name := pick("command", COMMANDS, args)) is None:
            print("\n`stepkeeper --version` prints the versions in use.")
            return 0
        return importlib.import_module(f"{__name__}.{name}").main(args[1:]) or 0
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        if os.environ.get("STEPKEEPER_DEBUG"):
            raise
        message = str(error)
        if isinstance(error, OSError) and error.strerror and error.filename:
            message = f"{error.filename}: {error.strerror}; check the path."
        print(f"stepkeeper: {message}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        # Dying of the signal, unlike exiting with its status, also ends a shell's loop.
        sys.stdout.flush()
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
        return 128 + signal.SIGINT


def _print_versions() -> int:
    """Ours, and those of the libraries on which the last bits of a run depend."""
    print(f"stepkeeper {importlib.metadata.version('stepkeeper')}")
    for name in ("tensorflow", "tensorflow-cpu", "keras", "numpy"):
        for installed in list(importlib.metadata.distributions(name=name))[:1]:
            print(name, installed.version)
    return 0
