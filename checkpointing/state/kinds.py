"""Tells what a value in a state is: a live part, data to put back in place, or neither."""

import functools
import sys
import types
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

import numpy as np

from checkpointing.errors import CheckpointError
from checkpointing.format import containers, encoding, keys
from checkpointing.state import python
from checkpointing.state.frameworks import Kind, adapter, adapter_of

PLAIN = frozenset({type(None), bool, int, float, str, bytes})
_PROTOCOL = ("state_dict", "load_state_dict")
CONTAINERS = (Kind.MAPPING, Kind.SEQUENCE, Kind.SET)
_COLLECTIONS = (deque, Counter, defaultdict, set)  # these hold data, where a dict lists parts
_GLOBAL_GENERATORS = {"random": "python", "numpy.random": "python", "torch.random": "torch"}


def is_array(value: Any) -> bool:
    """Whether it is an array that can be changed in place: NumPy's or PyTorch's."""
    framework = adapter_of(value.__class__)
    is_torch = framework is not None and framework.NAME == "torch"
    return isinstance(value, np.ndarray) or (is_torch and framework.is_tensor(value))


@functools.lru_cache(maxsize=4096)
def kind_of(cls: type) -> Kind:
    framework = adapter_of(cls)
    return (framework and framework.kind_of(cls)) or python.kind_of(cls) or Kind.OTHER


@functools.lru_cache(maxsize=4096)
def _defines_state_dict(cls: type) -> bool:
    # On PyTorch's backend a Keras layer inherits one, whose keys hold generated names.
    module = getattr(getattr(cls, "state_dict", None), "__module__", None)
    is_inherited = kind_of(cls) is Kind.LAYER and module == "torch.nn.modules.module"
    return not is_inherited and all(hasattr(cls, name) for name in _PROTOCOL)


def has_state_dict(value: Any) -> bool:
    # Not hasattr(value, ...): the dicts that people keep settings in answer to any name, or raise.
    if isinstance(value, types.SimpleNamespace):
        return all(name in vars(value) for name in _PROTOCOL)
    return _defines_state_dict(value.__class__)


def is_state(value: Any) -> bool:
    return kind_of(value.__class__) not in (*CONTAINERS, Kind.OTHER) or has_state_dict(value)


def may_hold_state(value: Any) -> bool:
    kind = kind_of(value.__class__)
    if kind in CONTAINERS:
        items = value.values() if kind is Kind.MAPPING else value
        if not PLAIN.issuperset(map(type, items)):
            return True
    return is_state(value)


def as_held(key: str, value: Any) -> python.Held | None:
    """The adapter for a listed value, if that is data and no live part or list of parts."""
    if isinstance(value, python.Entry):
        return value
    if is_state(value):
        return None
    if isinstance(value, np.ndarray) and not value.flags.writeable:
        refuse(key, value, "It is read-only, so it could not be put back. List a copy.")
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        refuse(key, value, "It holds Python objects, and nothing is pickled.")
    if isinstance(value, _COLLECTIONS):
        is_data = not any(is_state(leaf) for _, leaf in leaves(key, value))
    else:
        is_data = is_array(value) or containers.is_record(value)
    return python.Held(value) if is_data else None


def adapter_of_global_generator(value: Any) -> Any:
    """The adapter of a module that stands for its global generator; None for other values."""
    name = isinstance(value, types.ModuleType) and _GLOBAL_GENERATORS.get(value.__name__)
    return adapter(name) if name else None


def is_tree(value: Any) -> bool:
    """Whether it is of a class that a program or a library has registered with JAX."""
    is_builtin = isinstance(value, dict | list | tuple)
    return not is_builtin and bool(sys.modules.get("jax")) and adapter("jax").is_tree(value)


def is_pytree(value: Any) -> bool:
    """Whether it is JAX's arrays, in containers that the program replaces at each step."""
    if not sys.modules.get("jax") or is_state(value):
        return False
    jax, has_arrays = adapter("jax"), False
    if isinstance(value, _COLLECTIONS) or containers.is_record(value):
        return containers.is_record(value) and jax.is_tree(value)
    for _, leaf in leaves("", value):
        if is_state(leaf):
            return False
        has_arrays = has_arrays or jax.is_tensor(leaf) or jax.is_tree(leaf)
    return has_arrays


def leaves(
    key: str,
    value: Any,
    numbered: Callable[[str, Any], Iterable[tuple[int, Any]]] | None = None,
    seen: set[int] | None = None,
    repeats: int = 0,
) -> Iterator[tuple[str, Any]]:
    """What lies in nested containers. Of a long one, only the first item is looked at.

    `numbered(key, items)` gives the items of a list their positions, in place of `enumerate`.
    """
    seen = set() if seen is None else seen
    if type(value) in PLAIN or id(value) in seen:
        return
    if (type(value) is not dict and is_state(value)) or not (split := containers.split(value)):
        yield key, value
        return
    seen.add(id(value))
    contents, (is_long, repeats) = split[1], encoding.layout(*split, repeats)
    items: Iterable[tuple[Any, Any]]
    if isinstance(contents, Mapping):
        items = contents.items()
    else:
        items = numbered(key, contents) if numbered and not is_long else enumerate(contents)
    for name, item in items:
        if type(item) not in PLAIN:
            yield from leaves(keys.join(key, name), item, numbered, seen, repeats)
        if is_long and not is_state(item):
            break


def refuse(key: str, value: Any, remedy: str) -> NoReturn:
    raise CheckpointError(f"Cannot save {key!r}, of type {value.__class__.__name__}.", remedy)
