"""Finds the values that the user's code can reach."""

import collections
import dataclasses
import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from trainers.watch.code import STEPKEEPER, is_users, names_in, package_of, reads
from trainers.watch.values import ABSENT, ATOMS, attributes, set_attribute

_DEPTH = 10
_VISITS = 20_000
_ITEMS, _ALL_ITEMS = 32, 2000  # Of one container, and of all. Larger ones hold examples.
_LEAVES = (*ATOMS, np.ndarray)


@dataclasses.dataclass(eq=False)
class Place:
    """Where a value is kept: a global, a cell, an attribute, an item or a bound argument.

    Attributes:
        label: What the user would call it, such as `agent.epsilon`.
        owners: The objects and containers through which it is reached, outermost first.
        set: None if the value cannot be replaced, as that of a default argument cannot.
        code: The functions that use it.
    """

    label: str
    owners: tuple
    get: Callable[[], Any]
    set: Callable[[Any], None] | None = None
    code: frozenset[CodeType] = frozenset()

    @property
    def name(self) -> str:
        return self.label.rpartition(".")[2].rstrip("'")

    @property
    def names(self) -> frozenset[str]:
        """All that the functions which use it mention."""
        return frozenset().union(*map(names_in, self.code))

    def is_read(self, suffix: str = "") -> bool:
        """Whether one of those functions reads it, or an attribute of it such as ".normal"."""
        return any(reads(code, self.name + suffix) for code in self.code)


Link = tuple[Any, Place, CodeType | None]
"""What tells a place from all others, the place, and the function that uses it."""


def find(
    *roots: Any, deep: bool = False, parts: Callable[[Any], Iterable | None] = lambda value: None
) -> list[Place]:
    """The places that can be reached from `roots`, nearest first, each with a label of its own.

    Of an object, only the attributes count that the code which holds it mentions. The order and
    the labels are the same in each run of a program.

    Args:
        deep: Also go through the code of libraries, and through all that an iterable holds.
        parts: Returns what to look at in a value that the caller knows better, or else None.
    """
    walk = _Walk(deep)
    places: dict[Any, Place] = {}
    visited: dict[tuple, Any] = {}
    queue = collections.deque((_bound(root), 0) for root in roots)
    while queue and len(visited) < _VISITS:
        (identity, place, code), depth = queue.popleft()
        place = places.setdefault(identity, place)
        place.code |= {code} if code else set()
        value = place.get()
        is_leaf = value is ABSENT or isinstance(value, _LEAVES) or depth > _DEPTH
        if not is_leaf and (id(value), code) not in visited:
            visited[id(value), code] = value
            if (known := parts(value)) is not None:
                queue.extend((_bound(part), depth) for part in known)
            else:
                below = depth + (not isinstance(value, MethodType))
                queue.extend((link, below) for link in walk.links(place, value, code))
    # Many absent "globals" are really the names of attributes, so they get their labels last.
    counts: collections.Counter[str] = collections.Counter()
    for place in sorted(places.values(), key=lambda place: place.get() is ABSENT):
        counts[place.label] += 1
        place.label += "'" * (counts[place.label] - 1)
    return list(places.values())


class _Walk:
    """Knows the ways from a value to the places in it."""

    def __init__(self, deep: bool) -> None:
        self._deep, self._items_left = deep, _ALL_ITEMS

    def links(self, place: Place, value: Any, code: CodeType | None) -> Iterator[Link]:
        if isinstance(value, MethodType):
            yield _bound(value.__func__)
            yield _bound(value.__self__, None, place.owners, self._code_of(value))
        elif isinstance(value, functools.partial):
            code = self._code_of(value.func)
            yield _bound(value.func, None, place.owners)
            yield from (_bound(part, code=code) for part in value.args)
            yield from (_bound(part, name, code=code) for name, part in value.keywords.items())
        elif not self._deep and hasattr(type(value), "_users_parts"):  # As an Evaluator has.
            yield from (_bound(part, name) for name, part in value._users_parts().items())
        elif self._may_enter(value):
            if isinstance(value, FunctionType) and (self._deep or is_users(value.__module__)):
                yield from _in_function(value)
            yield from self._in_container(place, value, code)
            yield from self._in_object(place, value, code)

    def _may_enter(self, value: Any) -> bool:
        if isinstance(value, ModuleType | type):
            return is_users(value.__module__ if isinstance(value, type) else value.__name__)
        return self._deep or package_of(type(value).__module__) not in STEPKEEPER

    def _code_of(self, function: Any) -> CodeType | None:
        is_plain = isinstance(function, FunctionType | MethodType)
        function = inspect.unwrap(function) if is_plain else None
        is_followed = self._deep or is_users(getattr(function, "__module__", None))
        return getattr(function, "__code__", None) if is_followed else None

    def _in_container(self, place: Place, value: Any, code: CodeType | None) -> Iterator[Link]:
        owners = (*place.owners, value)
        if isinstance(value, list | tuple | dict) and self._items_left > 0:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            for index, (key, item) in enumerate(itertools.islice(items, _ITEMS)):
                is_named = code and isinstance(key, str) and key in names_in(code)
                if not (is_named or isinstance(item, _LEAVES)):
                    self._items_left -= 1
                    yield _bound(item, f"{place.label}[{index}]", owners, code)
        if isinstance(value, Mapping) and code:
            for key in sorted(filter(value.__contains__, names_in(code))):
                yield _entry(value, key, f"{place.label}.{key}", owners, code)

    def _in_object(self, place: Place, value: Any, code: CodeType | None) -> Iterator[Link]:
        cls, owners = type(value), (*place.owners, value)
        names = {"__wrapped__", *(names_in(code) if code else ())}
        names |= {"__call__", "call"} if callable(value) else set()
        # An iterable is read by code that is not in sight, so all of it counts.
        is_whole = self._deep and (hasattr(cls, "__iter__") or hasattr(cls, "__getitem__"))
        names |= {"__getitem__", "__iter__"} if is_whole else set()
        for name in attributes(value):
            if is_whole or name in names:
                get = functools.partial(_attribute, value, name)
                put = functools.partial(set_attribute, value, name)
                yield (id(value), ".", name), Place(f"{place.label}.{name}", owners, get, put), code
        members = {n: vars(c)[n] for c in reversed(cls.__mro__) for n in names & vars(c).keys()}
        for _, member in sorted(members.items()):
            function = attributes(member).get("__wrapped__", member)  # As under `tf.function`.
            function = member.fget if isinstance(member, property) else function
            if isinstance(function, FunctionType) and self._code_of(function):
                yield _bound(MethodType(function, value), None, place.owners)


def _in_function(function: FunctionType) -> Iterator[Link]:
    code = function.__code__
    parameters = code.co_varnames[: code.co_argcount]
    defaults = [*zip(parameters[::-1], (function.__defaults__ or ())[::-1], strict=False)][::-1]
    for name, default in [*defaults, *(function.__kwdefaults__ or {}).items()]:
        yield _bound(default, name, code=code)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        put = functools.partial(setattr, cell, "cell_contents")
        yield (id(cell), name), Place(name, (), functools.partial(_cell, cell), put), code
    for name in sorted(_globals_in(code)) if is_users(function.__module__) else ():
        yield _entry(function.__globals__, name, name, (), code)


def _globals_in(code: CodeType) -> set[str]:
    inner = [_globals_in(part) for part in code.co_consts if isinstance(part, CodeType)]
    return set(code.co_names).union(*inner)


def _bound(
    value: Any, label: str | None = None, owners: tuple = (), code: CodeType | None = None
) -> Link:
    return id(value), Place(label or type(value).__name__, owners, lambda: value), code


def _entry(mapping: Any, key: str, label: str, owners: tuple, code: CodeType) -> Link:
    get = functools.partial(mapping.get, key, ABSENT)
    put = functools.partial(operator.setitem, mapping, key)
    return (id(mapping), key), Place(label, owners, get, put), code


def _attribute(owner: Any, name: str) -> Any:
    try:
        return object.__getattribute__(owner, name)
    except AttributeError:
        return ABSENT


def _cell(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT
