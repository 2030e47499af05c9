"""Compares two checkpoints."""

from collections.abc import Iterator

import numpy as np

from checkpointing.format import bundle
from checkpointing.saved import Saved


def differences(first: Saved, second: Saved) -> Iterator[tuple[str, str]]:
    """Yields each key whose values are not the same bit for bit, and how they differ."""
    # A writer's state is its place in its own files, which no two runs share.
    objects = [
        {key: state for key, state in m.objects.items() if key not in m.logs}
        for m in (first.manifest, second.manifest)
    ]
    yield from _unpaired(first.specs, second.specs)
    common = {key: spec for key, spec in first.specs.items() if key in second.specs}
    for shard in bundle.shards({key: spec.nbytes for key, spec in common.items()}):
        ours, theirs = first.read(shard), second.read(shard)
        for key in shard:
            if common[key] != second.specs[key]:
                yield key, f"{common[key]} against {second.specs[key]}"
            elif how := _compare(ours[key], theirs[key]):
                yield key, how
    yield from _unpaired(*objects)
    for key, document in objects[0].items():
        if objects[1].get(key, document) != document:
            yield key, "state_dict differs"


def _unpaired(first: dict, second: dict) -> Iterator[tuple[str, str]]:
    for key in sorted(first.keys() ^ second.keys()):
        yield key, f"only in the {'first' if key in first else 'second'}"


def _compare(first: np.ndarray, second: np.ndarray) -> str | None:
    if first.dtype.kind in "OS":
        return None if first.tolist() == second.tolist() else "text differs"
    if first.tobytes() == second.tobytes():
        return None
    bits = [array.reshape(-1).view(f"V{array.itemsize}") for array in (first, second)]
    changed = bits[0] != bits[1]
    with np.errstate(invalid="ignore"):
        gap = np.abs(widen(first).ravel()[changed] - widen(second).ravel()[changed]).max()
    return f"{changed.sum():,} of {first.size:,} values differ, by up to {gap:.3g}"


def widen(array: np.ndarray) -> np.ndarray:
    array = array[array.dtype.names[0]] if array.dtype.names else array  # a quantized one
    return np.array(array, np.complex128 if np.iscomplexobj(array) else np.float64)
