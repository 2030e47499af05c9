"""Keeps NaN and infinity out of checkpoints: a finite loss can still leave them in the state."""

import math
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence

import keras
import numpy as np

from checkpointing.internal import Inventory
from trainers.frameworks import is_a
from trainers.variables import Variable, count_of, dtype_of, is_floating, shape_of, value_of
from trainers.watch.digests import as_numpy

OWNERS = ("keras.Layer", "keras.Optimizer", "keras.Metric", "tensorflow.Module")

_SMALL = 1 << 16


def first_bad_result(
    results: Mapping[str, Sequence[float]], keys: Iterable[str]
) -> tuple[int, str, float] | None:
    """The index, the key and the value of the earliest result under `keys` that is not finite."""
    suspects = [key for key in keys if not math.isfinite(sum(results.get(key, ())))]
    values = ((i, key, value) for key in suspects for i, value in enumerate(results[key]))
    return min((entry for entry in values if not math.isfinite(entry[2])), default=None)


def first_non_finite(
    inventory: Inventory, written: Iterable[Variable], exempt: Collection[str]
) -> str | None:
    """The key of the first variable that training goes on from, and that holds NaN or infinity.

    Those are the trainable variables, and the `written` ones that belong to an optimizer or a layer
    or have the shape of a weight, as an accumulated gradient has. Others, such as a metric or the
    lowest loss so far, may well be infinite.
    """
    parts, changed = inventory.parts, {inventory.key_of(variable) for variable in written}
    # Freezing a Keras layer need not show in the tf.Variables behind it.
    weights = [key for key in inventory.variables if parts[key].trainable]
    like_weights = {shape_of(inventory.variables[key]) for key in weights} - {(), (None,)}
    carried = [
        key
        for key, variable in inventory.variables.items()
        if key in changed and not parts[key].trainable
        if not isinstance(owner := owner_of(inventory, key), keras.Metric)
        if isinstance(owner, keras.Layer | keras.Optimizer) or shape_of(variable) in like_weights
    ]
    keys = (key for key in weights + carried if key not in exempt)
    return next((key for key in keys if not is_finite(inventory.variables[key])), None)


def owner_of(inventory: Inventory, key: str) -> object:
    """The innermost layer, optimizer, metric or module that holds a part of the state, or None."""
    while key := key.rpartition("/")[0]:
        if is_a(part := inventory.parts.get(key), *OWNERS):
            return part
    return None


def is_finite(variable: Variable) -> bool:
    """Large tensors are checked on their own device. For small ones, NumPy is quicker."""
    if not (is_floating(variable) or "complex" in dtype_of(variable)):
        return True
    value = value_of(variable)
    if not is_floating(variable) or count_of(variable) < _SMALL:
        return bool(np.isfinite(as_numpy(value)).all())
    if is_a(value, "tensorflow.Tensor"):
        tf = sys.modules["tensorflow"]
        return bool(tf.reduce_all(tf.math.is_finite(value)))
    return bool(keras.ops.all(keras.ops.isfinite(value)))
