"""`stepkeeper train MODEL`: trains a bundled model, or resumes its run."""

import dataclasses
import re
import sys
import time
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from checkpointing import MismatchError
from trainers import models
from trainers.cli.flags import parse, pick
from trainers.cli.setup import (
    StrategyName,
    describe_device,
    import_tensorflow,
    make_strategy,
    start_tensorflow,
)
from trainers.cli.terminal import filtered


@dataclasses.dataclass(frozen=True)
class Options:
    logdir: str | None = None
    """The run's folder or URL. The default is runs/MODEL."""
    steps: int | None = None
    """Train until the run has had this many steps."""
    epochs: int | None = None
    """Train until the run has had this many epochs."""
    max_time: str | None = None
    """Save and end after this long, such as 3h50m or 90s. The same command then goes on."""
    seed: int = 0
    """For the first weights, the order of the data and dropout."""
    log_every: int | None = None
    """Steps between summaries. Like the next two, it has a default that suits the model."""
    evaluate_every: int | None = None
    """Steps between evaluations."""
    save_every: int | None = None
    """Steps between checkpoints."""
    device: str = "auto"
    """auto (a GPU if there is one), cpu, gpu or gpu:N."""
    mode: Literal["eager", "graph", "xla"] = "graph"
    """How the step runs. `stepkeeper benchmark` shows which is fastest."""
    strategy: StrategyName | None = None
    """Train on several devices, or on the cluster in TF_CONFIG."""
    peer_timeout: float = 300
    """In a cluster, the seconds after which a silent process counts as dead."""
    download: bool = False
    """Fetch the model's public data set into the user's cache, and train on that.
    With it, --data may name another, such as fashion-mnist."""
    allow_changes: bool = False
    """Resume although settings have changed."""
    reopen: bool = False
    """Go on with a run that a hook has stopped."""


def main(args: list[str]) -> None:
    started = time.monotonic()
    if (name := pick("model", models.MODELS, args, "train")) is None:
        return
    import_tensorflow()
    model = models.load(name)
    default = " ".join(f"--{unit} {count}" for unit, count in model.TARGET.items())
    groups = dataclasses.make_dataclass("Flags", [("model", model.Config), ("run", Options)])
    flags = parse(groups, args[1:], f"train {name}", f"{model.__doc__} By default, {default}.")
    config, options = flags.model, flags.run
    if options.steps is not None and options.epochs is not None:
        raise ValueError("Give --steps or --epochs, not both.")
    if options.strategy and not getattr(model, "DISTRIBUTED", False):
        raise ValueError(f"{name} runs on one device only; leave --strategy out.")
    allowed = None if options.max_time is None else _seconds(options.max_time)
    config = _with_data(config, model, name, options.download)
    start_tensorflow(options.device)

    cadences = ("log_every", "evaluate_every", "save_every")
    trainer = models.make_trainer(
        name,
        config,
        seed=options.seed,
        logdir=options.logdir or f"runs/{name}",
        mode=options.mode,
        strategy=options.strategy and make_strategy(options.strategy, options.peer_timeout),
        peer_timeout=options.peer_timeout,
        allow_changes=options.allow_changes,
        **_given(options, *cadences),
    )
    spread = f", with the {options.strategy} strategy" if options.strategy else ""
    print(f"Device: {describe_device()}, in {options.mode} mode{spread}.", file=sys.stderr)
    target: dict[str, Any] = _given(options, "steps", "epochs") or model.TARGET
    # A scheduler's limit includes the start-up.
    left = None if allowed is None else max(allowed - (time.monotonic() - started), 1e-3)
    try:
        report = trainer.train(**target, max_seconds=left, reopen=options.reopen)
    except MismatchError as error:
        if error.keys == ["facts"] and isinstance(error.__cause__, ValueError):
            raise error.__cause__ from None  # `Metadata` has the plainer words.
        raise
    print(f"step\t{report.step}")
    for side, results in (("train", report.train), ("eval", report.eval or {})):
        for key, value in results.items():
            print(f"{side}/{key}\t{value:.6g}")
    if hasattr(model, "check") and report.step >= model.TARGET["steps"]:
        model.check(trainer, report)


def _given(options: Options, *names: str) -> dict[str, int]:
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def _seconds(duration: str) -> float:
    number = r"(\d+(?:\.\d+)?)"
    match = re.fullmatch("".join(f"(?:{number}{unit} *)?" for unit in "dhms"), duration.lower())
    if not (match and match[0]):
        raise ValueError(f"--max-time is {duration!r}; give it with units, such as 3h50m or 90s.")
    counts = map(float, match.groups("0"))
    return sum(count * unit for count, unit in zip(counts, (86400, 3600, 60, 1), strict=True))


def _with_data(config: Any, model: ModuleType, name: str, download: bool) -> Any:
    """Fetches what was asked for, and makes paths absolute so that any folder can use the run."""
    paths = {key: value for key, value in vars(config).items() if isinstance(value, Path)}
    if download:
        from trainers.datasets.download import fetch
        from trainers.datasets.registry import REGISTRY

        if not (downloads := getattr(model, "DOWNLOADS", {})):
            raise ValueError(f"{name} has no data to download; leave --download out.")
        for key, data_set in downloads.items():
            wanted = str(paths.get(key, data_set))
            with filtered(False):  # for the progress bar
                paths[key] = fetch(wanted) if wanted in REGISTRY else paths[key]
    return dataclasses.replace(
        config, **{key: path.expanduser().resolve() for key, path in paths.items()}
    )
