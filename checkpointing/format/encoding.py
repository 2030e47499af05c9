"""Turns an object's state into strict JSON and arrays. `decoding` is its inverse.

What JSON lacks becomes an object whose first key starts with `$`.
"""

import base64
import enum
import itertools
import math
import operator
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from typing import Any, Literal, Protocol

import numpy as np

from checkpointing.errors import CheckpointError
from checkpointing.format import containers, dtypes, keys
from checkpointing.format.containers import Form

LONG = 1000  # a longer sequence is stored by columns, so that it takes a few arrays
DEEPEST = 100  # containers inside each other; reading more could exhaust the stack
_SHORT = 16  # a shorter list is not worth columns, however many there are like it
_FEW = 8  # so few alike items are not worth an array
_WIDE = 64  # so many fields are not worth a column each

Tags = dict[str, Any]
Taking = Literal["copies", "views", "originals"]


class Library(Protocol):
    """A framework's tensors, and its containers if it has any."""

    NAME: str
    IS_MUTABLE: bool

    def is_tensor(self, value: Any) -> bool: ...

    def is_storable(self, tensor: Any) -> bool:
        """Whether the tensor is dense, and has values of a type that a checkpoint can hold."""

    def signature(self, tensor: Any) -> Hashable:
        """Equal for tensors that can be stacked and share their tags."""

    def stack(self, tensors: Sequence[Any]) -> tuple[np.ndarray, Tags]:
        """A copy in host memory, with one row a tensor, and what `make` needs besides."""

    def make(self, array: np.ndarray, tags: Tags, like: Any, in_place: bool) -> Any:
        """A tensor that shares no memory with `array`. It may be `like`, if `in_place`."""

    def leaves(self, value: Any) -> dict[str, Any] | None:
        """What a container of the framework's own holds, by name; None for other values."""

    def with_leaves(self, like: Any, saved: Any, filled: dict[int, Any] | None) -> Any:
        """The container `like`, or a new one of its kind, with the `saved` leaves."""


class Encoder:
    """Copies the state of one object.

    Args:
        arrays: Receives the copies of its arrays, by key. With None, the state is only checked.
        in_place: The value is the object itself, so it must come back with all its types.
        parts: The ids of values that are saved under keys of their own.
        taking: What `arrays` receives of arrays. Views save a copy if the result is used at once.
            Originals are decoded as the very same objects, and cannot be stored.

    Attributes:
        anchors: The keys of values that can be restored only over a live one of their type.
    """

    def __init__(
        self,
        arrays: dict[str, np.ndarray] | None,
        libraries: Sequence[Library] = (),
        in_place: bool = False,
        parts: Container[int] = (),
        taking: Taking = "copies",
    ) -> None:
        self._copies, self._arrays = arrays is not None, {} if arrays is None else arrays
        self._libraries = libraries
        self._in_place, self._parts = in_place, parts
        self._library_of: dict[type, Library | None] = {}
        self._open: set[int] = set()
        self._taking = taking if self._copies else "views"
        self._repeats = int(not in_place)  # see `layout`
        # What is stored already, by id. Each entry keeps its objects, and so their ids, alive.
        self._singles: dict[int, tuple[Any, Any]] = {}
        self._stacks: list[tuple[Any, list[Any]]] = []
        self._rows: dict[int, int] = {}  # a stack's number and a row in it, as one number
        self.anchors: list[str] = []

    def encode(self, value: Any, key: str) -> Any:
        try:
            return self._value(value, key)
        except RecursionError:
            raise self._unsavable(keys.owner(key), "is nested too deeply") from None

    def _value(self, value: Any, key: str) -> Any:
        if value is None or type(value) in (bool, int, str):
            return value
        if self._open and id(value) in self._parts:
            self.anchors.append(key)
            return {"$part": None}
        if isinstance(value, np.ndarray | np.generic) and not isinstance(value, str | bytes):
            if isinstance(value, np.ma.MaskedArray):
                raise self._unsavable(key, "holds a masked array")
            return self._single(value, key, self._numpy)
        if not isinstance(value, enum.Enum | np.generic):
            if isinstance(value, int | str):
                return value
            if isinstance(value, float):
                return value if math.isfinite(value) else {"$float": repr(value)}
            if isinstance(value, bytes):
                return {"$bytes": base64.b64encode(value).decode()}
        if library := self._library(value):
            return self._single(value, key, lambda x, key: self._tensors(library, [x], key, False))
        if parts := split(value, self._libraries):
            if id(value) in self._open:
                raise self._unsavable(key, "contains itself")
            if len(self._open) >= DEEPEST:
                problem = f"is nested too deeply (more than {DEEPEST} levels)"
                raise self._unsavable(keys.owner(key), problem)
            if self._in_place and (extra := containers.extra_attribute(value)):
                raise self._unsavable(
                    key, f"holds a {type(value).__name__} with {extra!r} beside its items"
                )
            self._open.add(id(value))
            encoded = self._container(*parts, key)
            self._open.remove(id(value))
            return encoded
        if hasattr(type(value), "__array__") and not self._in_place:
            return self._array(np.asarray(value).copy(), key)
        raise self._unsavable(key, f"holds a value of type {type(value).__name__}")

    def _single(self, array: Any, key: str, encode: Callable[[Any, str], Any]) -> Any:
        """Stores an array. One that the items of a buffer share is stored once."""
        if self._repeats < 2:
            return encode(array, key)
        if id(array) not in self._singles:
            self._singles[id(array)] = array, encode(array, key)
        return self._singles[id(array)][1]

    def _numpy(self, value: Any, key: str) -> Any:
        if self._taking == "originals" and not value.dtype.hasobject:
            return self._original(value, key)
        encoded = self._array(
            np.array(value, order="C", copy=self._taking == "copies" or None), key
        )
        if np.isfortran(value):  # sums and products round by the order in memory
            encoded["fortran"] = True
        return {"$scalar": encoded} if isinstance(value, np.generic) else encoded

    def _original(self, value: Any, key: str) -> Any:
        self._arrays[key] = value
        return {"$original": key}

    def _library(self, value: Any) -> Library | None:
        if (cls := type(value)) not in self._library_of:
            owners = (library for library in self._libraries if library.is_tensor(value))
            self._library_of[cls] = next(owners, None)
        return self._library_of[cls]

    def _container(self, form: Form, contents: Any, key: str) -> Any:
        kind, anchors = form["kind"], len(self.anchors)
        outer = self._repeats
        is_long, self._repeats = layout(form, contents, outer)
        if not isinstance(contents, Mapping):
            encoded = self._sequence(contents, key, is_long)
        elif all(type(name) is str and not name.startswith("$") for name in contents):
            encoded = {n: self._value(item, keys.join(key, n)) for n, item in contents.items()}
        elif is_long:
            encoded = {"$dict": self._sequence(list(map(list, contents.items())), key, is_long)}
        else:
            pairs = enumerate(contents.items())
            encoded = {"$dict": [self._sequence(pair, f"{key}/{n}", False) for n, pair in pairs]}
        self._repeats = outer
        if kind == "defaultdict" and not form["factory"]:
            del self.anchors[anchors:]  # its factory makes live objects for its items
        if kind == "tree" or (self._in_place and containers.needs_live_object(form)):
            self.anchors.append(key)
        if kind in ("list", "dict") or (kind == "mapping" and not self._in_place):
            return encoded
        return {"$tuple": encoded} if kind == "tuple" else {"$typed": encoded, **form}

    def _sequence(self, items: Any, key: str, is_long: bool) -> Any:
        if is_long:
            tables: list[dict[Any, Any]] = [self._arrays, self._singles, self._rows]
            sizes, anchors = list(map(len, tables)), len(self.anchors)
            outer, self._repeats = self._repeats, self._repeats or len(items)
            packed, self._repeats = self._columns(items, key), outer
            if len(self.anchors) == anchors:
                return packed
            # Items that need their live counterparts cannot be regrouped.
            del self.anchors[anchors:]
            for table, size in zip(tables, sizes, strict=True):
                while len(table) > size:
                    table.popitem()
        kinds = set(map(type, items))
        if kinds == {int} or (kinds == {float} and math.isfinite(sum(items))):
            return list(items)  # Such as a History, which is saved after each epoch.
        return [self._value(item, f"{key}/{index}") for index, item in enumerate(items)]

    def _columns(self, items: Any, key: str) -> dict[str, Any]:
        """Sorts the items into groups of alike ones, and stores each group in bulk."""
        samples = dict(zip(map(type, items), items, strict=True))
        signers = {cls: self._signer(sample) for cls, sample in samples.items()}
        if len(signers) == 1 and len(set(map(signers[next(iter(signers))], items))) == 1:
            return {"$groups": [self._group(list(items), f"{key}/0")]}
        numbers: dict[Any, int] = {}
        order = [
            numbers.setdefault((cls := type(item), signers[cls](item)), len(numbers))
            for item in items
        ]
        groups: list[list[Any]] = [[] for _ in numbers]
        for number, item in zip(order, items, strict=True):
            groups[number].append(item)
        return {
            "$groups": [self._group(group, f"{key}/{n}") for n, group in enumerate(groups)],
            "order": self._array(np.array(order, np.int32), f"{key}/order"),
        }

    def _signer(self, sample: Any) -> Callable[[Any], Hashable]:
        """A function that gives equal results for those items of this type that are alike."""
        if isinstance(sample, np.ndarray | np.generic):
            return operator.attrgetter("dtype", "shape")
        if library := self._library(sample):
            return library.signature
        if isinstance(sample, list | tuple):
            return len
        if isinstance(sample, Mapping):
            return lambda mapping: (*mapping, *map(type, mapping))
        if containers.is_record(sample):
            return lambda record: tuple(getattr(record, "__dict__", ()))
        return type

    def _group(self, items: list[Any], key: str) -> Any:
        first, cls = items[0], type(items[0])
        if len(items) >= _FEW:
            if cls in (bool, float) or (
                cls is int and -(2**63) <= min(items) <= max(items) < 2**63
            ):
                return {"$numbers": self._array(np.array(items, cls), key)}
            if issubclass(cls, np.number | np.bool_):
                return {"$scalars": self._array(np.array(items, first.dtype), key)}
            if cls is np.ndarray or self._library(first):
                return self._stack(items, key)
            form, contents = split(first, self._libraries) or ({"kind": None}, ())
            has_fields = form["kind"] in ("dataclass", "namespace", "dict")
            is_row = has_fields or form["kind"] in ("list", "tuple", "namedtuple")
            if is_row and 0 < len(contents) <= _WIDE:
                names = list(contents) if has_fields else range(len(contents))
                getter: Any = (
                    operator.attrgetter if containers.is_record(first) else operator.itemgetter
                )
                columns = enumerate(list(map(getter(name), items)) for name in names)
                return {
                    "$rows": [self._columns(column, f"{key}/{n}") for n, column in columns],
                    "names": self._value(names, f"{key}/names") if has_fields else None,
                    **form,
                }
        return [self._value(item, f"{key}/{index}") for index, item in enumerate(items)]

    def _stack(self, items: list[Any], key: str) -> dict[str, Any]:
        """Stores alike arrays as the rows of one, but for those that are rows of one already."""
        items = items if self._copies else items[:1]  # one is enough to check them all
        new = dict(zip(map(id, items), items, strict=True))
        for known in new.keys() & self._rows.keys():
            del new[known]
        if rows := list(new.values()):
            if library := self._library(rows[0]):
                stack = self._tensors(library, rows, key, stacked=True)
            else:
                stack = self._array(np.array(rows, rows[0].dtype), key)
            self._rows.update(zip(new, itertools.count(len(self._stacks) << 32)))
            self._stacks.append((stack, rows))
            if len(rows) == len(items):
                return {"$stack": stack}
        numbers = np.array([self._rows[id(item)] for item in items], np.int64)
        used, positions = np.unique(numbers >> 32, return_inverse=True)
        picks = np.stack([positions, numbers & 0xFFFFFFFF], axis=1).astype(np.int32)
        return {
            "$picks": self._array(picks, f"{key}/picks"),
            "stacks": [self._stacks[number][0] for number in used.tolist()],
        }

    def _tensors(self, library: Library, tensors: list[Any], key: str, stacked: bool) -> Any:
        if not library.is_storable(tensors[0]):
            problem = "holds a tensor that cannot be stored (only dense tensors of numbers can)"
            raise self._unsavable(key, problem)
        if not self._copies:
            return None
        if self._taking == "originals" and not (stacked or library.IS_MUTABLE):
            return self._original(tensors[0], key)
        try:
            array, tags = library.stack(tensors)
        except (TypeError, RuntimeError) as error:
            raise self._unsavable(key, f"holds a tensor that cannot be stored ({error})") from error
        encoded = self._array(array if stacked else array[0, ...], key)
        return {**encoded, "library": library.NAME, **tags}

    def _array(self, array: np.ndarray, key: str) -> dict[str, Any]:
        if array.dtype.hasobject:
            raise self._unsavable(key, f"holds a value of type array of {array.dtype}")
        encoded: dict[str, Any] = {"$array": key}
        if not dtypes.name_of(array.dtype):  # text, dates and records are stored as their bytes
            dtype = self._value(np.lib.format.dtype_to_descr(array.dtype), key)
            encoded |= {"dtype": dtype, "shape": list(array.shape)}
            array = array.reshape(-1).view(np.uint8)
        self._arrays[key] = array
        return encoded

    def _unsavable(self, key: str, problem: str) -> CheckpointError:
        owner, _, path = key.partition(keys.ARRAYS)
        subject, remedy = (
            "its state_dict()",
            "Return numbers, strings, arrays and containers of them",
        )
        if self._in_place:
            subject, remedy = "it", "Take that out, or add state_dict and load_state_dict methods"
        return CheckpointError(
            f"Cannot save {owner!r}: {subject} {problem}{f' at {path[1:]!r}' if path else ''}.",
            f"{remedy}; nothing is pickled.",
        )


def layout(form: Form, contents: Any, repeats: int) -> tuple[bool, int]:
    """Whether a container is stored in bulk, and the `repeats` of what it holds.

    Args:
        repeats: About how many such containers lie side by side, as the episodes of a buffer do.
            It is 0 where a restore fills the items in place, which it cannot do in bulk.
    """
    count, kind = len(contents), form["kind"]
    if kind not in ("list", "deque"):
        return count > LONG, repeats
    is_long = count > LONG or (count >= _SHORT and count * repeats > LONG)
    return is_long, count * max(repeats, kind == "deque")


def split(value: Any, libraries: Sequence[Library]) -> tuple[Form, Any] | None:
    """Like `containers.split`, but it knows the containers of frameworks too."""
    if not isinstance(value, dict | list | tuple):
        for library in libraries:
            if (leaves := library.leaves(value)) is not None:
                return {"kind": "tree", "library": library.NAME, "paths": True}, leaves
    return containers.split(value)
