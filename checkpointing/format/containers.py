"""Takes Python's containers and records apart, and puts them together again.

A file names a class only so that it can be recognised. The class itself comes from the live
object or, for the items of a container that starts empty, from those that the program has
defined. Nothing is imported, and no constructor of the user's is run.
"""

import collections
import dataclasses
import datetime
import enum
import functools
import pathlib
import types
import zoneinfo
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

import numpy as np

Form = dict[str, Any]  # JSON: the "kind" of a container, and what else rebuilds it

_FACTORIES = {factory.__name__: factory for factory in (int, float, bool, str, list, dict, set)}
_BY_ITEMS = {"set": set, "frozenset": frozenset, "bytearray": bytearray}
_MAPPINGS = {"Counter": collections.Counter, "OrderedDict": collections.OrderedDict}


def _split_time(time: datetime.datetime | datetime.time) -> list[Any]:
    """ISO's text has only a time zone's offset, and cannot tell the hour that a clock repeats."""
    zone = time.tzinfo.key if isinstance(time.tzinfo, zoneinfo.ZoneInfo) else None
    return [time.isoformat(), zone, time.fold]


def _join_time(cls: Any, text: str, zone: str | None, fold: int) -> Any:
    time = cls.fromisoformat(text)
    return time.replace(tzinfo=zoneinfo.ZoneInfo(zone) if zone else time.tzinfo, fold=fold)


# Immutable values, by their kind: the class, what a value is made of, and how to make it of that.
VALUES: dict[str, tuple[type, Callable[[Any], list[Any]], Callable[..., Any]]] = {
    "complex": (complex, lambda number: [number.real, number.imag], complex),
    "path": (type(pathlib.Path()), lambda path: [str(path)], pathlib.Path),
    "date": (datetime.date, lambda date: [date.isoformat()], datetime.date.fromisoformat),
    "time": (datetime.time, _split_time, functools.partial(_join_time, datetime.time)),
    "datetime": (datetime.datetime, _split_time, functools.partial(_join_time, datetime.datetime)),
    "timedelta": (
        datetime.timedelta,
        lambda span: [span.days, span.seconds, span.microseconds],
        datetime.timedelta,
    ),
    "numpy.str": (np.str_, lambda text: [str(text)], np.str_),
    "numpy.bytes": (np.bytes_, lambda data: [bytes(data)], np.bytes_),
}
VALUE_KINDS = {cls: kind for kind, (cls, *_) in VALUES.items()}


def is_record(value: Any) -> bool:
    """Whether it is a dataclass instance or a SimpleNamespace."""
    return isinstance(value, types.SimpleNamespace) or dataclasses.is_dataclass(type(value))


def split(value: Any) -> tuple[Form, Any] | None:
    """A container's form, and its contents as a sequence or mapping. None for other values."""
    if (cls := type(value)) is dict:
        return {"kind": "dict"}, value
    if isinstance(value, list):
        return {"kind": "list"}, value
    if isinstance(value, tuple):
        if hasattr(value, "_fields"):
            return _class_form("namedtuple", cls), value
        return {"kind": "tuple"}, value
    if isinstance(value, collections.deque):
        return {"kind": "deque", "maxlen": value.maxlen}, value
    if isinstance(value, collections.defaultdict):
        names = [name for name, factory in _FACTORIES.items() if factory is value.default_factory]
        return {"kind": "defaultdict", "factory": next(iter(names), None)}, value
    if isinstance(value, Mapping):
        return {"kind": cls.__name__ if cls in _MAPPINGS.values() else "mapping"}, value
    if isinstance(value, types.SimpleNamespace):
        return {"kind": "namespace"}, vars(value)
    if dataclasses.is_dataclass(cls):
        form = _class_form("dataclass", cls)
        # `__post_init__` may have added attributes that are no fields.
        attributes = dict.fromkeys([*form["fields"], *getattr(value, "__dict__", ())])
        contents = {n: getattr(value, n) for n in attributes if hasattr(value, n) and n[:2] != "__"}
        return form, contents
    if cls in _BY_ITEMS.values():
        return {"kind": cls.__name__}, list(value) if cls is bytearray else sorted(value, key=repr)
    if isinstance(value, enum.Enum):
        return _class_form("enum", cls), [value.value]
    if kind := VALUE_KINDS.get(cls):
        return {"kind": kind}, VALUES[kind][1](value)
    return None


def extra_attribute(value: Any) -> str | None:
    """A public attribute that a subclass of a container has added, and `split` leaves out."""
    is_container = isinstance(value, list | dict | collections.deque)
    if not is_container or not hasattr(value, "__dict__") or is_record(value):
        return None
    items = value if isinstance(value, dict) else ()
    return next((name for name in vars(value) if name[0] != "_" and name not in items), None)


def needs_live_object(form: Form) -> bool:
    """Whether only the live object can say what its type or its default is."""
    return form["kind"] == "mapping" or (form["kind"] == "defaultdict" and not form["factory"])


class Joiner:
    """Makes containers. It remembers the classes that it has looked up.

    Args:
        plain: Let a SimpleNamespace or a bare value stand in for the program's own classes.
    """

    def __init__(self, plain: bool) -> None:
        self._plain = plain
        self._classes: dict[tuple[str, ...], Any] = {}

    def join(self, form: Form, contents: Any, like: Any = None) -> Any:
        """A new container of this form. `like` is what the live object has in its place."""
        match kind := form["kind"]:
            case "list" | "dict" | "mapping" | "tree":
                return contents
            case "tuple":
                return tuple(contents)
            case "namedtuple":
                return tuple.__new__(self._class(form, like, tuple), contents)
            case "deque":
                return collections.deque(contents, form["maxlen"])
            case "defaultdict":
                factory = _FACTORIES.get(form["factory"]) or getattr(like, "default_factory", None)
                return collections.defaultdict(factory, contents)
            case "Counter" | "OrderedDict":
                mapping = _MAPPINGS[kind](contents)
                if type(like) is type(mapping):
                    vars(mapping).update(vars(like))  # PyTorch keeps its modules' versions there
                return mapping
            case "dataclass" if not self._plain:
                return _set_fields(object.__new__(self._class(form, like, object)), contents)
            case "dataclass" | "namespace":
                return types.SimpleNamespace(**contents)
            case "enum":
                return contents[0] if self._plain else self._class(form, like, enum.Enum)(*contents)
        return VALUES[kind][2](*contents) if kind in VALUES else _BY_ITEMS[kind](contents)

    def join_all(self, form: Form, rows: Iterable[Any]) -> list[Any]:
        """Like `join` for each row, but it looks their class up only once."""
        if form["kind"] == "namedtuple":
            return list(map(functools.partial(tuple.__new__, self._class(form, None, tuple)), rows))
        if form["kind"] == "dataclass" and not self._plain:
            cls = self._class(form, None, object)
            return [_set_fields(object.__new__(cls), row) for row in rows]
        return [self.join(form, row) for row in rows]

    def refill(self, form: Form, contents: Any, like: Any) -> bool:
        """Puts `contents` into `like` itself, if that is a container of this form and mutable."""
        live_form, _ = split(like) or ({}, None)
        if live_form.get("kind") != form["kind"]:
            return False
        if is_record(like) and not isinstance(like, Mapping):
            if "fields" in form and self._class(form, like, object) is not type(like):
                return False
            _set_fields(like, contents)
        elif isinstance(like, MutableMapping):
            like.clear()
            for name, value in contents.items():  # a Counter's `update` would add
                like[name] = value
        elif isinstance(like, list | bytearray | collections.deque):
            if live_form.get("maxlen") != form.get("maxlen"):
                return False
            like.clear()
            like.extend(contents)
        elif isinstance(like, set):
            like.clear()
            like.update(contents)
        else:
            return False
        return True

    def _class(self, form: Form, like: Any, base: type) -> Any:
        name, fields = form["class"], form["fields"]
        if isinstance(like, base) and _fits(type(like), form, renamed=True):
            return type(like)
        if type(like).__name__ == name:
            raise ValueError(
                f"{name} was saved with the fields {', '.join(fields)}, and now has "
                f"{', '.join(_field_names(type(like)))}."
            )
        if (key := (form["kind"], form["module"], name, *fields)) not in self._classes:
            defined = [] if self._plain else [c for c in _subclasses(base) if _fits(c, form)]
            if not defined and base is not tuple:
                raise ValueError(
                    f"it holds a {name} with the fields {', '.join(fields)}, but the program has "
                    "no such class. Define or import it before restoring."
                )
            defined.sort(key=lambda cls: cls.__module__ == form["module"])
            # A notebook may have defined it several times; the last is the one in use.
            self._classes[key] = (
                defined[-1] if defined else collections.namedtuple(name, fields, rename=True)
            )
        return self._classes[key]


def _class_form(kind: str, cls: type) -> Form:
    return {
        "kind": kind,
        "class": cls.__name__,
        "module": cls.__module__,
        "fields": _field_names(cls),
    }


def _fits(cls: type, form: Form, renamed: bool = False) -> bool:
    if not renamed and cls.__name__ != form["class"]:
        return False
    if form["kind"] == "enum":
        return set(_field_names(cls)) >= set(form["fields"])
    if form["kind"] == "dataclass":
        return dataclasses.is_dataclass(cls) and set(_field_names(cls)) == set(form["fields"])
    return _field_names(cls) == form["fields"]


def _field_names(cls: type) -> list[str]:
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return list(cls.__members__ if issubclass(cls, enum.Enum) else getattr(cls, "_fields", ()))


def _subclasses(base: type) -> list[type]:
    classes = [base]
    seen = {id(base)}
    for cls in classes:  # grows while it is read
        below: list[type] = type.__subclasses__(cls)
        classes += (new := [c for c in below if id(c) not in seen])
        seen.update(map(id, new))
    return classes


def _set_fields(record: Any, contents: Mapping[str, Any]) -> Any:
    for name, value in contents.items():
        object.__setattr__(record, name, value)  # even if it is frozen
    return record
