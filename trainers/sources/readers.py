"""Readers of one epoch. Each holds the coming batch, and some can jump to a place they marked."""

import itertools
import time
from collections.abc import Callable, Iterable
from typing import Any

from trainers.sources.base import Cursor
from trainers.sources.batches import END, as_tensors

Mark = dict[str, Any]
"""A place in an epoch that a checkpoint can hold. Its "index" is that of the coming batch."""

MARK_SHARE = 0.05
"""The most of a run's time that goes into marks. In between, an older one has to do."""


class Reader:
    """Reads any iterable. It can reach a batch only by reading those before it.

    Attributes:
        batch: The coming batch, or `END`.
        index: How many batches came before that.
        has_threads: Other threads read ahead of it.
        has_position: It is a loader that can say where it is, and go back there.
        is_ahead: It holds the batch after the coming one too.
        why_no_marks: For an endless dataset, what is known to keep it from marking its place.
    """

    has_threads = has_position = is_ahead = False
    why_no_marks = ""

    def __init__(self, batches: Iterable, convert: Callable = as_tensors) -> None:
        self.iterator: Any = iter(batches)
        self._convert = convert
        self.batch, self.index = END, -1
        self._marks: list[Mark] = []
        self._budget = Budget()

    def step(self, may_mark: bool = False) -> None:
        """Moves on by one batch. The caller says `may_mark` where a save may follow."""
        batch = next(self.iterator, END)
        self.batch, self.index = END if batch is END else self._convert(batch), self.index + 1

    def look_ahead(self, may_mark: bool = False) -> None:
        """Reads now what the next `step` would. Only loaders with workers need to."""

    def go_to(self, index: int) -> None:
        """Reads on to a batch, or to the end if that comes first."""
        if index > self.index and self.batch is not END:
            self.index += self._skip(index - self.index - 1)
            self.step()

    def marks(self) -> list[Mark]:
        """Places at or before the coming batch, the nearest first."""
        return self._marks

    def jump(self, mark: Mark) -> bool:
        """Goes to a mark. Returns whether the data there is what it was."""
        return False

    def cursor(self) -> Cursor | None:
        """The position for a compiled loop, if one can read this data."""
        return None

    def advance(self, count: int, value: Any, more: bool) -> None:
        """Takes the cursor's value back."""

    def close(self) -> None:
        """Stops reading ahead, as threads would go on drawing from generators and shuffles."""
        self.iterator = iter(())

    def _skip(self, count: int) -> int:
        return sum(1 for _ in itertools.islice(self.iterator, count))


class Budget:
    """Allows something only so often that it takes a small share of the time."""

    def __init__(self) -> None:
        self._next = 0.0

    @property
    def allows(self) -> bool:
        return time.monotonic() >= self._next

    def spend(self, started: float) -> None:
        self._next = started + (time.monotonic() - started) / MARK_SHARE
