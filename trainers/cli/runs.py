"""`stepkeeper runs`: one row a run, with the settings that differ and each metric's results."""

import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from checkpointing.internal import mode_by_name, recorded_ranking
from trainers.cli import experiments
from trainers.cli.experiments import CurveKey, Experiment, label, matching_tags
from trainers.cli.flags import parse
from trainers.cli.terminal import one_line
from trainers.run.folder import RunFolder

_GAP = 2  # between two columns


@dataclass(frozen=True)
class Flags(experiments.Selection):
    """Tabulates runs: the hyperparameters that differ, and each metric's last and best value."""

    maximize: experiments.Patterns = ()
    """Metrics whose best value is the highest, where neither checkpoints nor names say so."""
    minimize: experiments.Patterns = ()
    """Metrics whose best value is the lowest, likewise."""
    sort: str | None = None
    """Put the runs with the best value of this metric first."""


class _Column(NamedTuple):
    title: str
    subtitle: str
    cells: list[str]

    @property
    def width(self) -> int:
        return max(map(cell_len, (self.title, self.subtitle, *self.cells)))


def main(args: list[str]) -> None:
    flags = parse(Flags, args, "runs")
    runs = experiments.select(flags)
    modes = _modes(flags, runs)
    if flags.sort:
        runs = _sorted(runs, flags.sort, modes)

    steps = [max((int(s.steps.max()) for s in run.curves.values()), default="") for run in runs]
    groups = [[_column("", "step", steps)]]
    if any(parents := [_parent(run, flags.root) for run in runs]):
        groups.append([_column("", "parent", parents)])
    for name in experiments.differing([run.hparams for run in runs]):
        groups.append([_column("", name, [run.hparams.get(name, "") for run in runs])])
    for key in modes:
        title, mode = label(*key), modes[key] or "min"
        lasts = [run.curves[key].values[-1] if key in run.curves else "" for run in runs]
        bests = [_best(run, key, mode) if key in run.curves else "" for run in runs]
        groups.append([_column(title, "last", lasts), _column(title, mode, bests)])
    names = _column("", "run", [run.name for run in runs])

    if sys.stdout.isatty():
        console = Console()
        for number, table in enumerate(_fitted(names, groups, console.width)):
            console.line(bool(number))
            console.print(table)
    else:
        Console(width=1_000_000).print(_table([names, *itertools.chain(*groups)]))


def _modes(flags: Flags, runs: list[Experiment]) -> dict[CurveKey, str | None]:
    """Returns each metric's direction: by the flags, the runs' checkpoints, or else its name."""
    keys = sorted({key for run in runs for key in run.curves}, key=lambda key: label(*key))
    recorded: dict[CurveKey, set[str]] = {key: set() for key in keys}
    for run in runs:
        if ranking := recorded_ranking(f"{run.location}/checkpoints"):
            for part, tag in run.curves:
                if ranking["metric"] in (tag, f"val_{tag}", label(part, tag)):
                    recorded[part, tag].add(ranking["mode"])
    modes = {
        key: seen.pop() if len(seen) == 1 else mode_by_name(label(*key))
        for key, seen in recorded.items()
    }
    for mode, patterns in ("max", flags.maximize), ("min", flags.minimize):
        if patterns:
            modes |= dict.fromkeys(matching_tags(patterns, keys), mode)
    return modes


def _sorted(
    runs: list[Experiment], pattern: str, modes: dict[CurveKey, str | None]
) -> list[Experiment]:
    """Puts the runs with the best value of a metric first, and those without one last."""
    key, *others = matching_tags([pattern], modes)
    if others:
        names = ", ".join(label(*each) for each in (key, *others))
        raise ValueError(f"--sort needs one metric; choose from {names}.")
    if (mode := modes[key]) is None:
        raise ValueError(
            f"--sort cannot tell whether a lower or a higher {label(*key)!r} is better. "
            "Name it in --minimize or --maximize."
        )
    scores = np.array([_best(run, key, mode) if key in run.curves else math.nan for run in runs])
    return [runs[i] for i in np.argsort(-scores if mode == "max" else scores, kind="stable")]


def _fitted(names: _Column, groups: list[list[_Column]], width: int) -> Iterator[Table]:
    """Yields tables that each fit into `width`. Long text is folded, and no number is cut."""
    left = min(names.width, width // 3)
    blocks: list[list[_Column]] = []
    room = 0
    for first, *others in groups:
        group = [first, *(column._replace(title="") for column in others)]
        needed = sum(_GAP + column.width for column in group)
        if needed > room:
            blocks.append([])
            room = width - left
        blocks[-1] += group
        room -= needed
    for block in blocks:
        table = _table([names, *block], skip_empty=block is not blocks[0])
        table.columns[0].max_width = left
        yield table


def _table(columns: list[_Column], skip_empty: bool = False) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for number, column in enumerate(columns):
        header = Text(f"{column.title}\n{column.subtitle}".lstrip("\n"))
        table.add_column(header, justify="right" if number else "left", overflow="fold")
    for row in zip(*(column.cells for column in columns), strict=True):
        if any(row[1:]) or not skip_empty:
            table.add_row(*map(Text, row))
    return table


def _parent(run: Experiment, root: str) -> str:
    """Returns a fork's parent and step, as in `base@1200`."""
    if not (origin := RunFolder(run.location).origin()):
        return ""
    name = origin.parent.removeprefix(f"{RunFolder(root).absolute}/")
    return f"{name}@{origin.step}{'' if origin.complete else ' (unfinished)'}"


def _best(run: Experiment, key: CurveKey, mode: str) -> float:
    pick = np.fmax if mode == "max" else np.fmin  # These pass over NaN.
    return float(pick.reduce(run.curves[key].values))


def _column(title: str, subtitle: str, values: Sequence[Any]) -> _Column:
    cells = [f"{value:.5g}" if isinstance(value, float) else str(value) for value in values]
    return _Column(one_line(title), one_line(subtitle), list(map(one_line, cells)))
