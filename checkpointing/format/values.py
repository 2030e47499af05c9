"""Turns what `state_dict()` returns into strict JSON and arrays, and back.

What JSON lacks becomes an object whose first key starts with `$`.
"""

import base64
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from checkpointing.errors import CheckpointError
from checkpointing.format import keys


def encode(value: Any, key: str, arrays: dict[str, np.ndarray]) -> Any:
    """Returns a copy of `value` as JSON, and puts copies of its arrays into `arrays`."""
    if hasattr(value, "__array__") and not isinstance(value, str | bytes):
        return _encode_array(value, key, arrays)
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"$float": repr(value)}
    if isinstance(value, bytes):
        return {"$bytes": base64.b64encode(value).decode()}
    if isinstance(value, list | tuple):
        items = [encode(item, f"{key}/{index}", arrays) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"$tuple": items}
    if isinstance(value, Mapping):
        if all(isinstance(name, str) and not name.startswith("$") for name in value):
            return {
                name: encode(item, keys.join(key, name), arrays) for name, item in value.items()
            }
        return {"$dict": encode([list(pair) for pair in value.items()], key, arrays)}
    raise _unsavable(key, type(value).__name__)


def decode(value: Any, arrays: Mapping[str, Any]) -> Any:
    """The inverse of `encode`. Tensors of any library come back as NumPy arrays."""
    match value:
        case {"$array": key, "dtype": dtype, "shape": shape}:
            return np.array(arrays[key]).view(dtype).reshape(shape)
        case {"$array": key}:
            return np.array(arrays[key])
        case {"$scalar": array}:
            return decode(array, arrays)[()]
        case {"$float": text}:
            return float(text)
        case {"$bytes": text}:
            return base64.b64decode(text)
        case {"$tuple": items}:
            return tuple(decode(items, arrays))
        case {"$dict": pairs}:
            return dict(decode(pairs, arrays))
        case dict():
            return {name: decode(item, arrays) for name, item in value.items()}
        case list():
            return [decode(item, arrays) for item in value]
    return value


def _encode_array(value: Any, key: str, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
    array = np.asarray(value).copy()
    if array.dtype.hasobject or array.dtype.names:
        raise _unsavable(key, f"array of {array.dtype}")
    encoded: dict[str, Any] = {"$array": key}
    if not _is_tensor_dtype(array.dtype):
        encoded |= {"dtype": array.dtype.str, "shape": list(array.shape)}
        array = array.reshape(-1).view(np.uint8)
    arrays[key] = array
    return {"$scalar": encoded} if isinstance(value, np.generic) else encoded


def _is_tensor_dtype(dtype: np.dtype) -> bool:
    """False for text, dates and the like, which are stored as their bytes."""
    try:
        return dtype.isnative and np.dtype(tf.as_dtype(dtype).as_numpy_dtype) == dtype
    except TypeError:
        return False


def _unsavable(key: str, what: str) -> CheckpointError:
    owner, _, path = key.partition(keys.ARRAYS)
    return CheckpointError(
        f"Cannot save {owner!r}: its state_dict() holds a value of type {what}"
        f"{f' at {path[1:]!r}' if path else ''}. Return JSON values and arrays; nothing is pickled."
    )
