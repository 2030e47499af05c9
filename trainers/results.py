"""The dicts of scalars that steps and evaluations return."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf


def as_tensors(results: Any, source: str) -> dict[str, tf.Tensor]:
    """Checks what `source` returned, and makes each value a float64 scalar tensor."""
    tensors = {}
    for key in result_keys(results, source):
        value = results[key]
        try:
            tensor = tf.convert_to_tensor(value)
        except (TypeError, ValueError):
            raise _not_a_scalar(source, key, f"a {type(value).__name__}") from None
        real = tensor.dtype.is_floating or tensor.dtype.is_integer or tensor.dtype.is_bool
        if not real or not tensor.shape.is_compatible_with([1] * (tensor.shape.rank or 0)):
            raise _not_a_scalar(source, key, f"{tensor.dtype.name} of shape {tensor.shape}")
        if tensor.shape.rank != 0:
            tensor = tf.reshape(tensor, [])
        tensors[key] = tf.cast(tensor, tf.float64)
    return tensors


def as_floats(results: Any, source: str) -> dict[str, float]:
    """Checks what `source` returned, and makes each value a Python float."""
    floats = {}
    for key in result_keys(results, source):
        array = as_array(results[key])
        if array.size != 1 or not np.can_cast(array.dtype, np.float64, "same_kind"):
            raise _not_a_scalar(source, key, f"{array.dtype} of shape {array.shape}")
        floats[key] = float(array.reshape(()))
    return floats


def as_array(value: Any) -> np.ndarray:
    """`np.asarray`, which by itself fails on a scalar tensor of bfloat16."""
    return np.asarray(value.numpy() if isinstance(value, tf.Tensor | tf.Variable) else value)


def result_keys(results: Any, source: str) -> list[str]:
    """The names in what `source` returned, which must be a dict or None."""
    if results is None:
        return []
    if not isinstance(results, Mapping) or not all(isinstance(key, str) for key in results):
        raise TypeError(
            f"{source} returned a {type(results).__name__}; "
            'return scalars by name, such as {"loss": loss}.'
        )
    return list(results)


def _not_a_scalar(source: str, key: str, returned: str) -> ValueError:
    return ValueError(
        f"{source} returned {returned} for {key!r}; return a real scalar, as tf.reduce_mean does."
    )
