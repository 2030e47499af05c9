"""Finds everything in a state that must be saved, and gives it a stable key.

The walk is breadth first and alphabetical, so a shared part gets its shortest path as its key,
whatever the order in which the program made it. Its other paths are recorded as aliases.
"""

import enum
import functools
import random
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

import keras
import tensorflow as tf

from checkpointing import private
from checkpointing.errors import CheckpointError
from checkpointing.format import keys
from checkpointing.state import lookups
from checkpointing.state.generators import GENERATORS, GeneratorState

State = Mapping[str, Any]
Parts = Iterable[tuple[str, Any]]

_PLAIN = frozenset({type(None), bool, int, float, str, bytes})
_PROTOCOL = ("state_dict", "load_state_dict")


class _Kind(enum.Enum):
    """What the walk makes of a class. The first that matches counts."""

    VARIABLE = (tf.Variable, keras.Variable)
    SEED = (tf.random.Generator, keras.random.SeedGenerator)
    GENERATOR = GENERATORS
    UNSAVABLE = (
        tf.data.Iterator,
        tf.lookup.experimental.MutableHashTable,
        tf.lookup.experimental.DenseHashTable,
    )
    OPTIMIZER = (keras.Optimizer,)
    LAYER = (keras.Layer,)
    METRIC = (keras.Metric,)
    MODULE = (private.AutoTrackable, keras.optimizers.schedules.LearningRateSchedule)
    MAPPING = (Mapping,)
    SEQUENCE = (list, tuple, deque)
    SET = (set, frozenset)
    OTHER = (object,)


_CONTAINERS = (_Kind.MAPPING, _Kind.SEQUENCE, _Kind.SET)


@functools.lru_cache(maxsize=4096)
def _kind(cls: type) -> _Kind:
    return next(kind for kind in _Kind if issubclass(cls, kind.value))


@functools.lru_cache(maxsize=4096)
def _defines_state_dict(cls: type) -> bool:
    return all(hasattr(cls, name) for name in _PROTOCOL)


def _has_state_dict(value: Any) -> bool:
    # Not hasattr(value, ...): the dicts that people keep settings in answer to any name, or raise.
    if isinstance(value, types.SimpleNamespace):
        return all(name in vars(value) for name in _PROTOCOL)
    return _defines_state_dict(value.__class__)


def _is_state(value: Any) -> bool:
    return _kind(value.__class__) not in (*_CONTAINERS, _Kind.OTHER) or _has_state_dict(value)


def unwrap(variable: Any) -> tf.Variable:
    """The tf.Variable behind a Keras variable, or the tf.Variable itself."""
    return variable.value if isinstance(variable, keras.Variable) else variable


class Inventory:
    """What a state holds at this moment, by key.

    Attributes:
        variables: every tf.Variable.
        objects: everything with a `state_dict`, NumPy's and Python's generators included.
        writers: the keys of those objects that also have `sync`.
        random: the keys of those variables and objects that are random state.
        aliases: for each further path to a shared part, that part's key.
        classes: the class names of layers that are known only by position.
        parts: every object met on the way, as the state holds it.
    """

    def __init__(self, state: State) -> None:
        if not isinstance(state, Mapping):
            raise CheckpointError(
                f"The state must be a dict such as {{'model': model}}, not {type(state).__name__}."
            )
        self.variables: dict[str, tf.Variable] = {}
        self.objects: dict[str, Any] = {}
        self.writers: set[str] = set()
        self.random: set[str] = set()
        self.aliases: dict[str, str] = {}
        self.classes: dict[str, str] = {}
        self.parts: dict[str, Any] = {}
        self._keys: dict[int, str] = {}
        self._keras_objects: list[str] = []
        self._optimizers: list[str] = []

        self._walk(self._items("", state, listed=True), listed=True)
        # Slots are named after their variables, so these must have their keys first.
        self._add_unnamed_variables()
        for key in self._optimizers:  # grows where one optimizer wraps another
            self._walk(self._optimizer_parts(key, self.parts[key]), listed=False)
            self._keras_objects.append(key)
        self._add_unnamed_variables()

    @property
    def logs(self) -> set[str]:
        return self.writers

    def key_of(self, variable: Any) -> str | None:
        """The key of a Keras or TensorFlow variable, if the state holds it."""
        return self._keys.get(id(unwrap(variable)))

    def optimized(self) -> dict[str, list[str | None]]:
        """For each built optimizer, the keys of the variables that it updates."""
        return {
            key: [self.key_of(v) for v in private.optimized_variables(self.parts[key])]
            for key in self._optimizers
            if self.parts[key].built
        }

    def unbuilt(self) -> list[str]:
        """The keys of the layers and optimizers that are yet to make their variables."""
        return [
            key
            for key, part in self.parts.items()
            if isinstance(part, keras.Layer | keras.Optimizer) and not part.built
        ]

    def _walk(self, parts: Parts, listed: bool) -> None:
        """Visits `parts` and all below them.

        What the user `listed` in the state must be savable. An object's attributes may be anything.
        """
        queue = deque([(parts, listed)])
        while queue:
            parts, listed = queue.popleft()
            for key, value in parts:
                # Not type(value): tf.Module puts proxies around dicts and tuples.
                kind = _kind(value.__class__)
                if kind is _Kind.VARIABLE:
                    self._add_variable(key, value)
                elif not _may_hold_state(value) and not (listed and kind in _CONTAINERS):
                    if listed and value is not None:
                        _refuse(key, value, _HOW_TO_SAVE)
                elif self._is_new(key, value, id(value)):
                    below = self._visit(key, value, kind, listed)
                    queue.append((below, listed and kind in _CONTAINERS))

    def _is_new(self, key: str, value: Any, identity: int) -> bool:
        first = self._keys.setdefault(identity, key)
        if first is not key:
            self.aliases[key] = first
            return False
        if key in self.parts:
            _refuse(key, value, "Another part has the same key; rename one of them.")
        self.parts[key] = value  # also keeps it alive, so that its id stays its own
        return True

    def _add_variable(self, key: str, variable: Any) -> None:
        inner = unwrap(variable)
        if self._is_new(key, variable, id(inner)):
            self.variables[key] = inner

    def _visit(self, key: str, value: Any, kind: _Kind, listed: bool) -> Parts:
        """Records what `value` itself holds, and returns its parts."""
        if _has_state_dict(value):
            self.objects[key] = value
            if hasattr(value, "sync"):
                self.writers.add(key)
            if kind in _CONTAINERS:
                return ()
        match kind:
            case _Kind.SEED:
                self.random.add(f"{key}/state")
                return [(f"{key}/state", value.state)]
            case _Kind.GENERATOR if not isinstance(value, random.SystemRandom):
                self.random.add(key)
                self.objects[key] = GeneratorState(value)
            case _Kind.GENERATOR | _Kind.UNSAVABLE:
                _refuse(key, value, "Keep it outside the state, and save what rebuilds it.")
            case _Kind.OPTIMIZER:
                self._optimizers.append(key)
            case _Kind.LAYER | _Kind.METRIC:
                return self._keras_parts(key, value)
            case _Kind.MODULE:
                return _attributes(key, value, skip=frozenset())
            case _Kind.MAPPING:
                return self._items(key, value, listed)
            case _Kind.SEQUENCE:
                return [(f"{key}/{index}", item) for index, item in enumerate(value)]
            case _Kind.SET if listed or any(map(_is_state, value)):
                _refuse(key, value, "A set has no stable order; use a list or a dict.")
        return ()

    def _items(self, key: str, mapping: Mapping[Any, Any], listed: bool) -> Parts:
        items = []
        for name, value in mapping.items():
            if isinstance(name, str | int | float | tuple | enum.Enum):
                items.append((keys.join(key, name), value))
            elif listed or _is_state(value):
                _refuse(key or "the state", mapping, f"Its key {name!r} is no string or number.")
        return sorted(items, key=lambda item: item[0])

    def _keras_parts(self, key: str, value: Any) -> Parts:
        self._keras_objects.append(key)
        if key.rpartition("/")[2].isdecimal():
            self.classes[key] = type(value).__name__
        parts = _attributes(key, value, skip=private.BOOKKEEPING)
        if isinstance(value, keras.Sequential | keras.Function):
            parts.append((f"{key}/layers", value.layers))
        return parts + [(f"{key}/{name}", table) for name, table in lookups.tables(value).items()]

    def _optimizer_parts(self, key: str, optimizer: keras.Optimizer) -> Iterator[tuple[str, Any]]:
        owners = [self.key_of(v) for v in private.optimized_variables(optimizer)]
        for path, value in _attributes(key, optimizer, skip=private.BOOKKEEPING):
            if isinstance(value, list) and len(value) == len(owners) and _are_slots(value):
                for index, (owner, slot) in enumerate(zip(owners, value, strict=True)):
                    yield f"{path}/{owner or index}", slot
            elif not isinstance(value, Mapping):  # its keys would be ids or generated names
                yield path, value

    def _add_unnamed_variables(self) -> None:
        """Adds variables that Keras tracks but no attribute names, to their innermost owner."""
        while self._keras_objects:
            key = self._keras_objects.pop()
            unnamed = [v for v in self.parts[key].variables if self.key_of(v) is None]
            for index, variable in enumerate(unnamed):
                self._add_variable(f"{key}/.variables/{index}", variable)


def _attributes(key: str, owner: Any, skip: frozenset[str]) -> list[tuple[str, Any]]:
    """The attributes that may hold state. `_kernel` is called `kernel` unless that is taken."""
    attributes = vars(owner)
    names = [
        name
        for name, value in attributes.items()
        if type(value) not in _PLAIN
        and name not in skip
        and not name.startswith(private.TRACKING_PREFIX)
        and _may_hold_state(value)
    ]
    return [
        (keys.join(key, name if name[1:] in names else name.removeprefix("_")), attributes[name])
        for name in sorted(names)
    ]


def _may_hold_state(value: Any) -> bool:
    kind = _kind(value.__class__)
    if kind in _CONTAINERS:
        items = value.values() if kind is _Kind.MAPPING else value
        if not _PLAIN.issuperset(map(type, items)):
            return True
    return _is_state(value)


def _are_slots(values: list[Any]) -> bool:
    return all(value is None or isinstance(value, keras.Variable) for value in values)


_HOW_TO_SAVE = (
    "Put its value in a tf.Variable, or in an object with state_dict and load_state_dict."
)


def _refuse(key: str, value: Any, remedy: str) -> NoReturn:
    raise CheckpointError(f"Cannot save {key!r}, of type {value.__class__.__name__}. {remedy}")
