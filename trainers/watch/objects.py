"""The objects that a program has made before training, and those that training adds to them.

A restarted program makes the first kind again, so a checkpoint only names them. Nothing is pickled.
"""

import collections
import copy
import dataclasses
import functools
import io
import queue
import socket
import sys
import threading
import types
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from checkpointing import CheckpointError
from checkpointing.internal import Inventory
from trainers.frameworks import is_a
from trainers.watch.code import REPORTERS, package_of
from trainers.watch.generators import global_generators, is_generator
from trainers.watch.places import Place
from trainers.watch.values import ABSENT, ATOMS, CONTAINERS, attributes, is_helper, set_attribute

_MOST_OBJECTS, _MOST_ITEMS = 5000, 1000
_CODE = (types.ModuleType, type, types.FunctionType, types.MethodType, types.BuiltinFunctionType)
_OF_THE_PROCESS = (
    *(type(threading.Lock()), type(threading.RLock()), threading.Thread, threading.Event),
    *(socket.socket, queue.Queue),
)


@dataclasses.dataclass
class OriginalObject:
    """Stands for the object that the program had under a label, or for none at all."""

    label: str | None


@dataclasses.dataclass
class NewObject:
    """Stands for a helper object or a generator that was made during training."""

    module: str
    name: str
    state: Any


@dataclasses.dataclass
class CopiedObject:
    """Stands for a copy of the PyTorch module under a label, with weights of its own."""

    label: str
    state: Any
    training: bool


class Originals:
    """Finds the objects in some places, in helper objects and in containers.

    It takes the arguments of `Watch`.

    Attributes:
        places: By label, those that lie in none of the objects.
        by_label: Each object, under the label of the nearest way to it.
        helpers: Those whose attributes are values by themselves. The owner's label is empty.
    """

    def __init__(
        self, places: list[Place], owner: Any, skip: Collection[str], known: Collection[int]
    ) -> None:
        self._skip, self._known = skip, known
        self.helpers = {} if owner is None else {"": owner}
        self.by_label: dict[str, Any] = {}
        self._labels: dict[int, str] = {}
        self._entered = {id(owner)}
        self._mixed: set[str] = set()  # The labels of the containers that hold helpers.
        self.places: dict[str, Place] = {}
        self._visit(self.values().items())
        for place in places:
            is_elsewhere = any(id(x) in known or _is_service(x) for x in place.owners)
            if not (is_elsewhere or (place.owners and id(place.owners[-1]) in self._entered)):
                self.places[place.label] = place
                self._visit([(place.label, place.get())])
        self.helper_ids = set(map(id, self.helpers.values()))

    def values(self) -> dict[str, Any]:
        """What the places and the helpers hold now, by label."""
        values = {label: place.get() for label, place in self.places.items()}
        for label, helper in self.helpers.items():
            values |= self._attributes(label, helper)
        moved = {x for x in self.places if values.get(x) is not self.by_label.get(x)}
        return {k: v for k, v in values.items() if id(v) not in self._known or k in moved}

    def _attributes(self, label: str, helper: Any) -> dict[str, Any]:
        shared = {  # Such as a list that is defined in the class's body.
            name: value
            for cls in reversed(type(helper).__mro__[:-1])
            for name, value in vars(cls).items()
            if isinstance(value, list | dict | set | np.ndarray) and not name.startswith("_")
        }
        values = (shared | attributes(helper)).items()
        if label:
            return {f"{label}.{name}": value for name, value in values}
        return {name: value for name, value in values if name not in self._skip}

    def _visit(self, start: Iterable[tuple[str, Any]]) -> None:
        pending = collections.deque((label, label, value) for label, value in start)
        while pending and len(self.by_label) < _MOST_OBJECTS:
            label, root, value = pending.popleft()
            if isinstance(value, ATOMS) or value is ABSENT:
                continue
            self.by_label[label] = value
            if self._labels.setdefault(id(value), label) != label or id(value) in self._known:
                continue
            if isinstance(value, CONTAINERS):
                self._entered.add(id(value))
                items = value.items() if isinstance(value, dict) else enumerate(value)
                if len(value) <= _MOST_ITEMS:
                    pending += ((f"{label}[{key}]", root, item) for key, item in items)
            elif _is_data_holder(value):
                self._entered.add(id(value))
                self.helpers[label] = value
                self._mixed.add(root)
                pending += ((key, key, x) for key, x in self._attributes(label, value).items())

    # Values that hold objects.

    def is_inside(self, label: str, value: Any) -> bool:
        """Whether a value is one of the helpers, or may hold one."""
        return label in self._mixed or id(value) in self.helper_ids

    def flatten(self, value: Any) -> Any:
        """A value with stand-ins for the objects in it. What it cannot replace, it leaves."""
        if isinstance(value, (*ATOMS, np.ndarray)):
            return value
        if isinstance(value, CONTAINERS):
            return _mapped(self.flatten, value)
        cls = type(value)
        if id(value) in self._labels or belongs_to_process(value):
            return OriginalObject(self._labels.get(id(value)))
        if isinstance(value, np.random.Generator):
            bits = value.bit_generator
            return NewObject("numpy.random", type(bits).__name__, bits.state)
        if _is_data_holder(value) and _class_named(cls.__module__, cls.__qualname__) is cls:
            return NewObject(cls.__module__, cls.__qualname__, self.flatten(attributes(value)))
        for label, model in self.by_label.items() if is_a(value, "torch.nn.Module") else ():
            if type(model) is cls and repr(model) == repr(value):
                return CopiedObject(label, dict(value.state_dict()), value.training)
        return value

    def inflate(self, saved: Any, into: Any = None) -> Any:
        """The reverse of `flatten`. A container's items are put `into` another, if one is given."""
        match saved:
            case OriginalObject(label):
                return None if label is None else self.by_label.get(label)
            case NewObject(module, name, state):
                return _make(module, name, self.inflate(state))
            case CopiedObject(label, state, training):
                module = copy.deepcopy(self.by_label[label])
                module.load_state_dict(state)
                return module.train(training)
        value = _mapped(self.inflate, saved) if isinstance(saved, CONTAINERS) else saved
        if not isinstance(into, dict | list | set | collections.deque):
            return value
        into.clear()
        (into.update if isinstance(into, dict | set) else into.extend)(value)
        return into

    # Objects whose state cannot be seen from outside.

    def save_parts(self, known: Collection[int], variables: bool) -> dict[str, Any]:
        saved = {
            label: {
                key: part.state_dict() if hasattr(part, "state_dict") else part.numpy()
                for key, part in _parts_of(self.by_label[label]).items()
                if id(part) not in known and (variables or hasattr(part, "state_dict"))
            }
            for label in self._holders_of_parts
            if id(self.by_label[label]) not in known
        }
        return {label: parts for label, parts in saved.items() if parts}

    def load_parts(self, saved: Mapping[str, Any]) -> None:
        for label in saved.keys() & self.by_label.keys():
            for key, part in _parts_of(self.by_label[label]).items():
                if key in saved[label]:
                    (getattr(part, "load_state_dict", None) or part.assign)(saved[label][key])

    @functools.cached_property
    def _holders_of_parts(self) -> list[str]:
        others = {*self._entered, *self._known, *map(id, global_generators().values())}
        kinds = (*_CODE, *CONTAINERS, np.ndarray)
        labels = (label for key, label in self._labels.items() if key not in others)
        return [label for label in labels if not isinstance(self.by_label[label], kinds)]


def _is_data_holder(value: Any) -> bool:
    saves_itself = hasattr(type(value), "state_dict")
    is_other = isinstance(value, _CODE) or is_generator(value) or saves_itself
    return is_helper(value.__class__) and not is_other and not _is_service(value)


def _is_service(value: Any) -> bool:
    """Whether it is a client or the like, whose insides change and mean nothing after a restart."""
    parts = attributes(value).values() if is_helper(value.__class__) else ()
    return any(isinstance(part, _OF_THE_PROCESS) for part in parts)


def belongs_to_process(value: Any) -> bool:
    """Whether it is an open file or a progress bar, which each attempt makes for itself."""
    return isinstance(value, io.IOBase) or package_of(type(value).__module__) in REPORTERS


def _mapped(function: Any, container: Any) -> Any:
    if isinstance(container, dict):
        return {key: function(item) for key, item in container.items()}
    items = map(function, container)
    if isinstance(container, collections.deque):
        return collections.deque(items, container.maxlen)
    if isinstance(container, tuple):
        return tuple.__new__(type(container) if hasattr(container, "_fields") else tuple, items)
    return container if isinstance(container, set) else list(items)


def _class_named(module: str, name: str) -> Any:
    """A class that the program has defined or imported. One inside a function is the latest."""
    if "<locals>" not in name:
        return functools.reduce(
            lambda x, n: getattr(x, n, None), name.split("."), sys.modules.get(module)
        )
    classes = reversed(object.__subclasses__())
    return next((c for c in classes if (c.__module__, c.__qualname__) == (module, name)), None)


def _make(module: str, name: str, state: Any) -> Any:
    cls = _class_named(module, name)
    if isinstance(cls, type) and issubclass(cls, np.random.BitGenerator):
        generator = np.random.Generator(cls())
        generator.bit_generator.state = state
        return generator
    if not (isinstance(cls, type) and is_helper(cls)):
        raise CheckpointError(
            f"The checkpoint holds a {module}.{name}, but the program has no such class.",
            "Define or import it before training.",
        )
    helper = cls() if cls is types.SimpleNamespace else object.__new__(cls)
    for key, value in state.items():
        set_attribute(helper, key, value)
    return helper


def _parts_of(value: Any) -> dict[str, Any]:
    """The variables, random generators and objects with a `state_dict` in `value`."""
    try:
        inventory = Inventory({"part": value})
    except CheckpointError:
        return {}
    return inventory.variables | {
        key: part
        for key, part in inventory.objects.items()
        if key in inventory.random
        or (part is inventory.parts[key] and key not in inventory.writers)
    }
