"""Keeps track of the live arrays and containers that one restore fills."""

import bisect
import collections
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass
class _Memory:
    """The memory of one array and its views.

    Attributes:
        spans: The ranges of addresses that are claimed, in order. No two overlap.
        waiting: The views that are not written yet, each with its value.
    """

    spans: list[tuple[int, int]] = field(default_factory=list)
    waiting: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)


class Filled:
    """What one restore has filled so far.

    Two places that share an object at the start may have been saved with different values. Only
    the first of them keeps the object. NumPy's arrays are written only by `write`, so a restore
    that is refused before then needs no copies of them.

    Args:
        live: What each place holds before the restore, as `identity.places` gives it.
        shared: For each place that was saved with the object of another, that other one.
        replaced: The places that get a new object, since the live one is not theirs to change.
    """

    def __init__(
        self,
        live: Mapping[str, Any] | None = None,
        shared: Mapping[str, str] | None = None,
        replaced: Iterable[str] = (),
    ) -> None:
        self.live, self.shared, self.replaced = live or {}, shared or {}, set(replaced)
        self.homes = set(self.shared.values())
        self.made: dict[str, Any] = {}
        self.nodes: dict[int, Any] = {}  # the objects inside pytrees, by id
        self._containers: dict[int, tuple[Any, Any]] = {}
        self._tensors: dict[int, tuple[Any, np.ndarray]] = {}
        self._memories: dict[int, _Memory] = collections.defaultdict(_Memory)
        self._unwritten: dict[int, _Memory] = {}
        self._overwritten: list[tuple[np.ndarray, np.ndarray]] = []

    def claim_container(self, like: Any, document: Any) -> bool:
        return self._containers.setdefault(id(like), (like, document))[1] == document

    def claim_tensor(self, like: Any, value: np.ndarray) -> bool:
        """Whether a framework's tensor can take `value` without losing one that it was given."""
        given = self._tensors.setdefault(id(like), (like, value))[1]
        return given is value or given.tobytes() == value.tobytes()

    def fill_array(self, like: np.ndarray, value: np.ndarray) -> bool:
        """Notes `value` for `like` and returns True, unless that would change what was filled."""
        owner = id(like if like.base is None else like.base)
        memory, (low, high) = self._memories[owner], np.lib.array_utils.byte_bounds(like)
        spans = memory.spans
        first = bisect.bisect_right(spans, low, key=operator.itemgetter(1))
        last = bisect.bisect_left(spans, high, key=operator.itemgetter(0))
        if like.size and first < last:
            self._write(memory, for_good=False)
            if like.tobytes() != value.tobytes():
                return False
            spans[first:last] = [(min(low, spans[first][0]), max(high, spans[last - 1][1]))]
        elif like.size:
            spans.insert(first, (low, high))
            memory.waiting.append((like, value))
            self._unwritten[owner] = memory
        return True

    def write(self, *, for_good: bool) -> None:
        """Gives the arrays their values. Unless that is `for_good`, it keeps copies for `undo`."""
        while self._unwritten:
            self._write(self._unwritten.popitem()[1], for_good)

    def undo(self) -> None:
        for array, before in reversed(self._overwritten):
            np.copyto(array, before)

    def _write(self, memory: _Memory, for_good: bool) -> None:
        for array, value in memory.waiting:
            if not for_good:
                self._overwritten.append((array, array.copy()))
            np.copyto(array, value)
        memory.waiting.clear()
