"""What holds for batches from any kind of data."""

import hashlib
import math
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from trainers.frameworks import is_a, leaves
from trainers.watch import digests

END: Any = object()
"""Stands for the batch after the last."""

ALL = 2**62
"""More batches than any data has."""


def check_batches(data: Any, name: str) -> None:
    """Refuses what is not an iterable of batches, or would be misread as one."""
    columns = isinstance(data, tuple) and data and all(hasattr(part, "shape") for part in data)
    if columns or isinstance(data, Mapping):
        raise ValueError(
            f"{name} is a {type(data).__name__} of arrays, which does not say how to batch them. "
            "Use Arrays(data, size), tf.data.Dataset.from_tensor_slices(data).batch(size), "
            "or a list of batches."
        )
    iterable = isinstance(data, Iterable) or hasattr(data, "__getitem__")
    if isinstance(data, str | bytes) or not iterable:
        raise TypeError(
            f"{name} is a {type(data).__name__}; give a tf.data.Dataset or an iterable of batches."
        )


def is_function(data: Any) -> bool:
    """Whether `data` is to be called for its batches rather than iterated."""
    return callable(data) and not isinstance(data, Iterable)


def length(data: Any) -> float | None:
    """The number of batches in a pass, which may be infinite, or None if it is not known."""
    if is_a(data, "tensorflow.data.Dataset"):
        import tensorflow as tf

        count = int(data.cardinality())
        special = {tf.data.INFINITE_CARDINALITY: math.inf, tf.data.UNKNOWN_CARDINALITY: None}
        return special.get(count, count)
    try:
        count = data.num_batches if is_a(data, "keras.utils.PyDataset") else len(data)
    except (TypeError, NotImplementedError):  # A torch DataLoader has `__len__` in any case.
        return None
    # An endless PyDataset says None, and grain the largest integer, divided by the batch size.
    return math.inf if count is None or count > 2**40 else count


def fingerprint(batch: Any) -> str:
    """A hash of a batch's shapes and values."""
    digest = hashlib.blake2b(digest_size=8)
    tf = sys.modules.get("tensorflow")
    parts = tf.nest.flatten(batch, expand_composites=True) if tf else dict(leaves(batch)).values()
    for leaf in parts:
        if digests.is_array(leaf) or isinstance(leaf, int | float | str | bytes):
            array = np.asarray(leaf) if is_a(leaf, "tensorflow.Tensor") else digests.as_numpy(leaf)
            is_text = array.dtype.kind in "OS"
            digest.update(repr(array.shape).encode())
            digest.update(repr(array.tolist()).encode() if is_text else array.tobytes())
    return digest.hexdigest()


def as_given(batch: Any) -> Any:
    return batch


def with_own_arrays(batch: Any) -> Any:
    """For Keras on another backend. A generator may fill its buffer again."""
    import keras

    return keras.tree.map_structure(lambda x: x.copy() if isinstance(x, np.ndarray) else x, batch)


def as_tensors(batch: Any) -> Any:
    """The batch with TensorFlow's tensors in place of its numbers, strings and arrays."""
    import tensorflow as tf

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, bool | int | float | complex | str | bytes):
            return tf.constant(leaf)
        if hasattr(leaf, "__array__") and not tf.is_tensor(leaf):
            return tf.constant(np.asarray(leaf).copy())  # A generator may fill its buffer again.
        return leaf

    return tf.nest.map_structure(convert, batch)
