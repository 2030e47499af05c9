"""What is inside a value, and whether that is still the same."""

import collections
import contextlib
import functools
import itertools
import sys
import types
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import xxhash

from trainers.frameworks import is_a
from trainers.watch.code import LIBRARIES, is_users, package_of

ABSENT: Any = object()
"""The value of a variable that has not been assigned."""

ATOMS = (int, float, str, bytes, types.NoneType, np.generic)
CONTAINERS = (list, tuple, dict, set, collections.deque)
_QUICK_VALUES = 256
_QUICK_NUMBERS = 4096


def attributes(owner: Any) -> dict[str, Any]:
    """An object's own attributes, in its `__dict__` or in slots. None of its code is run."""
    values = {}
    with contextlib.suppress(AttributeError, TypeError):
        values.update(object.__getattribute__(owner, "__dict__"))
    for cls in type(owner).__mro__:
        for name, slot in vars(cls).items() if "__slots__" in vars(cls) else ():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    values[name] = slot.__get__(owner)
    return values


def set_attribute(owner: Any, name: str, value: Any) -> None:
    """Sets an attribute, even of a frozen object or of one that tracks what is assigned to it."""
    (setattr if isinstance(owner, type) else object.__setattr__)(owner, name, value)


@functools.lru_cache(maxsize=1024)
def is_helper(cls: type) -> bool:
    """Whether a class is wholly the user's. A library looks after a subclass such as a layer."""
    is_derived = any(package_of(base.__module__) in LIBRARIES for base in cls.__mro__)
    return cls is types.SimpleNamespace or (is_users(cls.__module__) and not is_derived)


def has_index(value: Any) -> bool:
    """Whether it is an iterator over a list or a tuple, whose position can be set."""
    return type(value) in (type(iter([])), type(iter(())))


def index_of(iterator: Any) -> int:
    _, _, *index = iterator.__reduce__()
    return index[0] if index else sys.maxsize


def contents(value: Any, *, quick: bool = False, closed: Collection[int] = ()) -> list[Any]:
    """`value`, and all that is in its containers and helpers. If `quick`, a sample of that.

    Args:
        closed: The ids of helpers not to look into.
    """
    values, opened = [value], set()
    for part in values:  # It grows while it is read.
        if quick and len(values) > _QUICK_VALUES:
            break
        if not isinstance(part, ATOMS) and id(part) not in opened and id(part) not in closed:
            opened.add(id(part))
            if is_helper(part.__class__):
                values += itertools.chain(*attributes(part).items())
            for items in _items(part):
                is_long = quick and len(items) > _QUICK_VALUES
                values += _ends(items) if is_long else items
    return values


def _items(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [value.keys(), value.values()]
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return [list(value.flat[:_QUICK_NUMBERS])]
    return [value] if isinstance(value, CONTAINERS) else []


def _ends(items: Any) -> list[Any]:
    """The first items and the last, where a container usually changes."""
    ends = [items] if isinstance(items, set) else [items, reversed(items)]
    return [item for end in ends for item in itertools.islice(end, 32)]


def fingerprint(value: Any, *, quick: bool = False, by_identity: Collection[int] = ()) -> Any:
    """Something that stays equal for as long as `value` is unchanged. A number is its own.

    Data is compared by value, and any other object, such as a layer or a tensor, by identity.

    Args:
        quick: Take a bounded time, by looking only at a sample of a large value.
        by_identity: The ids of helpers whose attributes are watched by themselves.
    """
    if value is ABSENT or isinstance(value, ATOMS):
        return _outline(value, quick)
    parts = contents(value, quick=quick, closed=by_identity)
    is_long = len(parts) > _QUICK_VALUES
    return [(id(x),) if id(x) in by_identity else _outline(x, quick, is_long) for x in parts]


def _outline(value: Any, quick: bool, is_among_many: bool = False) -> Any:
    """The fingerprint of a value without its `contents`."""
    if isinstance(value, ATOMS):
        value = value.item() if isinstance(value, np.generic) else value
        return value if value == value else ("nan",)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        numbers = value.flat[:: value.size // _QUICK_NUMBERS + 1] if quick else value
        data = np.ascontiguousarray(numbers).reshape(-1).view(np.uint8).data
        return value.shape, value.dtype, xxhash.xxh3_64_intdigest(data)
    if isinstance(value, CONTAINERS):
        return value.__class__, len(value)
    if is_a(value, "torch.Tensor") and not value.requires_grad:  # It can be changed in place.
        # Its version misses a change through `.data`, but hashing each of many would be slow.
        is_read = (
            not (quick or is_among_many)
            and value.is_cpu
            and not value.is_sparse
            and value.element_size() > 2
        )
        return (
            id(value),
            _outline(value.numpy(force=True), quick) if is_read else value._version,
            value,
        )
    # Holding the object keeps its id from being reused. Equal ids spare it a call of `==`.
    return value.__class__ if is_helper(value.__class__) else (id(value), value)


def differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """The labels that have a fingerprint on both sides, and not the same one."""
    return [label for label in before if label in after and before[label] != after[label]]
