"""Holds what a loop logs until it is needed, so that no step waits for a device."""

import itertools
import numbers
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from trainers.frameworks import is_a
from trainers.own.ranks import Ranks, means
from trainers.watch.digests import as_numpy

Row = dict[str, list[Any]]
"""What one step has logged under each name."""


def hold(name: str, value: Any) -> Any:
    """A value without its graph, which no later update can change."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor) and value.numel() == 1:
        return float(value.item()) if value.is_cpu else value.detach().clone()
    if isinstance(value, float | int | numbers.Real | np.bool_):
        return float(value)
    if is_a(value, "keras.Metric"):
        value = value.result()
    shape = getattr(value, "shape", None)
    if shape is None or any(size != 1 for size in shape):
        what = f"a {type(value).__name__}" if shape is None else f"of shape {tuple(shape)}"
        raise ValueError(
            f"The value for {name!r} is {what}; give one number, such as a mean. run.writer logs "
            "histograms, images and text."
        )
    if (is_a(value, "tensorflow.Tensor") and not hasattr(value, "numpy")) or is_a(
        value, "jax.core.Tracer"
    ):
        raise TypeError(
            f"{name!r} is logged in a compiled function; return it, and log it outside."
        )
    return value if is_a(value, "tensorflow.Tensor", "jax.Array") else as_float(value)


def as_float(held: Any) -> float:
    return held if isinstance(held, float) else float(as_numpy(held).item())


def as_floats(results: Mapping[str, Any]) -> dict[str, float]:
    return {name: as_float(hold(name, value)) for name, value in results.items()}


def over_ranks(rows: Sequence[Row], ranks: Ranks) -> list[Row]:
    """For each step, the means of what the ranks have logged."""
    own = [{name: _mean(values) for name, values in row.items()} for row in rows]
    steps = zip(*ranks.exchange(own), strict=True)
    return [{name: [mean] for name, mean in means(step).items()} for step in steps]


def blocks(rows: list[Row]) -> Iterator[tuple[int, dict[str, list[float]]]]:
    """Each stretch of steps with the same names: its length, and a mean for each of its steps."""
    for names, group in itertools.groupby(rows, tuple):
        same = list(group)
        yield len(same), {name: [_mean(row[name]) for row in same] for name in names}


def _mean(held: list[Any]) -> float:
    return sum(map(as_float, held)) / len(held)
