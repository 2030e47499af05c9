"""Keeps NaN and infinity out of checkpoints: a finite loss can still leave them in the state."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from checkpointing.internal import Inventory
from trainers.graphs import value_of
from trainers.results import as_array

_SMALL = 1 << 16


def first_bad_result(
    results: Mapping[str, Sequence[float]], keys: Iterable[str]
) -> tuple[int, str, float] | None:
    """The index, the key and the value of the earliest result under `keys` that is not finite."""
    suspects = [key for key in keys if not math.isfinite(sum(results.get(key, ())))]
    values = ((i, key, value) for key in suspects for i, value in enumerate(results[key]))
    return min((entry for entry in values if not math.isfinite(entry[2])), default=None)


def first_non_finite(
    inventory: Inventory, written: Iterable[tf.Variable], exempt: Collection[str]
) -> str | None:
    """The key of the first variable that training goes on from, and that holds NaN or infinity.

    Those are the trainable variables, and the `written` ones that belong to an optimizer or a layer
    or have the shape of a weight, as an accumulated gradient has. Others, such as a metric or the
    lowest loss so far, may well be infinite.
    """
    parts, changed = inventory.parts, {inventory.key_of(variable) for variable in written}
    # Freezing a Keras layer need not show in the tf.Variables behind it.
    weights = [key for key in inventory.variables if parts[key].trainable]
    shapes = [inventory.variables[key].shape for key in weights]
    like_weights = {tuple(shape) for shape in shapes if shape.rank}
    carried = [
        key
        for key, variable in inventory.variables.items()
        if key in changed and not parts[key].trainable
        if not isinstance(owner := owner_of(inventory, key), keras.Metric)
        if isinstance(owner, keras.Layer | keras.Optimizer)
        or (variable.shape.rank and tuple(variable.shape) in like_weights)
    ]
    keys = (key for key in weights + carried if key not in exempt)
    return next((key for key in keys if not _is_finite(inventory.variables[key])), None)


def owner_of(inventory: Inventory, key: str) -> object:
    """The innermost layer, optimizer, metric or module that holds a part of the state, or None."""
    kinds = keras.Layer | keras.Optimizer | keras.Metric | tf.Module
    while key := key.rpartition("/")[0]:
        if isinstance(part := inventory.parts.get(key), kinds):
            return part
    return None


def _is_finite(variable: tf.Variable) -> bool:
    """Large tensors are checked on their own device. For small ones, NumPy is quicker."""
    if not (variable.dtype.is_floating or variable.dtype.is_complex):
        return True
    value = value_of(variable)
    if value.dtype.is_complex or value.shape.num_elements() < _SMALL:
        return bool(np.isfinite(as_array(value)).all())
    return bool(tf.reduce_all(tf.math.is_finite(value)))
