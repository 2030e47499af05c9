"""`stepkeeper train MODEL`: trains a bundled model, or resumes its run."""

import dataclasses
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from trainers import models
from trainers.cli.flags import parse, pick
from trainers.cli.setup import StrategyName, import_tensorflow, make_strategy, start_tensorflow


@dataclasses.dataclass(frozen=True)
class Options:
    logdir: str | None = None
    """The run's folder or URL. The default is runs/MODEL."""
    steps: int | None = None
    """Train until the run has had this many steps."""
    epochs: int | None = None
    """Train until the run has had this many epochs."""
    seed: int = 0
    log_every: int | None = None
    """Steps between summaries. Like the next two, it has a default that suits the model."""
    evaluate_every: int | None = None
    """Steps between evaluations."""
    save_every: int | None = None
    """Steps between checkpoints."""
    device: str = "auto"
    """auto (a GPU if there is one), cpu, gpu or gpu:N."""
    mode: Literal["eager", "graph", "xla"] = "graph"
    strategy: StrategyName | None = None
    """Train on several devices, or on the cluster in TF_CONFIG."""
    peer_timeout: float = 300
    """In a cluster, the seconds after which a silent process counts as dead."""
    download: bool = False
    """Fetch the model's public data set into the user's cache, and train on that.
    With it, --data may name another, such as fashion-mnist."""
    allow_changes: bool = False
    """Resume although settings have changed."""


def main(args: list[str]) -> None:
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
    config = _with_data(config, model, name, options.download)
    start_tensorflow(options.device, xla=options.mode == "xla")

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
    report = trainer.train(**_given(options, "steps", "epochs") or model.TARGET)
    print(f"step\t{report.step}")
    for side, results in (("train", report.train), ("eval", report.eval or {})):
        for key, value in results.items():
            print(f"{side}/{key}\t{value:.6g}")


def _given(options: Options, *names: str) -> dict[str, int]:
    return {name: value for name in names if (value := getattr(options, name)) is not None}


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
            paths[key] = fetch(wanted) if wanted in REGISTRY else paths[key]
    return dataclasses.replace(config, **{key: path.resolve() for key, path in paths.items()})
