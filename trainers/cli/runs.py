"""`stepkeeper runs`: one row a run, with the settings that differ and each metric's results."""

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from trainers.cli import experiments
from trainers.cli.flags import parse

_HIGHER_IS_BETTER = re.compile(
    r"(?<![a-z])(acc|accuracy|auc|bleu|dice|f1|m?iou|map|precision|psnr|r2|recall|returns?|"
    r"rewards?|score|ssim)(?![a-z])(?!.*(loss|err))",
    re.IGNORECASE,
)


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
    """Metrics whose best value is the highest, as is assumed of names like accuracy."""
    minimize: experiments.Patterns = ()
    """Metrics whose best value is the lowest, as is assumed of all other names."""
    sort: str | None = None
    """Put the runs with the best value of this metric first."""


def main(args: list[str]) -> None:
    flags = parse(Flags, args, "runs")
    runs = experiments.select(flags.root, flags.run, flags.tag)
    curves = [
        {experiments.label(*key): series for key, series in run.curves.items()} for run in runs
    ]
    metrics = sorted({metric for each in curves for metric in each})
    highest = {metric for metric in metrics if _HIGHER_IS_BETTER.search(metric)}
    highest = (highest | _named(flags.maximize, metrics)) - _named(flags.minimize, metrics)
    bests = [{m: _best(s.values, m in highest) for m, s in each.items()} for each in curves]

    order = list(range(len(runs)))
    if flags.sort:
        metric, *others = sorted(_named((flags.sort,), metrics))
        if others:
            raise ValueError(f"--sort needs one metric; choose from {[metric, *others]}.")
        scores = np.array([best.get(metric, math.nan) for best in bests])
        order = np.argsort(-scores if metric in highest else scores, kind="stable").tolist()

    settings = experiments.differing([run.hparams for run in runs])
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("run")
    for title in ["step", *settings]:
        table.add_column(_cell(title), justify="right")
    for metric in metrics:
        for title in ("last", "max" if metric in highest else "min"):
            table.add_column(_cell(metric) + "\n" + title, justify="right")
    for i in order:
        step = max((int(series.steps.max()) for series in curves[i].values()), default="")
        row = [runs[i].name, step, *(runs[i].hparams.get(name, "") for name in settings)]
        for metric in metrics:
            has = metric in curves[i]
            row += [curves[i][metric].values[-1], bests[i][metric]] if has else ["", ""]
        table.add_row(*map(_cell, row))
    Console(width=1_000_000).print(table)  # a number cut to fit the terminal would mislead


def _named(patterns: tuple[str, ...], metrics: list[str]) -> set[str]:
    """Returns the metrics that match with or without their folder, as `--tag` has it."""
    if not patterns:
        return set()
    bare = {metric: metric.split("/", 1)[-1] for metric in metrics}
    names = experiments.matching("metric", patterns, [*bare, *bare.values()])
    return {metric for metric in metrics if {metric, bare[metric]} & names}


def _best(values: np.ndarray, highest: bool) -> float:
    return float((np.fmax if highest else np.fmin).reduce(values))  # these pass over NaN


def _cell(value: Any) -> Text:
    text = f"{value:.5g}" if isinstance(value, float) else str(value)
    return Text(text if text.isprintable() else repr(text))
