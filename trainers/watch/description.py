"""Describes the user's code and the values that it uses, so that two starts can be compared.

A description is a flat dict. Its keys go by position, so that a variable may be renamed, and the
key of a part starts with that of its whole.
"""

import dataclasses
import enum
import functools
import inspect
import os
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from trainers.watch import digests
from trainers.watch.code import (
    REPORTERS,
    branches_on,
    is_users,
    names_in,
    package_of,
    reads,
)
from trainers.watch.generators import is_generator
from trainers.watch.outline import outline_of
from trainers.watch.places import find
from trainers.watch.values import ABSENT, ATOMS, CONTAINERS, attributes, has_index

_DEPTH, _ENTRIES, _ITEMS = 24, 50_000, 32
_CALLED = {"__call__", "call", "forward", "__getitem__", "__iter__", "__len__", "__next__"}
_NO_SETTINGS = {
    *("self", "name", "verbose", "device", "training", "inputs", "outputs", "layers", "download"),
    *("workers", "num_workers", "max_queue_size", "use_multiprocessing", "persistent_workers"),
    *("pin_memory", "prefetch_factor", "timeout"),
}
# How the names of the methods start that Keras or Flax calls on a subclass.
_HOOKS = (
    *("on_", "train_step", "test_step", "compute_loss", "compute_metrics", "update_", "result"),
    "setup",
)
_OF_THE_RUN = ("summaries", "checkpointing", "trainers.trainer", "trainers.run", "trainers.own")

ALWAYS = "#!"
"""How the text of an entry starts that counts even if the graph of the step is the same."""


class Entry(NamedTuple):
    """One fact about a run.

    Attributes:
        label: What the user would call it.
        text: Its value, or "#" and a digest of that.
        is_default: It is an argument of a library's class, and has its default value.
    """

    label: str
    text: str
    is_default: bool = False


Description = dict[str, Entry]


class Parts(NamedTuple):
    """What to describe of an object, by name. Without a `text`, its attributes count too."""

    text: str | None
    parts: Mapping[str, Any]


Special = Callable[[Any], str | Parts | None]
"""Describes what only a framework understands, such as a variable. Returns None for the rest."""


def is_authored(module: str | None) -> bool:
    """Whether a module's code counts. That of an installed library changes with its version."""
    package = sys.modules.get(package_of(module))
    is_installed = "-packages" in (getattr(package, "__file__", None) or "")
    return is_users(module) and not (is_installed and hasattr(package, "__version__"))


def is_authored_function(value: Any) -> bool:
    """`functools.wraps` gives a wrapper the module of what it wraps, so this goes by globals."""
    return isinstance(value, types.FunctionType) and is_authored(value.__globals__.get("__name__"))


def describe(
    scope: str,
    roots: Mapping[str, Any],
    special: Special = lambda value: None,
    known: Mapping[int, str] | None = None,
) -> Description:
    """Describes each root, with all that its code uses. Takes the arguments of `Describer`."""
    describer = Describer(special, known or {}, roots.values())
    for name, root in roots.items():
        describer.add(f"{scope}/{name.replace('/', '.')}", name, root, is_root=True)
    return describer.entries


class Describer:
    """Collects entries.

    Args:
        known: By id, the names of objects that are described elsewhere or not at all.
        roots: Of an object, only the attributes count that the code of these mentions.
    """

    def __init__(self, special: Special, known: Mapping[int, str], roots: Iterable = ()) -> None:
        self._special, self._known = special, known
        self.names = _CALLED.union(*(place.names for place in find(*roots)))
        self._seen: dict[int, Any] = {}
        self.entries: Description = {}

    def add(
        self, key: str, label: str, value: Any, *, is_root: bool = False, is_default: bool = False
    ) -> None:
        """Adds an entry for a value, and those of its parts."""
        if key.count("/") < _DEPTH and len(self.entries) < _ENTRIES:
            self.entries[key] = Entry(label, "")  # A whole comes before its parts.
            text = None if is_root else self._known.get(id(value))
            if text := text or self._describe(key, label, value):
                self.entries[key] = Entry(label, text, is_default)
            else:
                del self.entries[key]

    def add_names(self, key: str, label: str, names: list[str], scope: Mapping[str, Any]) -> None:
        """Adds what the `names` of some code's `Outline` stand for, if `scope` has them."""
        for index, name in enumerate(names):
            if name in scope:
                self.add(f"{key}/{index}", f"{label}: {name}", scope[name])

    def _describe(self, key: str, label: str, value: Any) -> str | None:
        if isinstance(value, Entry):
            return value.text
        if isinstance(value, (*ATOMS, os.PathLike, enum.Enum, range, slice, np.dtype)):
            return digests.of_atom(value, label.rpartition(" ")[2], files=_is_data(key))
        has_parts = hasattr(type(value), "_described")  # As Stepkeeper's own objects have.
        special = value._described() if has_parts else self._special(value)
        if isinstance(special, Parts):
            for name, part in special.parts.items():
                self.add(f"{key}/{name}", f"{label}: {name}", part)
            special = special.text
        if special is not None:
            return special
        if digests.is_array(value):
            return digests.of_array(value, files=_is_data(key))
        if has_index(value):
            value = value.__reduce__()[1][0]
        if isinstance(value, (*CONTAINERS, Mapping)):
            return self._container(key, label, value)
        if value is ABSENT or is_generator(value) or _reports(value):
            return None
        return self._callable(key, label, value) or self._object(key, label, value)

    def _is_new(self, value: Any) -> bool:
        is_new = id(value) not in self._seen
        self._seen[id(value)] = value
        return is_new

    def _container(self, key: str, label: str, value: Any) -> str:
        if isinstance(value, set):
            return digests.of_items(sorted(value, key=repr))
        if isinstance(value, Mapping):
            keys = [name for name in value if name in self.names] if len(value) < 1000 else []
            items = sorted(((str(k), value[k]) for k in keys or value), key=lambda item: item[0])
            if len(items) > _ITEMS:
                pairs = [(name, self._known.get(id(item), item)) for name, item in items]
                return digests.of_items(pairs, files=_is_data(key))
        elif len(value) > _ITEMS and not callable(value[0]):
            is_named = id(value[0]) in self._known  # Such as a model's weights.
            named = [self._known.get(id(x), x) for x in value] if is_named else list(value)
            return digests.of_items(named, files=_is_data(key))
        elif len(value) <= 8 and all(isinstance(item, int | float | None) for item in value):
            return f"({', '.join(digests.of_atom(item) or '' for item in value)})"
        else:
            items = [(str(index), item) for index, item in enumerate(value)]
        if self._is_new(value):
            for name, item in items:
                self.add(f"{key}/{name}", f"{label}.{name}", item)
        return "a dict" if isinstance(value, Mapping) else f"{len(items)} items"

    def _callable(self, key: str, label: str, value: Any) -> str | None:
        if isinstance(value, types.MethodType):
            self.add(f"{key}/self", label.rpartition(".")[0] or label, value.__self__)
            return self._describe(key, label, value.__func__)
        if isinstance(value, functools.partial):
            self.add(f"{key}/arguments", label, [*value.args, *sorted(value.keywords.items())])
            return self._describe(key, label, value.func)
        if is_authored_function(value):
            return self._code(key, label, value, value.__code__, _scope_of(value))
        if isinstance(value, types.GeneratorType) and (frame := value.gi_frame):
            scope = {**frame.f_globals, **frame.f_locals}
            is_own = is_authored(frame.f_globals.get("__name__"))
            return self._code(key, label, value, frame.f_code, scope) if is_own else "a generator"
        if "__wrapped__" in attributes(value):
            return self._describe(key, label, value.__wrapped__)
        return value.__name__ if inspect.isroutine(value) or isinstance(value, np.ufunc) else None

    def _code(
        self, key: str, label: str, owner: Any, code: types.CodeType, scope: Mapping[str, Any]
    ) -> str:
        outline = outline_of(code)
        if self._is_new(owner):
            self.names |= names_in(code)
            # What the code only appends to or overwrites is a log.
            used = {k: scope[k] for k in outline.names if k in scope and reads(code, k)}
            self.add_names(key, label, outline.names, used)
        # The graph of a training step does not show what such a function does in an evaluation.
        return (ALWAYS if branches_on(code, "training") else "#") + outline.digest

    def _object(self, key: str, label: str, value: Any) -> str:
        """Of a library's class, the arguments count. Of the user's, what the code mentions."""
        is_module = isinstance(value, types.ModuleType)
        cls = value if isinstance(value, type) else value.__class__
        if is_module and not is_authored(value.__name__):
            return package_of(value.__name__)
        is_own = is_module or is_authored(cls.__module__)
        if self._is_new(value):
            own = vars(value) if is_module else {} if cls is value else attributes(value)
            arguments, members = _arguments(cls), _members(cls)
            for name, default in arguments.items():
                part = own.get(name, own.get(f"_{name}", ABSENT))
                is_default = isinstance(part, ATOMS) and isinstance(default, ATOMS)
                is_default = bool(is_default and part == default)
                self.add(f"{key}/.{name}", f"{label}: {name}", part, is_default=is_default)
            self.names |= _names_used(members, self.names)
            if is_own or dataclasses.is_dataclass(value) or cls.__name__.endswith("Namespace"):
                parts = members | own
                for name in sorted(parts.keys() & self.names - arguments.keys()):
                    self.add(f"{key}/{name}", f"{label}.{name}", parts[name])
        return "your own" if is_own else cls.__name__


def _is_data(key: str) -> bool:
    return any(part.endswith("data") for part in key.split("/")[:4])


def _scope_of(function: types.FunctionType) -> dict[str, Any]:
    """The globals, the variables of outer functions, and the default arguments that it has."""
    code, everywhere = function.__code__, function.__globals__
    names = names_in(code) & everywhere.keys() - {*code.co_varnames, *code.co_cellvars}
    scope = {name: everywhere[name] for name in names}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        scope[name] = ABSENT if cell == types.CellType() else cell.cell_contents
    parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    return scope | {p.name: p.default for p in parameters if p.default is not p.empty}


def _reports(value: Any) -> bool:
    """Whether it is a logger, a tracker or a part of the run itself, such as the Trainer."""
    module = value.__name__ if isinstance(value, types.ModuleType) else type(value).__module__
    return module.startswith(_OF_THE_RUN) or package_of(module) in REPORTERS


@functools.lru_cache(maxsize=1024)
def _arguments(cls: type) -> dict[str, Any]:
    """The parameters of the constructors that a class has from libraries, with their defaults."""
    arguments: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        is_pythons = package_of(base.__module__) in sys.stdlib_module_names
        is_library = not (is_pythons or is_authored(base.__module__))
        if is_library and inspect.isfunction(init := vars(base).get("__init__")):
            arguments |= {k: p.default for k, p in inspect.signature(init).parameters.items()}
    return {name: default for name, default in arguments.items() if name not in _NO_SETTINGS}


@functools.lru_cache(maxsize=1024)
def _members(cls: type) -> dict[str, Any]:
    """The methods and constants that the user has written into a class."""
    own = [vars(base) for base in reversed(cls.__mro__) if is_authored(base.__module__)]
    members = {name: member for names in own for name, member in names.items()}
    return {
        name: member.fget if isinstance(member, property) else member
        for name, member in members.items()
        if name in _CALLED or not name.startswith("__")
    }


def _names_used(members: dict[str, Any], called: set[str]) -> set[str]:
    """What the methods mention that are called, by the user's code or by the library's base."""
    pending = [x for name, x in members.items() if name in called or name.startswith(_HOOKS)]
    names = {name for name in members if name.startswith(_HOOKS)}
    for method in pending:
        if code := getattr(inspect.unwrap(method) if callable(method) else None, "__code__", None):
            pending += [members[name] for name in names_in(code) - names if name in members]
            names |= names_in(code)
    return names
