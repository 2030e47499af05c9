"""`stepkeeper runs`: a row for each run or setting, with each metric's results."""

import collections
import json
import math
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from checkpointing.internal import mode_by_name, recorded_ranking
from trainers.cli import cells, experiments, table
from trainers.cli.experiments import CurveKey, Experiment, label, matching_tags
from trainers.cli.flags import parse
from trainers.cli.seeds import group_seeds
from trainers.cli.table import Group, column
from trainers.run.folder import RunFolder

_COUNTER = re.compile(
    r"(^|[/_])(epochs?|steps?|iterations?|episodes?|lr)$|learning_rate|^gradient_norm/", re.I
)


@dataclass(frozen=True)
class Flags(experiments.Selection):
    """Tabulates runs: the hyperparameters that differ, and each metric's last and best value."""

    maximize: experiments.Patterns = ()
    """Metrics whose best value is the highest, where neither checkpoints nor names say so."""
    minimize: experiments.Patterns = ()
    """Metrics whose best value is the lowest, likewise."""
    sort: str | None = None
    """Put the runs with the best value of this metric first."""
    seeds: bool = False
    """One row for runs that differ only in their seed, with means and standard deviations."""
    format: Literal["table", "csv", "json"] = "table"
    """csv and json have every setting and every digit."""
    all: bool = False
    """In a terminal, put the columns that do not fit into further tables."""


class _Metric(NamedTuple):
    """Its `mode` says whether the "min" or the "max" is best. A counter has neither."""

    key: CurveKey
    mode: str | None

    @property
    def name(self) -> str:
        return label(*self.key)

    @property
    def figures(self) -> list[str]:
        if self.mode is None and _COUNTER.search(self.key[1]):
            return ["last"]
        return ["last", self.mode or "min"]


class _Spread(NamedTuple):
    mean: float
    std: float | None
    runs: int


@dataclass
class _Row:
    """One run, or the seeds of one setting."""

    name: str
    members: list[Experiment]

    @property
    def steps(self) -> list[int]:
        return [step for run in self.members if (step := run.step) is not None]

    @property
    def status(self) -> str | None:
        """Of seeds in several states, it counts those that have not finished."""
        states = collections.Counter(run.status.state for run in self.members if run.status)
        if len(states) < 2:
            return next(iter(states), None)
        return ", ".join(f"{n} {state}" for state, n in states.items() if state != "finished")

    @property
    def settings(self) -> dict[str, Any]:
        every = [run.settings for run in self.members]
        differing = experiments.differing(every)
        return {k: x for each in every for k, x in each.items() if k not in differing}

    def spread(self, key: CurveKey, figure: str) -> _Spread | None:
        """The lowest and the highest of a curve pass over NaN. The mean of seeds does not."""
        pick: Any = {"last": lambda x: x[-1], "min": np.fmin.reduce, "max": np.fmax.reduce}[figure]
        if not (values := [pick(x.curves[key].values) for x in self.members if key in x.curves]):
            return None
        with np.errstate(all="ignore"):
            std = float(np.std(values, ddof=1)) if len(values) > 1 else None
            return _Spread(float(np.mean(values)), std, len(values))


def main(args: list[str]) -> None:
    flags = parse(Flags, args, "runs")
    if flags.sort and flags.tag:
        flags = replace(flags, tag=(*flags.tag, flags.sort))
    runs = experiments.select(flags)
    metrics = _metrics(flags, runs)
    groups = [(run.name, [run]) for run in runs]
    if flags.seeds:
        groups = [*group_seeds(runs, flags.where).items()]
    rows = [_Row(name, members) for name, members in groups]
    if flags.sort:
        first = _sorting_metric(flags.sort, metrics)
        metrics.sort(key=lambda metric: metric != first)
        rows = _sorted(rows, first)
    if flags.format == "table":
        names = column("", "setting" if flags.seeds else "run", [row.name for row in rows])
        # Where no metric has a direction, nothing tells which of them matter.
        everything = flags.all or bool(flags.tag) or not any(metric.mode for metric in metrics)
        table.show(names, list(_groups(rows, metrics, flags)), everything=everything)
        return
    objects = [_as_object(row, metrics, flags) for row in rows]
    if flags.format == "json":
        print(json.dumps(cells.for_json(objects), indent=2))
    else:
        sys.stdout.write("".join(f"{cells.csv_line(line)}\n" for line in _flattened(objects)))


def _metrics(flags: Flags, runs: list[Experiment]) -> list[_Metric]:
    """The most telling first. A direction comes from the flags, the checkpoints, or the name."""
    keys = sorted({key for run in runs for key in run.curves}, key=lambda key: label(*key))
    recorded: dict[CurveKey, set[str]] = {key: set() for key in keys}
    for run in runs:
        if ranking := recorded_ranking(f"{run.location}/checkpoints"):
            for part, tag in run.curves:
                names = tag, f"val_{tag.removeprefix('epoch_')}", label(part, tag)
                if ranking["metric"] in names:
                    recorded[part, tag].add(ranking["mode"])
    modes = {
        key: next(iter(seen)) if len(seen) == 1 else mode_by_name(label(*key))
        for key, seen in recorded.items()
    }
    for mode, patterns in ("max", flags.maximize), ("min", flags.minimize):
        if patterns:
            modes |= dict.fromkeys(matching_tags(patterns, keys), mode)

    def order(metric: _Metric) -> tuple[bool, ...]:
        is_counter, is_training = len(metric.figures) == 1, metric.key[0] == "train"
        return is_counter, not metric.mode, is_training, not recorded[metric.key]

    return sorted((_Metric(key, mode) for key, mode in modes.items()), key=order)


def _sorting_metric(pattern: str, metrics: list[_Metric]) -> _Metric:
    keys = matching_tags([pattern], (metric.key for metric in metrics))
    metric, *others = (metric for metric in metrics if metric.key in keys)
    if others:
        names = ", ".join(each.name for each in (metric, *others))
        raise ValueError(f"--sort needs one metric; choose from {names}.")
    if metric.mode is None:
        raise ValueError(
            f"--sort cannot tell whether a lower or a higher {metric.name!r} is better. "
            "Name it in --minimize or --maximize."
        )
    return metric


def _sorted(rows: list[_Row], metric: _Metric) -> list[_Row]:
    """Puts the rows with the best mean of a metric first, and those without one last."""
    spreads = (row.spread(metric.key, metric.figures[-1]) for row in rows)
    scores = np.array([spread.mean if spread else math.nan for spread in spreads])
    return [rows[i] for i in np.argsort(-scores if metric.mode == "max" else scores, kind="stable")]


def _parent(run: Experiment, root: str) -> str | None:
    """Returns a fork's parent and step, as in `base@1200`."""
    if not (origin := run.history.origin):
        return None
    name = origin.parent.removeprefix(f"{RunFolder(root).absolute}/")
    return f"{name}@{origin.step}{'' if origin.complete else ' (unfinished)'}"


# For a person.


def _groups(rows: list[_Row], metrics: list[_Metric], flags: Flags) -> Iterator[Group]:
    if flags.seeds:
        yield Group([column("", "n", [len(row.members) for row in rows])], 0)
    ends = [sorted({min(row.steps), max(row.steps)}) if row.steps else [] for row in rows]
    yield Group([column("", "step", ["-".join(map(str, each)) for each in ends])], 0)
    if not flags.seeds and any(parents := [_parent(x.members[0], flags.root) or "" for x in rows]):
        yield Group([column("", "parent", parents)], 1)
    if any(states := [row.status or "" for row in rows]):
        yield Group([column("", "status", states)], 3 if set(states) == {"finished"} else 0)
    if not flags.seeds:  # Else a row's name has its settings.
        every = [row.settings for row in rows]
        for name in experiments.differing(every):
            yield Group([column("", name, [each.get(name, "") for each in every])], 1)
    for number, metric in enumerate(metrics):
        columns = [
            column(metric.name, figure, [_cell(row, metric.key, figure) for row in rows])
            for figure in metric.figures
        ]
        yield Group(columns, 0 if number == 0 else 2 if metric.mode else 4)


def _cell(row: _Row, key: CurveKey, figure: str) -> str:
    if (spread := row.spread(key, figure)) is None:
        return ""
    text = f"{spread.mean:.5g}" if spread.std is None else f"{spread.mean:.4g} ± {spread.std:.2g}"
    return text if spread.runs == len(row.members) else f"{text} (n={spread.runs})"


# For a script.


def _as_object(row: _Row, metrics: list[_Metric], flags: Flags) -> dict[str, Any]:
    results: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for metric in metrics:
        for figure in metric.figures:
            if spread := row.spread(metric.key, figure):
                whole = {"mean": spread.mean, "std": spread.std, "count": spread.runs}
                results[metric.name][figure] = whole if flags.seeds else spread.mean
    names = [run.name for run in row.members]
    head: dict[str, Any] = {"setting": row.name, "count": len(names), "runs": names}
    if not flags.seeds:
        head = {"run": row.name, "parent": _parent(row.members[0], flags.root)}
    head |= {"status": row.status, "step": min(row.steps, default=None)}
    return head | {"settings": row.settings, "metrics": dict(results)}


def _flattened(objects: list[dict[str, Any]]) -> list[list[Any]]:
    """A header and rows. A result's column is named as in "eval/loss min"."""

    def leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if not isinstance(value, dict):
            yield name, value
            return
        for key, item in value.items():
            yield from leaves(f"{name} {key}" if name else key, item)

    heads = [{k: x for k, x in each.items() if not isinstance(x, dict)} for each in objects]
    results = [dict(leaves("", each["metrics"])) for each in objects]
    taken = {name for each in heads + results for name in each}
    settings = [
        {cells.setting_column(name, taken): x for name, x in each["settings"].items()}
        for each in objects
    ]
    header = list({name: None for each in heads + settings + results for name in each})
    merged = (a | b | c for a, b, c in zip(heads, settings, results, strict=True))
    return [header, *([each.get(name) for name in header] for each in merged)]
