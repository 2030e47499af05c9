"""The dicts of scalars that steps and evaluations return."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trainers.watch.digests import as_numpy


def as_floats(results: Any, source: str) -> dict[str, float]:
    """Checks what `source` returned, and makes each value a Python float."""
    floats = {}
    for key in result_keys(results, source):
        array = as_numpy(results[key])
        if array.size != 1 or not np.can_cast(array.dtype, np.float64, "same_kind"):
            raise not_a_scalar(source, key, f"{array.dtype} of shape {array.shape}")
        floats[key] = float(array.reshape(()))
    return floats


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


def not_a_scalar(source: str, key: str, returned: str) -> ValueError:
    return ValueError(
        f"{source} returned {returned} for {key!r}; return a real scalar, as tf.reduce_mean does."
    )
