"""The `stepkeeper` command.

Each subcommand is a module of this package with a `main(args)`. Only the one that is asked for
is imported, so those that need no TensorFlow start without it.
"""

import importlib
import os
import signal
import sys
from collections.abc import Sequence

from trainers.cli.flags import pick
from trainers.cli.setup import import_tensorflow

COMMANDS = {
    "train": "Train a bundled model, or resume its run",
    "evaluate": "Evaluate a run's checkpoints, once or as they appear",
    "predict": "Use a trained run on new input",
    "benchmark": "Time a model in eager, graph and XLA mode",
    "runs": "Tabulate runs: hyperparameters, last and best values",
    "export": "Write every scalar point as CSV, JSON lines or Parquet",
    "plot": "Draw curves into a PNG",
    "checkpoints": "List, show, verify, compare or average checkpoints",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one subcommand and returns the exit status."""
    args = list(sys.argv[1:] if argv is None else argv)
    try:
        if (name := pick("command", COMMANDS, args)) is None:
            return 0
        if name == "checkpoints":  # The others import it themselves, once they need it.
            import_tensorflow()
        return importlib.import_module(f"{__name__}.{name}").main(args[1:]) or 0
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        if os.environ.get("STEPKEEPER_DEBUG"):
            raise
        print(f"stepkeeper: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        # Dying of the signal, unlike exiting with its status, also ends a shell's loop.
        sys.stdout.flush()
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
        return 128 + signal.SIGINT
