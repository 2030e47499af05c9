"""`stepkeeper benchmark MODEL`: examples a second in each mode, to help choose one."""

import dataclasses
import json
import sys
from typing import Literal

from trainers import models
from trainers.cli.flags import parse, pick
from trainers.cli.setup import describe_device, import_tensorflow, start_tensorflow
from trainers.cli.terminal import print_table

Mode = Literal["eager", "graph", "xla"]
CHOICES = models.MODELS | {"resnet50": "Keras's ResNet-50, on generated images"}


@dataclasses.dataclass(frozen=True)
class Options:
    modes: tuple[Mode, ...] = ("eager", "graph", "xla")
    """Which to time."""
    seconds: float = 3.0
    """How long to time each cell, after its warm-up."""
    device: str = "auto"
    """auto (a GPU if there is one), cpu, gpu or gpu:N."""
    format: Literal["table", "json"] = "table"


def main(args: list[str]) -> None:
    if (name := pick("model", CHOICES, args, "benchmark")) is None:
        return
    import_tensorflow()
    from trainers.benchmark import resnet50, throughput

    model = resnet50 if name == "resnet50" else models.load(name)
    groups = dataclasses.make_dataclass("Flags", [("model", model.Config), ("timing", Options)])
    flags = parse(groups, args[1:], f"benchmark {name}", f"Times {name} in each mode.")
    options: Options = flags.timing
    # XLA has no deterministic gradient for ResNet's max pooling.
    start_tensorflow(options.device, deterministic=name != "resnet50" or "xla" not in options.modes)

    rows = []
    for mode in options.modes:
        print(f"Timing {name} in {mode} mode on {describe_device()}.", file=sys.stderr)
        rates = throughput.measure(model, flags.model, mode, options.seconds)
        rows.append({"model": name, "mode": mode, **dataclasses.asdict(rates)})
    if options.format == "json":
        print(json.dumps(rows, indent=2))
        return
    cells = [[row["mode"], _cell(row["forward"]), _cell(row["training"])] for row in rows]
    print_table([["mode", "forward, examples/s", "training, examples/s"], *cells])
    for row in filter(lambda row: row["error"], rows):
        print(f"{row['mode']}: {row['error']}")


def _cell(rate: float | None) -> str:
    return "cannot run" if rate is None else f"{rate:,.{0 if rate >= 100 else 2}f}"
