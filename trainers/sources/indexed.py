"""Sources whose position is only a number: `Arrays`, and no data at all."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from trainers.sources.arrays import Arrays, Batching
from trainers.sources.base import Cursor, Listener, OwnRows, Position, Source, Window

DEVICE_BYTES = 2**30
"""Arrays up to this size are copied to the device. Larger ones are sent a window at a time."""

_WINDOW_BYTES = 2**25
_WINDOW_BATCHES = 256


class ArraySource(Source):
    """Gives a compiled loop tables of rows, and the row numbers of the coming batches."""

    kind = "Arrays"

    def __init__(
        self, data: Arrays, seed: int, listener: Listener, own_rows: OwnRows | None = None
    ) -> None:
        super().__init__(listener)
        self._batching = batching = Batching(data, seed)
        self._table, self._own_rows = batching.table, own_rows
        self.length: int = batching.length
        fitting = _WINDOW_BYTES // (batching.size * self._table.row_bytes)
        self._window = min(batching.full, _WINDOW_BATCHES)
        self._window_on_host = max(1, min(self._window, fitting))

    def prepare(self) -> None:
        if self.between_epochs:
            self.epoch, self.taken, self.between_epochs = self.epoch + 1, 0, False

    def peek(self) -> Any:
        self.prepare()
        return self._table.pack(self._table.read(self._batching.rows(self.epoch, self.taken)))

    def example(self) -> Any:
        return self._table.pack(self._table.read(np.arange(self._batching.size)))

    def batch_spec(self) -> Any:
        return self._batching.spec

    def take(self, count: int) -> Iterator:
        for _ in range(0 if self.between_epochs else min(count, self.length - self.taken)):
            rows = self._batching.rows(self.epoch, self.taken)
            yield self._table.pack(self._table.read(rows, self._wanted(len(rows), 1)))
            self.advance(1)

    def window(self, count: int) -> Window | None:
        size, columns = self._batching.size, self._whole
        window = self._window if columns else self._window_on_host
        count = min(count, window, self._batching.full - self.taken)
        if not count:
            return None  # A smaller last batch has another shape.
        # Always a whole window, since XLA would compile the loop again for each shape.
        rows = np.zeros(window * size, np.int64)
        rows[: count * size] = self._batching.rows(self.epoch, self.taken, count)
        if not columns:
            wanted = np.zeros(len(rows), bool)
            own = self._wanted(size, count)
            wanted[: count * size] = True if own is None else own
            columns = self._gatherable(self._table.read(rows, None if wanted.all() else wanted))
            rows = np.arange(len(rows))
        return Window(rows.reshape(window, size), count, columns, self._table.pack)

    def advance(self, count: int, value: Any = None, more: bool = True) -> None:
        self.taken += count
        self.between_epochs = self.taken == self.length

    def _gatherable(self, columns: list[Any]) -> list[Any]:
        return columns

    @functools.cached_property
    def _whole(self) -> list[Any]:
        """All of the columns, or nothing if they stay on the host."""
        table = self._table
        stay = table.is_mapped or self._own_rows or table.rows * table.row_bytes > DEVICE_BYTES
        return [] if stay else self._for_device()

    def _for_device(self) -> list[Any]:
        return self._table.whole()

    def _wanted(self, size: int, count: int) -> np.ndarray | None:
        """A mask of this process's rows in `count` batches. None means all of them."""
        if self._own_rows is None:
            return None
        wanted = np.zeros((count, size), bool)
        wanted[:, self._own_rows(size)] = True
        return wanted.reshape(-1)

    def _notes(self) -> dict[str, Any]:
        batching = self._batching
        settings = {"rows": self._table.rows, "batch_size": batching.size}
        settings |= {"shuffle": batching.shuffle, "batches": self.length}
        return {"settings": settings, "digests": self._table.digests}

    def _go_to(self, position: Position, notes: dict[str, Any]) -> None:
        epoch, taken, ended = position
        if "settings" in notes and (change := self._describe_change(notes)):
            self._listener.data_has_changed(f"data: {change}")
        if not ended and taken > self.length:  # It was endless, or longer.
            epoch, taken = epoch + (taken - 1) // self.length, (taken - 1) % self.length + 1
        self.epoch, self.taken = epoch, self.length if ended and taken else taken
        self.between_epochs = ended or taken == self.length

    def _describe_change(self, notes: dict[str, Any]) -> str:
        now = self._notes()
        for name, value in now["settings"].items():
            if value != notes["settings"][name]:
                return f"{name} was {notes['settings'][name]} and is now {value}"
        names = [name for name, x in now["digests"].items() if x != notes["digests"].get(name)]
        names = [name for name in names if self._table.columns[name].dtype.kind not in "OSTU"]
        return f"{names[0]} has changed" if names else ""


class EmptySource(Source):
    """One endless epoch in which each batch is None."""

    kind = "batches"
    is_empty = True
    length = math.inf

    def peek(self) -> None:
        self.epoch, self.between_epochs = 0, False

    def example(self) -> None:
        return None

    def batch_spec(self) -> None:
        return None

    def take(self, count: int) -> Iterator:
        for _ in range(count):
            yield None
            self.taken += 1

    def cursor(self, count: int) -> Cursor:
        return Cursor((), (), lambda step, nothing, tables: (step(None), nothing, True))

    def advance(self, count: int, value: Any, more: bool) -> None:
        self.taken += count

    def _notes(self) -> dict[str, Any]:
        return {}

    def _go_to(self, position: Position, notes: dict[str, Any]) -> None:
        self.epoch, self.taken, self.between_epochs = *position[:2], position.epoch < 0
