"""Histograms with equal buckets between the lowest and the highest finite value."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from tensorboard.compat.proto.summary_pb2 import Summary

from summaries import tensors
from summaries.encoders import basic

_CHUNK = 1 << 15  # values at a time, so that the work stays in the processor's cache


def histogram(
    tag: str, value: Any, buckets: int, on_non_finite: Callable[[str, int], None]
) -> list[Summary.Value]:
    buckets = basic.count("buckets", buckets)
    values = tensors.to_numbers(value).ravel(order="K")
    low, high = _range(values)
    if not (math.isfinite(low) and math.isfinite(high)):
        finite = values[np.isfinite(values)]
        on_non_finite(tag, values.size - finite.size)
        values = finite
        low, high = _range(values)
    edges = _edges(low, high, buckets)
    below = np.zeros(len(edges) - 2, np.int64)  # how many values lie below each inner edge
    total = squares = 0.0
    with np.errstate(over="ignore", invalid="ignore"):
        for start in range(0, values.size, _CHUNK):
            chunk = np.sort(values[start : start + _CHUNK]).astype(np.float64, copy=False)
            below += chunk.searchsorted(edges[1:-1])
            total += chunk.sum()
            squares += np.einsum("i,i", chunk, chunk)
    histo = {
        "min": low,
        "max": high,
        "num": values.size,
        "sum": total,
        "sum_squares": squares,
        # The first bucket is empty. It gives the second its left edge, in readers that need one.
        "bucket_limit": edges.tolist(),
        "bucket": [0, *np.diff(below, prepend=0, append=values.size).tolist()],
    }
    return [Summary.Value(tag=tag, histo=histo)]


def _range(values: np.ndarray) -> tuple[float, float]:
    return (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)


def _edges(low: float, high: float, buckets: int) -> np.ndarray:
    if low == high:
        return np.array([low, high])
    if math.isinf(high - low):
        return np.linspace(low / 4, high / 4, buckets + 1) * 4
    return np.linspace(low, high, buckets + 1)
