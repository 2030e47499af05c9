"""Saves an object that has no `state_dict` by the attributes that change."""

import collections
import inspect
import sys
import types
import zlib
from collections.abc import Collection, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from checkpointing import CheckpointError, Inventory

_SCALARS = (types.NoneType, bool, int, float, str, bytes)
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, collections.deque)}
_DEPTH = 3


class _NotPlainError(Exception):
    pass


class Attributes:
    """The attributes of `owner` that are no longer what the program had made them.

    The others are settings, which a restarted program may give other values.

    Args:
        skip: Names to leave alone.
    """

    def __init__(self, owner: Any, skip: Collection[str]) -> None:
        self._owner, self._skip = owner, skip
        self._given = self._marks()
        self._prepared = self._given

    def prepare(self) -> None:
        """Notes what the owner has made by now, as it will make that again after a restart."""
        self._prepared = self._marks()

    def state_dict(self, elsewhere: Inventory, *, unchanged_too: bool = False) -> dict[str, Any]:
        """Under "lost", it names the attributes that have changed and cannot be saved."""
        known = set(map(id, (elsewhere.variables | elsewhere.objects).values()))
        state: dict[str, Any] = {"plain": {}, "parts": {}, "lost": []}
        marks = self._marks()
        # What `prepare` saw changed, and has since gone back, would be changed again by a restart.
        changed = {
            name
            for name, mark in marks.items()
            if not mark == self._given.get(name, self) == self._prepared.get(name, self)
        }
        for name, value in self._items().items():
            if parts := _parts(value):
                state["parts"][name] = {k: _read(x) for k, x in parts.items() if id(x) not in known}
            elif unchanged_too or name in changed:
                try:
                    state["plain"][name] = _encode(value)
                except _NotPlainError:
                    if marks[name] != self._prepared.get(name, self):
                        state["lost"].append(name)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        items = self._items()
        for name, saved in state["plain"].items():
            vars(self._owner)[name] = _decode(saved, items.get(name))
        for name, saved in state["parts"].items():
            for key, part in _parts(items.get(name)).items():
                if key in saved:
                    load = part.assign if isinstance(part, tf.Variable) else part.load_state_dict
                    load(saved[key])

    def _items(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self._owner).items() if name not in self._skip}

    def _marks(self) -> dict[str, Any]:
        return {name: _mark(value, _DEPTH) for name, value in self._items().items()}


def _parts(value: Any) -> dict[str, Any]:
    """The variables, generators and so on that `value` is or has, if it is fit for a state."""
    try:
        found = Inventory({"part": value})
    except CheckpointError:
        return {}
    return {k: x for k, x in (found.variables | found.objects).items() if k not in found.writers}


def _read(part: Any) -> Any:
    return part.numpy() if isinstance(part, tf.Variable) else part.state_dict()


def _encode(value: Any) -> Any:
    """A copy that a checkpoint can hold, and that remembers its types."""
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return value.copy()
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, tf.Tensor) and value.dtype != tf.string:
        return "tensor", value.numpy()
    if isinstance(value, dict):
        return "dict", [[_encode(key), _encode(item)] for key, item in value.items()]
    if isinstance(value, collections.deque):
        return "deque", [*map(_encode, value)], value.maxlen
    if type(value) in _COLLECTIONS.values():
        return type(value).__name__, [*map(_encode, value)]
    raise _NotPlainError


def _decode(saved: Any, now: Any = None) -> Any:
    """The inverse of `_encode`. It fills the container that is there `now`, which may be shared."""
    match saved:
        case ("tensor", array):
            return tf.constant(array)
        case ("dict", pairs):
            now = now if isinstance(now, dict) else {}
            items = {(key := _decode(k)): _decode(item, now.get(key)) for k, item in pairs}
            now.clear()
            now.update(items)
            return now
        case ("list", items) if isinstance(now, list):
            now[:] = map(_decode, items)
            return now
        case (kind, items, *limit):
            return _COLLECTIONS[kind](map(_decode, items), *limit)
    return saved


def _mark(value: Any, depth: int) -> Any:
    """Something small that is equal for as long as `value` has not changed."""
    if isinstance(value, _SCALARS):
        return repr(value)  # NaN is not equal to itself.
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return value.shape, zlib.crc32(np.ascontiguousarray(value).view(np.uint8))
    if isinstance(value, dict):
        return [(repr(key), _mark(item, depth)) for key, item in value.items()]
    if isinstance(value, tuple(_COLLECTIONS.values())):
        return [_mark(item, depth) for item in value]
    if isinstance(value, tf.Tensor):
        return value.ref()
    if depth and inspect.isfunction(value):
        seen = inspect.getclosurevars(value)
        return _mark({**seen.nonlocals, **seen.globals}, depth - 1)
    if depth and _is_users_own(value):
        return _mark(getattr(value, "__dict__", {}), depth - 1)
    return id(value)


def _is_users_own(value: Any) -> bool:
    """Objects of libraries, such as loggers, change inside without being anyone's state."""
    if isinstance(value, keras.Layer | keras.utils.PyDataset | keras.callbacks.Callback):
        return False
    module = type(value).__module__
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    is_library = module.partition(".")[0] in sys.stdlib_module_names or "-packages" in file
    return isinstance(value, types.SimpleNamespace) or not is_library
