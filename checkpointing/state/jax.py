"""The adapter of JAX: its arrays, its random keys, and classes that are registered as pytrees."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from checkpointing.format.encoding import Tags

NAME = "jax"


def is_tensor(value: Any) -> bool:
    return isinstance(value, jax.Array)


def is_key(value: Any) -> bool:
    return is_tensor(value) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def is_storable(tensor: Any) -> bool:
    return not isinstance(tensor, jax.core.Tracer)


def signature(tensor: Any) -> Hashable:
    return tensor.dtype, tensor.shape, getattr(tensor, "weak_type", False)


def stack(tensors: Sequence[Any]) -> tuple[np.ndarray, Tags]:
    first = tensors[0]
    if is_key(first):
        keys = [np.asarray(jax.random.key_data(key)) for key in tensors]
        return np.array(keys), {"key": str(jax.random.key_impl(first))}
    return np.array([np.asarray(t) for t in tensors]), {"weak": True} if first.weak_type else {}


def make(array: np.ndarray, tags: Tags, like: Any, in_place: bool) -> Any:
    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        raise ValueError(f"it holds {array.dtype} arrays. Turn on jax_enable_x64, as it was.")
    if tags.get("weak") and array.size and np.all(array == array.flat[0]):
        tensor = jax.numpy.full(array.shape, array.flat[0].item())  # a weak type adapts to others
    else:
        tensor = jax.numpy.asarray(array.copy())
    if "key" in tags:
        tensor = jax.random.wrap_key_data(tensor, impl=tags["key"])
    if is_tensor(like) and like.shape == tensor.shape and like.sharding != tensor.sharding:
        return jax.device_put(tensor, like.sharding)
    return tensor


def leaves(value: Any) -> list[Any] | None:
    is_leaf = value is None or jax.tree_util.all_leaves([value])
    return None if is_leaf else jax.tree_util.tree_leaves(value)


def with_leaves(like: Any, leaves: list[Any]) -> Any:
    return jax.tree_util.tree_unflatten(jax.tree_util.tree_structure(like), leaves)


def arrays_in(trees: Any) -> list[Any]:
    return list(filter(is_tensor, jax.tree_util.tree_leaves(trees)))
