"""Tells which places in held data share an object, and which have been given another one.

A place is a field or an item that holds something mutable. It is named like a key.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from checkpointing.format import containers, encoding, keys
from checkpointing.state import kinds
from checkpointing.state.inventory import Inventory
from checkpointing.state.python import Held

Reference = Callable[[], Any]
_FIXED = ("tuple", "namedtuple", "frozenset", "enum", *containers.VALUES)


def places(inventory: Inventory, objects: Iterable[str], queued: bool = False) -> dict[str, Any]:
    """What each place in these objects holds. Long sequences are not looked into.

    Args:
        inventory: The state.
        objects: Keys of its objects.
        queued: Include the items of deques, which are never filled in place.
    """

    def walk(key: str, value: Any, repeats: int = 0) -> Iterator[tuple[str, Any]]:
        if type(value) in kinds.PLAIN or id(value) in inventory.nested:
            return
        if kinds.is_array(value) or type(value) in (set, bytearray) or kinds.is_tree(value):
            yield key, value
        elif split := containers.split(value):
            form, contents = split
            if form["kind"] not in _FIXED:
                yield key, value
            is_long, repeats = encoding.layout(form, contents, repeats)
            if not is_long and (queued or not isinstance(value, deque)):
                items = contents.items() if isinstance(contents, Mapping) else enumerate(contents)
                for name, item in items:
                    if type(item) not in kinds.PLAIN:
                        yield from walk(keys.join(key, name), item, repeats)

    held = (key for key in objects if has_places(inventory.objects[key]))
    return dict(place for key in held for place in walk(key, inventory.objects[key].state_dict()))


def has_places(item: Any) -> bool:
    """Whether an object is held data, or one pytree of a registered class."""
    return type(item) is Held or (isinstance(item, Held) and kinds.is_tree(item.state_dict()))


class Origins:
    """Remembers the object that each place held first, without keeping arrays alive."""

    def __init__(self) -> None:
        self._first: dict[str, tuple[Reference, Reference]] = {}

    def note(self, inventory: Inventory, objects: Iterable[str]) -> None:
        """Adds the places that are new."""
        for key, value in places(inventory, objects).items():
            is_fixed = type(inventory.objects.get(key)) is Held  # nothing can take its place
            if key not in self._first and not is_fixed and (first := _refer(value)):
                self._first[key] = first

    def replaced(self, now: Mapping[str, Any], only_in_use: bool) -> list[str]:
        """The places that hold another object by now.

        Args:
            now: The result of `places`.
            only_in_use: Only those whose first object the program still has a use for, such as a
                constant or rows of its data.
        """
        return [
            key
            for key, (first, memory) in self._first.items()
            if key in now and first() is not now[key] and not (only_in_use and memory() is None)
        ]

    def shared(self, inventory: Inventory, now: Mapping[str, Any]) -> dict[str, str]:
        """For each further place of one object, its home: if possible, where it has always been."""

        def rank(key: str) -> int:
            if type(inventory.objects.get(key)) is Held:
                return 0
            return 3 if key not in self._first else 1 if self._first[key][0]() is now[key] else 2

        homes: dict[int, str] = {}
        pairs = [(key, homes.setdefault(id(now[key]), key)) for key in sorted(now, key=rank)]
        return {key: home for key, home in pairs if key != home}


def _refer(value: Any) -> tuple[Reference, Reference] | None:
    """References to an object, and to the owner of its memory."""
    if isinstance(value, np.ndarray):
        owner = value.base if isinstance(value.base, np.ndarray) else value
        return weakref.ref(value), weakref.ref(owner)
    if kinds.is_array(value) and str(value.layout) == "torch.strided":  # others are refused
        return weakref.ref(value), weakref.ref(value.untyped_storage())
    if kinds.is_tree(value):  # one that is ever replaced is no object to fill
        return (weakref.ref(value), lambda: True) if type(value).__weakrefoffset__ else None
    # Python has no weak references to lists and dicts, so those are held if that is cheap.
    is_filled = containers.is_record(value) or (type(value) in (list, dict, set) and len(value))
    return (lambda: value, lambda: value) if is_filled and _is_small(value) else None


def _is_small(value: Any) -> bool:
    if not (split := containers.split(value)):
        return type(value) in kinds.PLAIN
    items = split[1].values() if isinstance(split[1], Mapping) else split[1]
    return len(items) <= encoding.LONG and all(map(_is_small, items))
