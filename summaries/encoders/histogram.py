"""Histograms with equal buckets between the lowest and the highest finite value."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from tensorboard.compat.proto.summary_pb2 import Summary

from summaries import tensors
from summaries.encoders import basic

_CHUNK = 1 << 17  # values at a time, so that the work stays in the processor's cache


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
    inner = edges[1:-1]
    if values.dtype == np.float32 and 1e-15 < max(-low, high) < 1e15:
        inner = _round_up(inner)  # float32 is twice as quick, and has room for these squares
    below = np.zeros(len(inner), np.int64)
    total = squares = 0.0
    with np.errstate(over="ignore", invalid="ignore"):
        for start in range(0, values.size, _CHUNK):
            chunk = values[start : start + _CHUNK].astype(inner.dtype, copy=False)
            below += _count_below(chunk, inner)
            total += float(np.einsum("i->", chunk))
            squares += float(np.einsum("i,i", chunk, chunk))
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


def _count_below(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Compares, and so is exact where arithmetic would round a value across an edge."""
    if len(edges) > 40 or len(values) < 10_000:
        return np.sort(values).searchsorted(edges)
    return np.array([np.count_nonzero(values < edge) for edge in edges], np.int64)


def _round_up(edges: np.ndarray) -> np.ndarray:
    """Returns float32 edges that have the same float32 values below them."""
    nearest = edges.astype(np.float32)
    return np.where(nearest < edges, np.nextafter(nearest, np.float32(np.inf)), nearest)


def _range(values: np.ndarray) -> tuple[float, float]:
    return (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)


def _edges(low: float, high: float, buckets: int) -> np.ndarray:
    if low == high:
        return np.array([low, high])
    if math.isinf(high - low):
        return np.linspace(low / 4, high / 4, buckets + 1) * 4
    return np.linspace(low, high, buckets + 1)
