"""Compares and averages checkpoints."""

import dataclasses
import time
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from checkpointing.checkpoint import Checkpoint, open_checkpoint
from checkpointing.errors import CheckpointError, MismatchError, failing
from checkpointing.format import bundle, keys
from checkpointing.keep import Keep
from checkpointing.saver import Saver
from checkpointing.state import restore
from checkpointing.stores import Location, open_store


def differences(first: Checkpoint, second: Checkpoint) -> Iterator[tuple[str, str]]:
    """Yields each key whose values are not the same bit for bit, and how they differ."""
    # A log's state is its place in its own files, which no two runs share.
    objects = [
        {key: state for key, state in m.objects.items() if key not in m.logs} if m else {}
        for m in (first.manifest, second.manifest)
    ]
    yield from _unpaired(first.specs, second.specs)
    common = {key: spec for key, spec in first.specs.items() if key in second.specs}
    for shard in bundle.shards({key: spec.nbytes for key, spec in common.items()}):
        ours, theirs = first.read(shard), second.read(shard)
        for key in shard:
            if common[key] != second.specs[key]:
                yield key, f"{common[key]} against {second.specs[key]}"
            elif how := _compare(np.asarray(ours[key]), np.asarray(theirs[key])):
                yield key, how
    yield from _unpaired(*objects)
    for key, document in objects[0].items():
        if objects[1].get(key, document) != document:
            yield key, "state_dict differs"


def average(source: Location, steps: Sequence[int], output: Location) -> None:
    """Saves the mean of the floating-point variables of `steps` as a checkpoint in `output`.

    The rest, which includes optimizers, comes from the last of them, and so does its step.
    """
    *earlier, last = sorted(set(steps))
    newest = open_checkpoint(source, last)
    if newest.manifest is None:
        raise CheckpointError(f"{source} holds stock checkpoints; only ours can be averaged.")
    tensors = newest.reader.read(newest.specs)
    sums = {
        key: _widen(tensors.pop(key).numpy())
        for key, spec in newest.specs.items()
        if (spec.dtype.is_floating or spec.dtype.is_complex)
        and restore.is_variable(key)
        and not keys.under(key, newest.manifest.optimizers)
    }
    for step in earlier:
        other = open_checkpoint(source, step)
        if odd := [key for key in sums if other.specs.get(key) != newest.specs[key]]:
            raise MismatchError(f"Steps {step} and {last} of {source} differ in {odd[0]}.")
        for key, tensor in other.reader.read(sums).items():
            sums[key] += _widen(tensor.numpy())
    # Further replicas' copies are not averaged, so they must not outlive the first.
    tensors = {key: tensor for key, tensor in tensors.items() if keys.owner(key) not in sums}
    for key, total in sums.items():
        mean = np.asarray(total / (len(earlier) + 1))
        tensors[key] = tf.constant(mean.astype(newest.specs[key].dtype.as_numpy_dtype))

    manifest = dataclasses.replace(newest.manifest, time=time.time(), metrics={}, ranking=None)
    store = open_store(output)
    with failing(f"Cannot save into {store}", (OSError, tf.errors.OpError)):
        if store.steps():
            raise CheckpointError(f"{store} already holds checkpoints; give a new folder.")
        saver = Saver(store, Keep())
        try:
            saver.check(last)
            saver.commit(manifest, tensors, newest.object_graph())
            saver.prune()
        finally:
            saver.close()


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
        gap = np.abs(_widen(first).ravel()[changed] - _widen(second).ravel()[changed]).max()
    return f"{changed.sum():,} of {first.size:,} values differ, by up to {gap:.3g}"


def _widen(array: np.ndarray) -> np.ndarray:
    return np.array(array, np.complex128 if np.iscomplexobj(array) else np.float64)
