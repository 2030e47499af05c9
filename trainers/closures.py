"""Finds the Python values that a step reads: a trace fixes them, and no checkpoint holds them."""

import dis
import functools
import inspect
import itertools
import operator
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

_LIBRARIES = {"checkpointing", "keras", "numpy", "summaries", "tensorflow", "torch", "trainers"}
_DEPTH = 6
_LOADS = ("LOAD_ATTR", "LOAD_CONST", "LOAD_DEREF", "LOAD_GLOBAL")
_COLLECTING = ("add", "append", "extend")


class Reference(NamedTuple):
    """A variable of Python's, an attribute or an entry of a dict.

    Attributes:
        owners: The objects through which the step reaches it.
        names: All that the function which refers to it names.
        read: Those of the names whose values that function does more with than set or add to.
    """

    label: str
    get: Callable[[], Any]
    set: Callable[[Any], None]
    owners: tuple
    names: frozenset[str]
    read: frozenset[str]

    @property
    def can_be_set(self) -> bool:
        return self.set is not _fixed

    @property
    def is_read(self) -> bool:
        return self.label.rpartition(".")[2] in self.read


def references(step: Callable) -> list[Reference]:
    """What the code of `step` names, and that of the user's functions which it names.

    It goes by names alone, and so misses what is found by a computed key or by iterating.
    """
    return list(_in_callable(step, (), set(), _DEPTH))


def _in_callable(function: Any, owners: tuple, seen: set, depth: int) -> Iterator[Reference]:
    function = getattr(function, "python_function", function)
    if isinstance(function, functools.partial):
        yield from _in_callable(function.func, owners, seen, depth)
    elif isinstance(function, types.MethodType | types.FunctionType):
        owner = getattr(function, "__self__", None)
        function = inspect.unwrap(getattr(function, "__func__", function))
        if depth and _is_new(seen, function, owner) and _is_the_users(function):
            yield from _in_function(function, owner, owners, seen, depth - 1)
    elif callable(function) and not isinstance(function, type):
        for name in ("__call__", "call"):
            if isinstance(method := getattr(function, name, None), types.MethodType):
                yield from _in_callable(method, owners, seen, depth)


def _in_function(
    function: Any, owner: Any, owners: tuple, seen: set, depth: int
) -> Iterator[Reference]:
    names, used, read = _names(function.__code__)
    places = {name: _entry(function.__globals__, name) for name in used}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        write = functools.partial(setattr, cell, "cell_contents")
        places[name] = functools.partial(contents, cell), write
    for name, place in places.items():
        yield from _at(Reference(name, *place, (), names, read), seen, depth)
    if owner is not None:
        itself = Reference(type(owner).__name__, lambda: owner, _fixed, owners, names, read)
        yield from _at(itself, seen, depth)


def _fixed(value: Any) -> None:
    raise TypeError("The object whose method is called cannot be replaced.")


def _at(reference: Reference, seen: set, depth: int) -> Iterator[Reference]:
    yield reference
    label, get, _, owners, names, read = reference
    value = get()
    yield from _in_callable(value, owners, seen, depth)
    is_library = isinstance(value, types.ModuleType) and not _is_the_users(value)
    if not depth or is_library or not _is_new(seen, value, names):
        return
    entries = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    for name in sorted(names):
        member = inspect.getattr_static(type(value), name, None)
        if isinstance(function := getattr(member, "fget", member), types.FunctionType):
            yield from _in_callable(types.MethodType(function, value), owners, seen, depth)
        elif name in entries and not _is_trainers(value):
            found = Reference(
                f"{label}.{name}", *_entry(value, name), (*owners, value), names, read
            )
            yield from _at(found, seen, depth - 1)


def _entry(holder: Any, name: str) -> tuple[Callable, Callable]:
    """Functions that get and set an entry of a dict, or an attribute."""
    entries = holder if isinstance(holder, Mapping) else vars(holder)
    if isinstance(holder, type):
        return functools.partial(entries.get, name), functools.partial(setattr, holder, name)
    return functools.partial(entries.get, name), functools.partial(operator.setitem, entries, name)


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> tuple[frozenset[str], ...]:
    """Of a function and those inside it: the attributes and strings, the globals, what is read."""
    ops = list(dis.get_instructions(code))
    names = {*code.co_names, *(text for text in code.co_consts if isinstance(text, str))}
    used = {op.argval for op in ops if op.opname == "LOAD_GLOBAL"}
    read = {
        op.argval
        for op, following in itertools.pairwise(ops)
        if op.opname in _LOADS and isinstance(op.argval, str)
        if following.opname != "STORE_SUBSCR" and following.argval not in _COLLECTING
    }
    inner = [_names(part) for part in code.co_consts if isinstance(part, types.CodeType)]
    return tuple(frozenset().union(*sets) for sets in zip((names, used, read), *inner, strict=True))


def contents(cell: types.CellType) -> Any:
    """What a closure's variable holds, or None."""
    try:
        return cell.cell_contents
    except ValueError:  # Not assigned yet.
        return None


def _is_new(seen: set, value: Any, context: Any) -> bool:
    key = id(value), id(context)
    return key not in seen and not seen.add(key)  # type: ignore[func-returns-value]


def _is_the_users(code: Any) -> bool:
    """Whether a function or a module is from outside Python and the libraries that train."""
    module = code.__name__ if isinstance(code, types.ModuleType) else code.__module__ or ""
    return isinstance(code, types.ModuleType | types.FunctionType) and (
        module.partition(".")[0] not in _LIBRARIES | sys.stdlib_module_names
    )


def _is_trainers(value: Any) -> bool:
    return type(value).__module__.startswith(("trainers.trainer", "summaries."))
