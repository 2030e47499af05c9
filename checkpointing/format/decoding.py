"""Turns what `encoding` wrote back into an object's state."""

import base64
import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from checkpointing.format import containers, encoding, keys
from checkpointing.format.containers import Form
from checkpointing.format.encoding import Library
from checkpointing.format.filling import Filled


class Decoder:
    """Rebuilds the state of one object. The result shares no memory with `arrays`.

    Args:
        libraries: Those whose tensors come back as such. With None, the result is plain data:
            NumPy arrays, and none of the program's classes.
        filled: If given, the live object's own arrays and containers are filled, where they fit.
            The caller ends that with `filled.write`.
        on_host: Leave tensors in host memory, whatever device they were on.
    """

    def __init__(
        self,
        arrays: Mapping[str, np.ndarray],
        libraries: Sequence[Library] | None = None,
        filled: Filled | None = None,
        on_host: bool = False,
    ) -> None:
        self._arrays, self._on_host = arrays, on_host
        self._in_place, self._filled = filled is not None, filled or Filled()
        self._plain, self._libraries = libraries is None, libraries or ()
        self._joiner = containers.Joiner(self._plain)
        # By key, so that what several items shared is made once.
        self._copies: dict[str, Any] = {}
        self._stacks: dict[str, list[Any]] = {}

    def decode(self, document: Any, like: Any = None, place: str | None = None) -> Any:
        """`like` is what the live object holds in this place. It lends its types."""
        filled = self._filled
        if place is None or (home := filled.shared.get(place, place)) not in filled.homes:
            return self._decode(document, like, place)
        if home not in filled.made:
            outer = self._in_place
            if home in filled.live:  # even from within a queue
                self._in_place, like, place = True, filled.live[home], home
            filled.made[home] = self._decode(document, like, place)
            self._in_place = outer
        return filled.made[home]

    def _decode(self, document: Any, like: Any, place: str | None) -> Any:
        match document:
            case {"$array": key}:
                if self._in_place:
                    return self._tensor(self.array(document), document, like, place)
                if key not in self._copies:
                    self._copies[key] = self._tensor(self.array(document), document, like)
                return self._copies[key]
            case {"$original": key}:
                return self._arrays[key]
            case {"$scalar": array}:
                return self.array(array).copy()[()]
            case {"$float": text}:
                return float(text)
            case {"$bytes": text}:
                return base64.b64decode(text)
            case {"$part": _}:
                return like
            case {"$tuple": contents}:
                return self._container({"kind": "tuple"}, contents, like, place)
            case {"$typed": contents}:
                return self._container(document, contents, like, place)
            case list() | {"$groups": _}:
                return self._container({"kind": "list"}, document, like, place)
            case dict():
                return self._container({"kind": "dict"}, document, like, place)
        return document

    def array(self, document: Mapping[str, Any]) -> np.ndarray:
        """The stored array itself, not a copy."""
        array = self._arrays[document["$array"]]
        if "dtype" not in document:
            return array
        dtype = np.lib.format.descr_to_dtype(self.decode(document["dtype"]))
        return array.view(dtype).reshape(document["shape"])

    def _tensor(
        self, array: np.ndarray, tags: Mapping[str, Any], like: Any, place: str | None = None
    ) -> Any:
        fills = self._in_place and place not in self._filled.replaced
        for library in self._libraries:
            # Format 1 did not note whose a tensor was.
            is_untagged = "library" not in tags and not self._in_place and library.is_tensor(like)
            is_untagged = is_untagged and library.NAME != "tensorflow"  # those came back as arrays
            if tags.get("library") == library.NAME or is_untagged:
                in_place = (
                    fills and library.is_tensor(like) and self._filled.claim_tensor(like, array)
                )
                return library.make(array, {**tags, "on_host": self._on_host}, like, in_place)
        if (
            fills
            and isinstance(like, np.ndarray)
            and (like.shape, like.dtype, like.flags.writeable) == (array.shape, array.dtype, True)
            and self._filled.fill_array(like, array)
        ):
            return like
        return array.copy("F" if tags.get("fortran") else "C")

    def _container(self, form: Form, document: Any, like: Any, place: str | None) -> Any:
        live = None if like is None else encoding.split(like, self._libraries)
        fills = self._in_place and place not in self._filled.replaced
        if form["kind"] == "tree" and not self._plain:
            return self._tree(form, document, like, live, fills)
        in_place = fills and bool(live) and self._filled.claim_container(like, document)
        # The items of a queue move on, and the program may still use those that it holds now.
        outer = self._in_place
        self._in_place = outer and form["kind"] != "deque"
        contents = self._contents(document, live[1] if live else (), place)
        self._in_place = outer
        if in_place and self._joiner.refill(form, contents, like):
            return like
        if outer and containers.needs_live_object(form) and not hasattr(like, "default_factory"):
            raise ValueError(f"it holds a {form['kind']} that this state lacks. Make that first.")
        return self._joiner.join(form, contents, like)

    def _tree(
        self, form: Form, document: Any, like: Any, live: tuple[Form, Any] | None, fills: bool
    ) -> Any:
        if live is None or live[0].get("library") != form["library"]:
            raise ValueError("it holds a pytree that this state lacks. Make that first.")
        library = next(each for each in self._libraries if form["library"] == each.NAME)
        outer, self._in_place = self._in_place, fills
        # Formats 1 and 2 have a list of the leaves.
        leaves = self._contents(document, live[1] if "paths" in form else _flat(live[1]), None)
        self._in_place = outer
        return library.with_leaves(like, leaves, self._filled.nodes if fills else None)

    def _contents(self, document: Any, likes: Any, place: str | None) -> Any:
        def below(name: Any) -> str | None:
            return place and keys.join(place, name)

        def item(name: Any, saved: Any) -> Any:
            like = likes.get(name) if isinstance(likes, Mapping) else None
            has_factory = isinstance(likes, collections.defaultdict) and likes.default_factory
            if like is None and has_factory and isinstance(saved, dict) and "$array" not in saved:
                like = likes.default_factory()
            return self.decode(saved, like, below(name))

        match document:
            case {"$groups": _}:
                return self._columns(document)
            case list():
                live = iter(() if isinstance(likes, Mapping) else likes)
                return [
                    self.decode(saved, next(live, None), below(index))
                    for index, saved in enumerate(document)
                ]
            case {"$dict": list(pairs)}:
                return {(name := self.decode(key)): item(name, saved) for key, saved in pairs}
            case {"$dict": pairs}:
                return dict(self._columns(pairs))
        return {name: item(name, saved) for name, saved in document.items()}

    def _columns(self, document: Mapping[str, Any]) -> list[Any]:
        groups = [self._group(group) for group in document["$groups"]]
        if "order" not in document:
            return list(groups[0])
        items = list(map(iter, groups))
        return [next(items[number]) for number in self.array(document["order"]).tolist()]

    def _group(self, document: Any) -> list[Any]:
        match document:
            case {"$numbers": array}:
                return self.array(array).tolist()
            case {"$scalars": array}:
                return list(self.array(array))
            case {"$stack": tags}:
                return self._stack(tags)
            case {"$picks": picks, "stacks": stacks}:
                rows = list(map(self._stack, stacks))
                return [rows[stack][row] for stack, row in self.array(picks).tolist()]
            case {"$rows": columns, "names": names}:
                records: Any = zip(*map(self._columns, columns), strict=True)
                if names := self.decode(names):
                    records = (dict(zip(names, row, strict=False)) for row in records)
                return self._joiner.join_all(document, records if names else map(list, records))
        return [self.decode(item) for item in document]

    def _stack(self, tags: Mapping[str, Any]) -> list[Any]:
        if (key := tags["$array"]) not in self._stacks:
            rows = self.array(tags)
            if "library" not in tags and rows.ndim > 1:
                self._stacks[key] = list(map(np.ndarray.copy, rows))
            else:
                self._stacks[key] = [
                    self._tensor(rows[index, ...], tags, None) for index in range(len(rows))
                ]
        return self._stacks[key]


def _flat(nested: Any) -> list[Any]:
    is_leaf = not isinstance(nested, dict)
    return [nested] if is_leaf else [leaf for child in nested.values() for leaf in _flat(child)]
