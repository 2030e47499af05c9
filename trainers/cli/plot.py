"""`stepkeeper plot`: curves in a PNG, one panel a tag."""

import io
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import summaries
from trainers.cli import experiments
from trainers.cli.flags import parse
from trainers.cli.seeds import group_seeds

_MOST_PANELS = 36


@dataclass(frozen=True)
class Flags(experiments.Selection):
    """Draws scalar curves into a PNG, one panel a tag. Without --tag, all but time/*."""

    output: str = "plot.png"
    """The file or URL to write."""
    smoothing: float = 0.0
    """The weight of the past in a moving average, from 0 to below 1, as in TensorBoard."""
    seeds: bool = False
    """Draw the mean and standard deviation of runs that differ only in their seed."""
    log_y: bool = False
    """Use logarithmic value axes."""


def main(args: list[str]) -> None:
    flags = parse(Flags, args, "plot")
    if not flags.output.lower().endswith(".png"):
        raise ValueError(f"The plot is a PNG; end --output {flags.output} in .png.")
    file = io.BytesIO()
    draw(flags).savefig(file, format="png", dpi=130)
    experiments.save(flags.output, [file.getvalue()])
    print(flags.output)


def draw(flags: Flags) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("Plots need matplotlib: install Stepkeeper's `plot` extra.") from error

    if not 0 <= flags.smoothing < 1:
        raise ValueError(f"--smoothing is {flags.smoothing}; use 0 or more, and less than 1.")
    runs = experiments.select(flags)
    groups = [(run.name, [run]) for run in runs]
    if flags.seeds:
        seeds = group_seeds(runs, flags.where)
        groups = [(f"{name} (n={len(each)})", each) for name, each in seeds.items()]
    parts = sorted(
        {part for run in runs for part, _ in run.curves}, key=lambda p: (p != "train", p)
    )
    dashes = dict(zip(filter(None, parts), itertools.cycle(["-", "--", ":", "-."]), strict=False))
    tags = sorted({tag for run in runs for _, tag in run.curves})
    if not 0 < len(tags) <= _MOST_PANELS:
        raise ValueError(
            f"{flags.root} has {len(tags)} scalar tags, and a plot takes 1 to {_MOST_PANELS}; "
            "choose them with --tag."
        )

    columns = math.ceil(math.sqrt(len(tags)))
    rows = math.ceil(len(tags) / columns)
    figure = Figure(figsize=(5 * columns + 2.5, 3.6 * rows), layout="constrained")
    legend = {}
    for place, tag in enumerate(tags, 1):
        axes = figure.add_subplot(rows, columns, place, xlabel="step")
        axes.set_title(tag, parse_math=False)
        axes.set_yscale("log" if flags.log_y else "linear")
        axes.grid(alpha=0.25)
        for (number, (name, members)), part in itertools.product(enumerate(groups), parts):
            if curves := [run.curves[part, tag] for run in members if (part, tag) in run.curves]:
                style = {"color": f"C{number}", "linestyle": dashes.get(part, "-")}
                line = _draw_curves(axes, curves, flags.smoothing, style)
                legend[number, part] = line, f"{name}: {part}" if part else name
    lines, names = zip(*(legend[key] for key in sorted(legend)), strict=True)
    for text in figure.legend(lines, names, loc="outside right upper", fontsize="small").texts:
        text.set_parse_math(False)
    return figure


def _draw_curves(
    axes: Any, curves: Sequence[summaries.Series[np.ndarray]], weight: float, style: dict[str, Any]
) -> Any:
    if len(curves) == 1:
        steps, values = curves[0].steps, _smooth(curves[0].values, weight)
        if weight:
            axes.plot(steps, curves[0].values, alpha=0.2, linewidth=0.8, **style)
    else:
        steps, table = _align(curves, weight)
        table = np.ma.masked_invalid(table)
        values, spread = table.mean(axis=0), table.std(axis=0, ddof=1)
        band = values - spread, values + spread
        axes.fill_between(steps, *band, alpha=0.2, color=style["color"], linewidth=0)
    return axes.plot(steps, values, marker="o" if len(steps) == 1 else None, **style)[0]


def _align(
    curves: Sequence[summaries.Series[np.ndarray]], weight: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns all steps, and a row a curve: interpolated between its ends, NaN beyond them."""
    steps = np.unique(np.concatenate([curve.steps for curve in curves]))
    rows = []
    for curve in curves:
        order = np.argsort(curve.steps, kind="stable")
        values = _smooth(curve.values, weight)[order]
        rows.append(np.interp(steps, curve.steps[order], values, left=np.nan, right=np.nan))
    return steps, np.array(rows)


def _smooth(values: np.ndarray, weight: float) -> np.ndarray:
    """Returns an exponential moving average without start-up bias. Non-finite values stay."""
    if not weight:
        return values
    finite = np.isfinite(values)
    sums = itertools.accumulate(values[finite].tolist(), lambda past, new: weight * past + new)
    totals = (1 - weight ** np.arange(1, finite.sum() + 1)) / (1 - weight)
    smoothed = values.copy()
    smoothed[finite] = np.fromiter(sums, float) / totals
    return smoothed
