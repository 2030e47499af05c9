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
from trainers.cli.flags import parse
from trainers.run.folder import RunFolder

_GAP = 2  # between two columns


@dataclass(frozen=True)
class Flags:
    """Tabulates runs: the hyperparameters that differ, and each metric's last and best value."""

    root: experiments.Root
    """A folder or URL with runs at any depth."""
    run: experiments.Patterns = ()
    """Only these runs; shell patterns work."""
    tag: experiments.Patterns = ()
    """Only these metrics, such as 'loss' or 'eval/*'. By default all but time/*."""
    maximize: experiments.Patterns = ()
    """Metrics whose best value is the highest, where neither checkpoints nor names say so."""
    minimize: experiments.Patterns = ()
    """Metrics whose best value is the lowest, likewise."""
    sort: str | None = None
    """Put the runs with the best value of this metric first."""
    raw: bool = False
    """Keep the points that restarts abandoned."""


class _Column(NamedTuple):
    title: str
    subtitle: str
    cells: list[str]

    @property
    def width(self) -> int:
        return max(map(cell_len, (self.title, self.subtitle, *self.cells)))


def main(args: list[str]) -> None:
    flags = parse(Flags, args, "runs")
    runs = experiments.select(flags.root, flags.run, flags.tag, flags.raw)
    curves = [
        {experiments.label(*key): series for key, series in run.curves.items()} for run in runs
    ]
    metrics = sorted({metric for each in curves for metric in each})
    modes = _modes(flags, runs, metrics)
    highest = {metric for metric in metrics if modes[metric] == "max"}
    bests = [{m: _best(s.values, m in highest) for m, s in each.items()} for each in curves]

    order = list(range(len(runs)))
    if flags.sort:
        metric, *others = sorted(_named((flags.sort,), metrics))
        if others:
            raise ValueError(f"--sort needs one metric; choose from {[metric, *others]}.")
        if modes[metric] is None:
            raise ValueError(
                f"--sort cannot tell whether a lower or a higher {metric!r} is better. "
                "Name it in --minimize or --maximize."
            )
        scores = np.array([best.get(metric, math.nan) for best in bests])
        order = np.argsort(-scores if metric in highest else scores, kind="stable").tolist()

    def column(title: str, subtitle: str, values: Sequence[Any]) -> _Column:
        return _Column(_cell(title), _cell(subtitle), [_cell(values[i]) for i in order])

    steps = [max((int(s.steps.max()) for s in each.values()), default="") for each in curves]
    groups = [[column("", "step", steps)]]
    if any(parents := [_parent(run, flags.root) for run in runs]):
        groups.append([column("", "parent", parents)])
    for name in experiments.differing([run.hparams for run in runs]):
        groups.append([column("", name, [run.hparams.get(name, "") for run in runs])])
    for metric in metrics:
        lasts = [each[metric].values[-1] if metric in each else "" for each in curves]
        best = "max" if metric in highest else "min", [each.get(metric, "") for each in bests]
        groups.append([column(metric, "last", lasts), column(metric, *best)])
    names = column("", "run", [run.name for run in runs])

    if sys.stdout.isatty():
        console = Console()
        for number, table in enumerate(_fitted(names, groups, console.width)):
            console.line(bool(number))
            console.print(table)
    else:
        Console(width=1_000_000).print(_table([names, *itertools.chain(*groups)]))


def _modes(
    flags: Flags, runs: list[experiments.Experiment], metrics: list[str]
) -> dict[str, str | None]:
    """Returns each metric's direction: by the flags, the runs' checkpoints, or else its name."""
    recorded: dict[str, set[str]] = {metric: set() for metric in metrics}
    for run in runs:
        if ranking := recorded_ranking(f"{run.location}/checkpoints"):
            for part, tag in run.curves:
                if ranking["metric"] in (tag, f"val_{tag}", experiments.label(part, tag)):
                    recorded[experiments.label(part, tag)].add(ranking["mode"])
    modes = {m: seen.pop() if len(seen) == 1 else mode_by_name(m) for m, seen in recorded.items()}
    modes |= dict.fromkeys(_named(flags.maximize, metrics), "max")
    return modes | dict.fromkeys(_named(flags.minimize, metrics), "min")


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


def _parent(run: experiments.Experiment, root: str) -> str:
    """Returns a fork's parent and step, as in `base@1200`."""
    if not (origin := RunFolder(run.location).origin()):
        return ""
    name = origin.parent.removeprefix(f"{RunFolder(root).absolute}/")
    return f"{name}@{origin.step}{'' if origin.complete else ' (unfinished)'}"


def _named(patterns: tuple[str, ...], metrics: list[str]) -> set[str]:
    """Returns the metrics that match with or without their folder, as `--tag` has it."""
    if not patterns:
        return set()
    bare = {metric: metric.split("/", 1)[-1] for metric in metrics}
    names = experiments.matching("metric", patterns, [*bare, *bare.values()])
    return {metric for metric in metrics if {metric, bare[metric]} & names}


def _best(values: np.ndarray, highest: bool) -> float:
    return float((np.fmax if highest else np.fmin).reduce(values))  # these pass over NaN


def _cell(value: Any) -> str:
    return experiments.printable(f"{value:.5g}" if isinstance(value, float) else str(value))
