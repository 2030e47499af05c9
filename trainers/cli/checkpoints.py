"""List, show, verify, compare or average checkpoints."""

import json
import math
import textwrap
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Literal

import tyro
from rich.filesize import decimal as size

from checkpointing import CheckpointError, DamagedError, catalog, compare
from checkpointing.checkpoint import find_store, open_checkpoint
from trainers.cli.flags import parse, pick

Step = int | Literal["best"]
PathArg = Annotated[str, tyro.conf.arg(metavar="PATH")]
StepArg = Annotated[Step | None, tyro.conf.arg(metavar="N|best")]


def list_(path: PathArg, /) -> int:
    """List the checkpoints in a folder.

    Args:
        path: A run's folder or a folder of checkpoints, as a path or URL.
    """
    store = find_store(path)
    steps, manifests, best = store.steps(), catalog.manifests(store), catalog.best_step(store)
    names = sorted({name for manifest in manifests.values() for name in manifest.metrics})
    rows = [["step", "saved", "size", *names, ""]] if steps else []
    for step in steps:
        if manifest := manifests.get(step):
            saved = time.strftime("%F %T", time.localtime(manifest.time))
            metrics = [f"{manifest.metrics[n]:.6g}" if n in manifest.metrics else "" for n in names]
            marks = ", ".join(["best"] * (step == best) + ["latest"] * (step == steps[-1]))
            rows.append([str(step), saved, size(sum(manifest.files.values())), *metrics, marks])
        else:
            rows.append([str(step), "", "", *[""] * len(names), "damaged"])
    notes = [f"set aside: {name}" for name in catalog.set_aside(store)]
    notes += [f"stock checkpoint: {prefix}" for prefix in catalog.stock_prefixes(store)]
    if not rows and not notes:
        catalog.choose(store, None)  # raises, with the reason
    _print_table(rows)
    for note in notes:
        print(note)
    return 0


def show(path: PathArg, /, step: StepArg = None) -> int:
    """Show the keys, shapes and types in one checkpoint, ours or a stock one.

    Args:
        path: A run's folder, a folder of checkpoints, or one checkpoint.
        step: Which checkpoint; by default the latest.
    """
    checkpoint = open_checkpoint(path, step)
    manifest, specs = checkpoint.manifest, checkpoint.specs
    count = sum(math.prod(spec.shape) for spec in specs.values())
    total = size(sum(spec.nbytes for spec in specs.values()))
    print(f"{checkpoint.where}: {len(specs):,} tensors, {count:,} values, {total}")
    for name, value in manifest.metrics.items() if manifest else ():
        print(f"{name} = {value:.6g}")
    print()
    rows = [[key, spec.dtype.name, str(spec.shape)] for key, spec in specs.items()]
    for key, document in manifest.objects.items() if manifest else ():
        rows.append([key, "state_dict", textwrap.shorten(json.dumps(document), 60)])
    _print_table(sorted(rows))
    return 0


def verify(path: PathArg, /, step: StepArg = None) -> int:
    """Check every byte against its checksum. The status is 1 if any checkpoint is damaged.

    Args:
        path: A run's folder, a folder of checkpoints, or one checkpoint.
        step: Which checkpoint; by default all.
    """
    status = 0
    for location, chosen in _each(path) if step is None else [(path, step)]:
        try:
            checkpoint = open_checkpoint(location, chosen)
            checkpoint.verify()
            print(f"{checkpoint.where} is sound.")
        except DamagedError as error:
            was_pruned = not step and chosen and chosen not in find_store(path).steps()
            if not was_pruned:
                print(error)
                status = 1
    return status


def diff(
    first: PathArg,
    second: Annotated[str | None, tyro.conf.arg(metavar="OTHER")] = None,
    /,
    steps: Annotated[tuple[Step, Step] | None, tyro.conf.arg(metavar="A B")] = None,
) -> int:
    """Compare two checkpoints bit for bit. The status is 1 if they differ.

    Args:
        first: A run's folder, a folder of checkpoints, or one checkpoint.
        second: Another; by default the first again.
        steps: The step on each side; by default the latest of each, or the last two of one folder.
    """
    chosen: Sequence[Step | None] = steps or ([None, None] if second else _last(first, 2))
    sides = open_checkpoint(first, chosen[0]), open_checkpoint(second or first, chosen[1])
    print(f"first:  {sides[0].where}\nsecond: {sides[1].where}\n")
    rows = sorted(compare.differences(*sides))
    _print_table(rows or [["They are identical."]])
    return 1 if rows else 0


def average(
    path: PathArg, /, output: PathArg, steps: tuple[int, ...] = (), last: int | None = None
) -> int:
    """Average the weights of several checkpoints into a new one.

    Args:
        path: A run's folder or a folder of checkpoints.
        output: A new folder for the result.
        steps: Which checkpoints; by default all.
        last: Take this many of the newest instead.
    """
    if last is not None and (steps or last < 1):
        raise ValueError("Give either --steps, or --last with a number from 1 up.")
    chosen = sorted(set(steps)) or _last(path, last)
    compare.average(path, chosen, output)
    print(f"Saved the mean of steps {', '.join(map(str, chosen))} in {output}.")
    return 0


def _each(path: str) -> list[tuple[str, int | None]]:
    """The arguments of `open_checkpoint` for each checkpoint at `path`."""
    store = find_store(path)
    if steps := store.steps():
        return [(path, step) for step in steps]
    stock = [] if catalog.is_single(store) else catalog.stock_prefixes(store)
    return [(f"{store}/{prefix}", None) for prefix in stock] or [(path, None)]


def _last(path: str, count: int | None) -> list[int]:
    store = find_store(path)
    catalog.choose(store, None)  # raises if there are none
    steps = store.steps()
    if count and len(steps) < count:
        raise CheckpointError(f"This needs {count} checkpoints, and {store} has {len(steps)}.")
    return steps[-count:] if count else steps


def _print_table(rows: Iterable[Sequence[str]]) -> None:
    """Plain columns, so that no key is wrapped or cut and `grep` finds them all."""
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def main(args: list[str]) -> int:
    commands: dict[str, Callable[..., int]] = {
        "list": list_,
        "show": show,
        "verify": verify,
        "diff": diff,
        "average": average,
    }
    summaries = {name: str(run.__doc__).partition(".")[0] for name, run in commands.items()}
    if (name := pick("action", summaries, args, "checkpoints")) is None:
        return 0
    return parse(commands[name], args[1:], f"checkpoints {name}")
