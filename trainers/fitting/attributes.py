"""Saves an object that has no `state_dict` by the attributes that change."""

import collections
import copy
import datetime
import functools
import pathlib
import sys
import types
import zlib
from collections.abc import Callable, Collection, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from checkpointing import CheckpointError, Inventory

_SCALARS = (types.NoneType, bool, int, float, str, bytes)
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, collections.deque)}
CONTAINERS = (dict, *_COLLECTIONS.values())
_DICTS: dict[str, Callable[[], dict]] = {
    "Counter": collections.Counter,
    "OrderedDict": collections.OrderedDict,
    **{
        kind.__name__: functools.partial(collections.defaultdict, kind)
        for kind in (list, set, dict, int, float)
    },
}
"""By their class or their default."""
_TEXTS: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "datetime": (datetime.datetime, str, datetime.datetime.fromisoformat),
    "date": (datetime.date, str, datetime.date.fromisoformat),
    "timedelta": (
        datetime.timedelta,
        lambda span: str(span // span.resolution),
        lambda text: datetime.timedelta(microseconds=int(text)),
    ),
    "path": (pathlib.Path, str, pathlib.Path),
}
"""Values that are saved as text: their class, and the ways there and back."""
_ATOMS = (*_SCALARS, *(kind for kind, _, _ in _TEXTS.values()))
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
        self._prepared, self._remade = dict(self._given), of(owner, skip)

    def prepare(self) -> None:
        """Notes what the owner has made by now, as it will make that again after a restart."""
        self._prepared, self._remade = self._marks(), of(self._owner, self._skip)

    def state_dict(self, known: set[int], *, unchanged_too: bool = False) -> dict[str, Any]:
        """Under "lost", it names the attributes that have changed and cannot be saved."""
        now = self._marks()
        since_prepared = [name for name in now if now[name] != self._prepared.get(name, self)]
        changed = [k for k in now if k in since_prepared or now[k] != self._given.get(k, self)]
        wanted = now if unchanged_too else changed
        state = save(of(self._owner, self._skip), wanted, since_prepared, self._remade, known)
        return state | {"changed": changed}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # The owner may have had these values from an earlier attempt, but they are no settings.
        for name in state["changed"]:
            self._given.pop(name, None)
        vars(self._owner).update(load(state, of(self._owner, self._skip)))

    def _marks(self) -> dict[str, Any]:
        return {name: mark(value, _DEPTH) for name, value in of(self._owner, self._skip).items()}


def of(owner: Any, skip: Collection[str]) -> dict[str, Any]:
    """An object's attributes, with the lists and such that its class holds for it."""
    found = {
        name: value
        for kind in reversed(type(owner).__mro__)
        for name, value in vars(kind).items()
        if isinstance(value, (*CONTAINERS, np.ndarray)) and not name.startswith("__")
    }
    return {name: value for name, value in (found | vars(owner)).items() if name not in skip}


def save(
    values: Mapping[str, Any],
    wanted: Collection[str],
    changed: Collection[str],
    remade: Mapping[str, Any],
    known: set[int],
) -> dict[str, Any]:
    """Copies the `wanted` values, and the variables and generators in any.

    Args:
        changed: Those to name under "lost" if they cannot be saved.
        remade: The objects that a restarted program makes again. Others may hold them too.
        known: The ids of the variables and generators that are saved elsewhere.
    """
    state: dict[str, Any] = {"plain": {}, "records": {}, "parts": {}, "lost": []}
    for name, value in values.items():
        if _is_plain(value):
            state["plain"] |= {name: _encode(value)} if name in wanted else {}
        elif name in remade and _is_record(value):
            state["records"] |= {name: _encode(vars(value))} if name in wanted else {}
        else:
            state["parts"][name] = {
                key: saver.numpy() if isinstance(saver, tf.Variable) else saver.state_dict()
                for key, saver in _parts(value).items()
                if id(saver) not in known
            }
            state["lost"] += [name] * (name in changed and not hasattr(value, "state_dict"))
    return state | {"replaced": [k for k in state["plain"] if values[k] is not remade.get(k)]}


def load(state: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Fills `values` with what `save` gave. Returns the plain ones, for the caller to assign."""
    for name, saved in state["records"].items():
        _decode(saved, getattr(values.get(name), "__dict__", None))
    for name, saved in state["parts"].items():
        for key, saver in _parts(values.get(name)).items():
            if key in saved:
                fill = saver.assign if isinstance(saver, tf.Variable) else saver.load_state_dict
                fill(saved[key])
    plain = {}
    for name, saved in state["plain"].items():
        now: Any = values.get(name)
        if name in state.get("replaced", ()):  # Only its class is of use.
            now = _emptied(now) if isinstance(now, dict) else None
        if _fits(saved, now):
            now[...], plain[name] = saved, now
        else:
            plain[name] = _decode(saved, now)
    return plain


def _emptied(entries: dict) -> dict:
    entries = copy.copy(entries)
    entries.clear()
    return entries


def _fits(saved: Any, now: Any) -> bool:
    are_arrays = isinstance(saved, np.ndarray) and isinstance(now, np.ndarray)
    return (
        are_arrays and now.flags.writeable and (now.shape, now.dtype) == (saved.shape, saved.dtype)
    )


def is_saved_whole(value: Any) -> bool:
    return _is_plain(value) or _is_record(value)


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
    return has_fields and is_users_own(value) and _is_plain(vars(value))


def _is_plain(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return not value.dtype.hasobject
    if isinstance(value, tf.Tensor):
        return value.dtype != tf.string
    if isinstance(value, dict):
        return all(map(_is_plain, value.items()))
    if type(value) in _COLLECTIONS.values():
        return all(map(_is_plain, value))
    return isinstance(value, _ATOMS)


def _encode(value: Any) -> Any:
    """A copy of a plain value that a checkpoint can hold, and that remembers its types."""
    if isinstance(value, tf.Tensor):
        return "tensor", value.numpy()
    if isinstance(value, dict):
        kind = getattr(getattr(value, "default_factory", type(value)), "__name__", "")
        pairs = [[_encode(key), _encode(item)] for key, item in value.items()]
        return "dict", pairs, "" if type(value) is dict else kind
    if isinstance(value, collections.deque):
        return "deque", [*map(_encode, value)], value.maxlen
    if type(value) in _COLLECTIONS.values():
        return type(value).__name__, [*map(_encode, value)]
    for name, (kind, write, _) in _TEXTS.items():
        if isinstance(value, kind):
            return name, write(value)
    return copy.copy(value)


def _decode(saved: Any, now: Any = None) -> Any:
    """The inverse of `_encode`. It fills the container that is there `now`, which may be shared."""
    match saved:
        case ("tensor", array):
            return tf.constant(array)
        case ("dict", pairs, *kind):
            now = now if isinstance(now, dict) else _DICTS.get("".join(kind), dict)()
            items = {(key := _decode(k)): _decode(item, now.get(key)) for k, item in pairs}
            now.clear()
            now.update(items)
            return now
        case ("list", items) if isinstance(now, list):
            now[:] = map(_decode, items)
            return now
        case (kind, str(text)):
            return _TEXTS[kind][2](text)
        case (kind, items, *limit):
            return _COLLECTIONS[kind](map(_decode, items), *limit)
    return copy.copy(saved)


def mark(value: Any, depth: int) -> Any:
    """Something small that is equal for as long as `value` has not changed."""
    if isinstance(value, _ATOMS):
        return repr(value)  # NaN is not equal to itself.
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return value.shape, zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    if isinstance(value, dict):
        return [(repr(key), mark(item, depth)) for key, item in value.items()]
    if isinstance(value, list | tuple | set | collections.deque):
        return [mark(item, depth) for item in value]
    if isinstance(value, tf.Tensor):
        return value.ref()
    if depth and is_users_own(value):
        return mark(getattr(value, "__dict__", {}), depth - 1)
    return id(value)


def is_users_own(value: Any) -> bool:
    """Objects of libraries, such as loggers, change inside without being anyone's state."""
    if isinstance(value, type | keras.Layer | keras.utils.PyDataset | keras.callbacks.Callback):
        return False
    module = type(value).__module__
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    is_library = module.partition(".")[0] in sys.stdlib_module_names or "-packages" in file
    return isinstance(value, types.SimpleNamespace) or not is_library
