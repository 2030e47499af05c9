"""The adapter of JAX: its arrays, its random keys, and classes that are registered as pytrees."""

import contextlib
import operator
import types
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import jax
import numpy as np

from checkpointing.format import keys
from checkpointing.format.encoding import Tags

NAME, IS_MUTABLE = "jax", False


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
        data = [np.asarray(jax.random.key_data(key)) for key in tensors]
        return np.array(data), {"key": str(jax.random.key_impl(first))}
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


def is_tree(value: Any) -> bool:
    return type(value) is dict or not (value is None or jax.tree_util.all_leaves([value]))


def leaves(value: Any) -> dict[str, Any] | None:
    """A pytree's leaves in nested dicts that follow their paths. None if it is no pytree."""
    if not is_tree(value):
        return None
    below = {}
    for name, child in _children(value)[0].items():
        if (inner := leaves(child)) is None and child is not None:
            below[name] = child
        elif inner:
            below[name] = inner
    return below


def with_leaves(like: Any, saved: Any, filled: dict[int, Any] | None) -> Any:
    """The pytree `like` with other leaves. Raises ValueError if their paths or shapes differ.

    Args:
        like: The live pytree.
        saved: What `leaves` returned, or a list of the leaves, as formats 1 and 2 have it.
        filled: If given, mutable objects are filled and not replaced, and are noted here by id.
    """
    live = _by_path(leaves(like))
    if isinstance(saved, list) and len(saved) != len(live):
        raise ValueError(f"it was saved with {len(saved)} leaves, and now has {len(live)}.")
    new = dict(zip(live, saved, strict=True)) if isinstance(saved, list) else _by_path(saved)
    problems = [f"{path} is missing from the checkpoint" for path in live if path not in new]
    for path, leaf in new.items():
        if path not in live:
            problems.append(f"{path} is saved but not in this state")
        elif hasattr(leaf, "shape") and getattr(live[path], "shape", leaf.shape) != leaf.shape:
            problems.append(f"{path} was saved as {leaf.shape}, and is now {live[path].shape}")
    if problems:
        raise ValueError(f"{'; '.join(problems[:5])}{'; ...' if problems[5:] else '.'}")
    return _rebuilt(like, iter([new[path] for path in live]), filled)


def arrays_in(trees: Any) -> list[Any]:
    return list(filter(is_tensor, jax.tree_util.tree_leaves(trees)))


def _children(node: Any) -> tuple[dict[str, Any], Callable[[list[Any]], Any]]:
    """A node's children by name, and a function that makes a new node of other children."""
    if type(node) is dict and set(map(type, node)) <= {str}:  # most nodes are, so this pays
        children = dict(sorted(node.items()))
        return children, lambda others: dict(zip(children, others, strict=True))
    structure: Any
    pairs, structure = jax.tree_util.tree_flatten_with_path(node, lambda child: child is not node)
    names = [jax.tree_util.keystr(path, simple=True) for path, _ in pairs]
    if pairs and isinstance(pairs[0][0][0], jax.tree_util.FlattenedIndexKey):
        # A class that was registered without keys may keep its names in its static data.
        static: Any = (structure.node_data() or (None, None))[1]
        are_texts = isinstance(static, list | tuple) and all(type(x) is str for x in static)
        if are_texts and len(set(static)) == len(static) == len(pairs):
            names = list(static)
    if len(set(names)) < len(names):
        names = list(map(str, range(len(names))))
    return {name: child for name, (_, child) in zip(names, pairs, strict=True)}, structure.unflatten


def _by_path(nested: Any, path: str = "") -> dict[str, Any]:
    if not isinstance(nested, dict):
        return {path: nested}
    flat: dict[str, Any] = {}
    for name, child in nested.items():
        flat |= _by_path(child, keys.join(path, name))
    return flat


def _rebuilt(node: Any, new_leaves: Iterator[Any], filled: dict[int, Any] | None) -> Any:
    """`node` with the next of `new_leaves`: itself if it can be filled, and else a new one."""
    if not is_tree(node):
        return None if node is None else next(new_leaves)
    old, make_node = _children(node)
    children = [_rebuilt(child, new_leaves, filled) for child in old.values()]
    new = make_node(children)
    if filled is None or not _is_mutable(node):
        return new
    if id(node) not in filled:
        filled[id(node)] = node
        if any(map(operator.is_not, children, old.values())):
            _copy_attributes(new, node)
    # An object that several places share holds the first one's values. Others may differ from it.
    return node if _are_equal(node, new) else new


def _is_mutable(node: Any) -> bool:
    is_frozen = getattr(getattr(type(node), "__dataclass_params__", None), "frozen", False)
    is_read_only = isinstance(node, Mapping) and not isinstance(node, MutableMapping)
    return not (is_frozen or is_read_only or isinstance(node, tuple | list | dict))


def _copy_attributes(source: Any, target: Any) -> None:
    getattr(target, "__dict__", {}).update(getattr(source, "__dict__", {}))
    for slot in (slot for cls in type(target).__mro__ for slot in vars(cls).values()):
        if isinstance(slot, types.MemberDescriptorType):
            with contextlib.suppress(AttributeError):  # it is empty or read-only
                slot.__set__(target, slot.__get__(source))


def _are_equal(first: Any, second: Any) -> bool:
    def bits(leaf: Any) -> bytes:
        return np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf).tobytes()

    pairs = zip(*map(jax.tree_util.tree_leaves, (first, second)), strict=True)
    return all(one is other or bits(one) == bits(other) for one, other in pairs)
