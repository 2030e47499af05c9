"""Keeps NaN and infinity out of checkpoints: a finite loss can still leave them in a weight."""

import numpy as np
import tensorflow as tf

from checkpointing import Inventory
from trainers.errors import NonFiniteError
from trainers.graphs import components
from trainers.results import as_array

_SMALL = 1 << 16


def first_non_finite(found: Inventory) -> str | None:
    """The key of the first trainable variable that holds NaN or infinity."""
    for key, variable in found.variables.items():
        # Freezing a Keras layer need not show in the tf.Variables behind it.
        if found.parts[key].trainable and (variable.dtype.is_floating or variable.dtype.is_complex):
            copy = components(variable)[0]
            if not _is_finite(tf.raw_ops.ReadVariableOp(resource=copy.handle, dtype=copy.dtype)):
                return key
    return None


def check_finite(found: Inventory, step: int) -> None:
    if key := first_non_finite(found):
        message = f"{key} is not finite after step {step}, which was therefore not saved."
        raise NonFiniteError(message, step, key)


def _is_finite(value: tf.Tensor) -> bool:
    """Large tensors are checked on their own device. For small ones, NumPy is quicker."""
    if value.dtype.is_complex or value.shape.num_elements() < _SMALL:
        return bool(np.isfinite(as_array(value)).all())
    return bool(tf.reduce_all(tf.math.is_finite(value)))
