"""List, show, verify, compare, average or export checkpoints."""

import json
import math
import textwrap
import time
from collections.abc import Sequence
from typing import Annotated, Literal

import tyro
from rich.filesize import decimal as size

import checkpointing
from checkpointing import Checkpoint, CheckpointError, DamagedError, list_checkpoints
from checkpointing.internal import PrunedError, despite_pruning, documents
from summaries.internal import mask_secrets
from trainers.cli.flags import parse, pick
from trainers.cli.setup import import_tensorflow
from trainers.cli.terminal import one_line, print_table

Step = int | Literal["best"]
PathArg = Annotated[str, tyro.conf.arg(metavar="PATH")]
StepArg = Annotated[Step | None, tyro.conf.arg(metavar="N|best")]


def list_(path: PathArg, /) -> None:
    """List the checkpoints in a folder.

    Args:
        path: A run's folder or a folder of checkpoints, as a path or URL.
    """
    listed = list_checkpoints(path)
    ours = [each for each in listed if each.step is not None]
    names = sorted({name for each in ours for name in each.metrics})
    rows = [["step", "saved", "size", *names, ""]] if ours else []
    for each in ours:
        if each.status == "saved":
            saved = time.strftime("%F %T", time.localtime(each.time))
            metrics = [f"{each.metrics[n]:.6g}" if n in each.metrics else "" for n in names]
            marks = ", ".join(["best"] * each.best + ["latest"] * (each is ours[-1]))
            rows.append([str(each.step), saved, size(each.size), *metrics, marks])
        else:
            rows.append([str(each.step), "", "", *[""] * len(names), each.status])
    print_table(rows)
    for each in listed[len(ours) :]:
        label = "stock checkpoint" if each.status == "stock" else each.status
        print(f"{label}: {each.location.rpartition('/')[2]}")


@despite_pruning
def show(path: PathArg, /, step: StepArg = None) -> None:
    """Show the keys, shapes and types in one checkpoint. It may be a stock one.

    Args:
        path: A run's folder, a folder of checkpoints, or one checkpoint.
        step: Which checkpoint; by default the latest.
    """
    checkpoint = _open(path, step)
    specs = checkpoint.specs
    count = sum(math.prod(spec.shape) for spec in specs.values())
    total = size(sum(spec.nbytes for spec in specs.values()))
    print(f"{checkpoint}: {len(specs):,} tensors, {count:,} values, {total}")
    for name, value in checkpoint.metrics.items():
        print(f"{one_line(name)} = {value:.6g}")
    print()
    rows = [[key, spec.dtype, str(spec.shape)] for key, spec in specs.items()]
    for key, document in documents(checkpoint).items():
        text = json.dumps(mask_secrets(document, key))
        rows.append([key, "state_dict", textwrap.shorten(text, 60)])
    print_table(sorted(rows))


@despite_pruning
def verify(path: PathArg, /, step: StepArg = None) -> int:
    """Check every byte against its checksum. The status is 1 if any checkpoint is damaged.

    Args:
        path: A run's folder, a folder of checkpoints, or one checkpoint.
        step: Which checkpoint; by default all.
    """
    statuses = []
    for location, chosen in (wanted := _each(path) if step is None else [(path, step)]):
        try:
            checkpoint = _open(location, chosen)
            checkpoint.verify()
            print(f"{checkpoint} is sound.")
            statuses.append(0)
        except DamagedError as error:
            print(error)
            statuses.append(1)
        except PrunedError:
            if not statuses and chosen == wanted[-1][1]:  # Nothing at all was left to verify.
                raise
    return max(statuses)


@despite_pruning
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
    sides = _open(first, chosen[0]), _open(second or first, chosen[1])
    rows = list(sides[0].differences(sides[1]).items())
    print(f"first:  {sides[0]}\nsecond: {sides[1]}\n")
    print_table(rows or [["They are identical."]])
    return 1 if rows else 0


@despite_pruning
def average(
    path: PathArg, /, output: PathArg, steps: tuple[int, ...] = (), last: int | None = None
) -> None:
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
    checkpointing.average(path, output, chosen)
    print(f"Saved the mean of steps {', '.join(map(str, chosen))} in {output}.")


@despite_pruning
def export(
    path: PathArg,
    /,
    output: Annotated[str, tyro.conf.arg(metavar="FILE")],
    step: StepArg = None,
    only: Annotated[tuple[str, ...], tyro.conf.arg(metavar="KEY...")] = (),
    ema: bool = False,
) -> None:
    """Write a checkpoint's weights into one file. It has no optimizer or random state.

    Args:
        path: A run's folder, a folder of checkpoints, or one checkpoint.
        output: A file that ends in .safetensors or .npz.
        step: Which checkpoint; by default the latest.
        only: Write only the weights under these keys.
        ema: Write the optimizer's moving average of each weight.
    """
    checkpoint = _open(path, step)
    chosen = step if checkpoint.step is None else checkpoint.step
    names = checkpointing.export(path, output, chosen, only=only or None, ema=ema)
    print(f"{checkpoint}: wrote {len(names):,} tensors to {output}.")


def _open(path: str, step: Step | None) -> Checkpoint:
    checkpoint = Checkpoint.open(path, step)
    if checkpoint.step is None and not path.endswith((".safetensors", ".npz")):
        import_tensorflow()  # which reads its own checkpoints
    return checkpoint


def _each(path: str) -> list[tuple[str, int | None]]:
    """The arguments of `Checkpoint.open` for each checkpoint at `path`."""
    try:
        listed = list_checkpoints(path)
    except CheckpointError:
        return [(path, None)]  # a file or a stock prefix; or else opening it says what is wrong
    ours = [(path, each.step) for each in listed if each.step is not None]
    stock = [(each.location, each.step) for each in listed if each.status == "stock"]
    return [*ours] or [*stock] or [(path, None)]


def _last(path: str, count: int | None) -> list[int]:
    steps = [each.step for each in list_checkpoints(path) if each.step is not None]
    if len(steps) < (count or 1):
        raise CheckpointError(f"This needs {count or 1} checkpoints, and {path} has {len(steps)}.")
    return steps[-count:] if count else steps


def main(args: list[str]) -> int:
    actions = list_, show, verify, diff, average, export
    commands = {action.__name__.rstrip("_"): action for action in actions}
    summaries = {name: str(run.__doc__).partition(".")[0] for name, run in commands.items()}
    if (name := pick("action", summaries, args, "checkpoints")) is None:
        return 0
    return parse(commands[name], args[1:], f"checkpoints {name}") or 0
