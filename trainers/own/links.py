"""Keeps a variable tied to the container that it lies in, as after `history.append(row)`.

The Watch saves each value by itself, so the two would come back as copies.
"""

import collections
import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from trainers.watch.places import Place
from trainers.watch.values import attributes, is_helper

_DEPTH, _ENDS = 4, 8
Path = list[Any]


def find_links(values: Mapping[str, Any], variables: set[str]) -> dict[str, Path]:
    """For each of the `variables` whose object is elsewhere in the values too, the way there."""
    wanted = {id(values[x]): x for x in sorted(variables & values.keys()) if _is_mutable(values[x])}
    links: dict[str, Path] = {}
    for label, value in values.items() if wanted else ():
        for path, part in _parts([label], value):
            if (home := wanted.get(id(part), label)) != label and label not in links:
                links.setdefault(home, path)
    return links


def restore_links(
    links: Mapping[str, Path], values: Mapping[str, Any], places: Mapping[str, Place]
) -> None:
    for label, (root, *steps) in links.items():
        with contextlib.suppress(LookupError):  # An allowed change may have removed either.
            value = values[root]
            for step in steps:
                value = (attributes(value) if is_helper(value.__class__) else value)[step]
            if put := places[label].set:
                put(value)


def _is_mutable(value: Any) -> bool:
    kinds = list | dict | set | collections.deque | np.ndarray
    return isinstance(value, kinds) or is_helper(value.__class__)


def _parts(path: Path, value: Any) -> Iterator[tuple[Path, Any]]:
    """Of a long container, only the newest items."""
    yield path, value
    value = attributes(value) if is_helper(value.__class__) else value
    if len(path) <= _DEPTH and isinstance(value, dict | list | tuple | collections.deque):
        keys: Any = [*value] if isinstance(value, dict) else range(len(value))
        for key in keys[-_ENDS * (8 if isinstance(value, dict) else 1) :]:
            if isinstance(key, str | int):
                yield from _parts([*path, key], value[key])  # type: ignore[index]
