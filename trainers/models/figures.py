"""Plots for the bundled models, which run without them where matplotlib is not installed."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from summaries import SummaryWriter
from trainers.report import Report


def plot(writer: SummaryWriter, name: str, draw: Callable[[Any], None]) -> None:
    """Logs what `draw` puts on a matplotlib `Axes`."""
    if _can_plot():
        from matplotlib.figure import Figure

        figure = Figure(figsize=(4.5, 4))
        figure.subplots_adjust(left=0.17, bottom=0.13, right=0.95, top=0.92)
        draw(figure.add_subplot())
        writer.figure(name, figure)


@functools.cache
def _can_plot() -> bool:
    if not (is_installed := importlib.util.find_spec("matplotlib") is not None):
        print("Plots are left out; `pip install matplotlib` adds them.", file=sys.stderr)
    return is_installed


class Trail:
    """A hook that follows a point in the plane, and plots its "path" at each evaluation.

    The path is its state, so a resumed run draws the same picture.
    """

    def __init__(self, locate: Callable[[], Any], backdrop: Callable[[Any], None]) -> None:
        self._locate = locate
        self._backdrop = backdrop
        self._points = np.array([locate()])

    def state_dict(self) -> dict[str, Any]:
        return {"points": self._points}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._points = state["points"]

    def __call__(self, report: Report) -> None:
        self._points = np.vstack([self._points, self._locate()])
        if report.eval is not None:
            plot(report.eval_writer, "path", self._draw)

    def _draw(self, axes: Any) -> None:
        self._backdrop(axes)
        axes.plot(*self._points.T, color="tab:red", marker="o", markevery=[-1])
