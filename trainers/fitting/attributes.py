"""Saves an object that has no `state_dict` by the attributes that change."""

import collections
import copy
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


class Attributes:
    """The attributes of `owner` that are no longer what the program had made them.

    The others are settings, which a restarted program may give other values.

    Args:
        skip: Names to leave alone.
    """

    def __init__(self, owner: Any, skip: Collection[str]) -> None:
        self._owner, self._skip = owner, skip
        self._given = self._marks()
        self._prepared = dict(self._given)

    def prepare(self) -> None:
        """Notes what the owner has made by now, as it will make that again after a restart."""
        self._prepared = self._marks()

    def state_dict(self, elsewhere: Inventory, *, unchanged_too: bool = False) -> dict[str, Any]:
        """Under "lost", it names the attributes that have changed and cannot be saved."""
        known = set(map(id, (elsewhere.variables | elsewhere.objects).values()))
        state: dict[str, Any] = {"plain": {}, "records": {}, "parts": {}, "changed": [], "lost": []}
        for name, value in self._items().items():
            mark = _mark(value, _DEPTH)
            is_prepared = mark == self._prepared.get(name, self)
            has_changed = not is_prepared or mark != self._given.get(name, self)
            state["changed"] += [name] * has_changed
            is_wanted = unchanged_too or has_changed
            if _is_plain(value):
                state["plain"] |= {name: _encode(value)} if is_wanted else {}
            elif name in self._prepared and _is_record(value):
                state["records"] |= {name: _encode(vars(value))} if is_wanted else {}
            else:
                state["parts"][name] = {
                    key: saver.numpy() if isinstance(saver, tf.Variable) else saver.state_dict()
                    for key, saver in _parts(value).items()
                    if id(saver) not in known
                }
                state["lost"] += [] if is_prepared or hasattr(value, "state_dict") else [name]
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # The owner may have had these values from an earlier attempt, but they are no settings.
        for name in state["changed"]:
            self._given.pop(name, None)
        items = self._items()
        for name, saved in state["plain"].items():
            vars(self._owner)[name] = _decode(saved, items.get(name))
        for name, saved in state["records"].items():
            _decode(saved, getattr(items.get(name), "__dict__", None))
        for name, saved in state["parts"].items():
            for key, saver in _parts(items.get(name)).items():
                if key in saved:
                    load = saver.assign if isinstance(saver, tf.Variable) else saver.load_state_dict
                    load(saved[key])

    def _items(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self._owner).items() if name not in self._skip}

    def _marks(self) -> dict[str, Any]:
        return {name: _mark(value, _DEPTH) for name, value in self._items().items()}


def _parts(value: Any) -> dict[str, Any]:
    """The variables, random generators and objects with a `state_dict` in `value`."""
    try:
        found = Inventory({"part": value})
    except CheckpointError:
        return {}
    return found.variables | {
        key: saver
        for key, saver in found.objects.items()
        if key in found.random or (saver is found.parts[key] and key not in found.writers)
    }


def _is_record(value: Any) -> bool:
    """Whether it is an object of the user's that holds only plain values."""
    has_fields = hasattr(value, "__dict__") and not hasattr(value, "state_dict")
    return has_fields and _is_users_own(value) and _is_plain(vars(value))


def _is_plain(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return not value.dtype.hasobject
    if isinstance(value, tf.Tensor):
        return value.dtype != tf.string
    if isinstance(value, dict):
        return all(map(_is_plain, value.items()))
    if type(value) in _COLLECTIONS.values():
        return all(map(_is_plain, value))
    return isinstance(value, _SCALARS)


def _encode(value: Any) -> Any:
    """A copy of a plain value that a checkpoint can hold, and that remembers its types."""
    if isinstance(value, tf.Tensor):
        return "tensor", value.numpy()
    if isinstance(value, dict):
        return "dict", [[_encode(key), _encode(item)] for key, item in value.items()]
    if isinstance(value, collections.deque):
        return "deque", [*map(_encode, value)], value.maxlen
    if type(value) in _COLLECTIONS.values():
        return type(value).__name__, [*map(_encode, value)]
    return copy.copy(value)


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
        return value.shape, zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    if isinstance(value, dict):
        return [(repr(key), _mark(item, depth)) for key, item in value.items()]
    if isinstance(value, list | tuple | set | collections.deque):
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
    if isinstance(value, type | keras.Layer | keras.utils.PyDataset | keras.callbacks.Callback):
        return False
    module = type(value).__module__
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    is_library = module.partition(".")[0] in sys.stdlib_module_names or "-packages" in file
    return isinstance(value, types.SimpleNamespace) or not is_library
