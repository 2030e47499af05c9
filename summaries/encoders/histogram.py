"""Histograms with equal buckets between the lowest and the highest finite value."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from tensorboard.compat.proto.summary_pb2 import Summary

from summaries import tensors
from summaries.encoders import basic

_CHUNK = 1 << 19  # values at a time, so that the work stays in the processor's cache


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
    # Most data can be worked on in its own precision. Extremes would overflow or round too much.
    ordinary = 1e-15 < high - low < 1e15 and high - low > 1e-6 * max(-low, high)
    dtype = np.result_type(values, np.float32 if ordinary else np.float64)
    count = _count_by_arithmetic if ordinary and buckets < 256 else _count_by_sorting
    counts = np.zeros(len(edges) - 1, np.int64)
    total = squares = 0.0
    with np.errstate(over="ignore", invalid="ignore"):
        for start in range(0, values.size, _CHUNK):
            chunk = values[start : start + _CHUNK].astype(dtype, copy=False)
            counts += count(chunk, edges)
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
        "bucket": [0, *counts.tolist()],
    }
    return [Summary.Value(tag=tag, histo=histo)]


def _count_by_sorting(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    return np.diff(np.sort(values).searchsorted(edges[1:-1]), prepend=0, append=len(values))


def _count_by_arithmetic(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Gives the same counts as sorting, in a third of the time."""
    buckets = len(edges) - 1
    # Each value's place in 16 bits: its bucket, and as many bits of a fraction as then fit.
    fraction = 16 - buckets.bit_length()
    scaled = values - float(edges[0])
    scaled *= (buckets << fraction) / float(edges[-1] - edges[0])
    places = scaled.astype(np.uint16)
    bins = (places >> fraction).astype(np.uint8)
    # Rounding moves a value by far less than the last bit. Those next to an edge are looked up.
    places += 1
    places &= (1 << fraction) - 1
    close = np.flatnonzero(places < 2)
    bins[close] = edges[1:-1].searchsorted(values[close], "right")
    # `bincount` is the slow part, so give it two bins in each number.
    even = len(bins) // 2 * 2
    pairs = np.bincount(bins[:even].view(np.uint16), minlength=buckets * 256)
    table = pairs.reshape(buckets, 256)[:, :buckets]
    return table.sum(axis=0) + table.sum(axis=1) + np.bincount(bins[even:], minlength=buckets)


def _range(values: np.ndarray) -> tuple[float, float]:
    return (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)


def _edges(low: float, high: float, buckets: int) -> np.ndarray:
    if low == high:
        return np.array([low, high])
    if math.isinf(high - low):
        return np.linspace(low / 4, high / 4, buckets + 1) * 4
    return np.linspace(low, high, buckets + 1)
