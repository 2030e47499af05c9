"""A source for any data: it gets back to a position by rebuilding the epoch and skipping."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from trainers.errors import TrainingError
from trainers.seeding import derive_seed, seed_host
from trainers.sources import batches
from trainers.sources.base import Cursor, Listener, Position, Source
from trainers.sources.batches import END, Epochs
from trainers.tf_internals import temporary_seed

_SKIP_AT_ONCE = 128


class ReplaySource(Source):
    """Reads one batch ahead, to know an epoch's end at its last step and to fingerprint it."""

    kind = "batches"

    def __init__(self, data: Any, seed: int, listener: Listener) -> None:
        super().__init__(listener)
        self.is_empty = data is None
        self._function = data if batches.is_function(data) else None
        if not self.is_empty and self._function is None:
            batches.check_batches(data, "data")
        self._epochs = Epochs(itertools.repeat(None) if self.is_empty else data)
        self._seed, self._listener = seed, listener
        self.epoch, self.taken = -1, 0
        self.length: float | None = None
        self._first = ""
        self._example: Any = None
        self._batch: Any = END
        self._iterator: Iterator = iter(())
        self._start_values: list[np.ndarray] = []  # Of the data's variables, as the epoch began.

    def example(self) -> Any:
        return self._example

    @property
    def runs_python(self) -> bool:
        return self._epochs.runs_python

    def peek(self) -> Any:
        if self.between_epochs:
            self._open(self.epoch + 1)
        return self._batch

    def batch_spec(self) -> Any:
        return getattr(self._iterator, "element_spec", self._example)

    def take(self, count: int) -> Iterator:
        while count and not self.between_epochs:
            yield self._batch
            self._move(1, next(self._iterator, END))
            count -= 1

    def cursor(self, count: int) -> Cursor | None:
        if self.is_empty:
            return Cursor((), (), lambda step, nothing: (step(None), nothing, True))
        if not isinstance(self._iterator, tf.data.Iterator):
            return None
        spec = self._iterator.element_spec
        return Cursor(
            (self._iterator, self._batch), (tf.data.IteratorSpec(spec), spec), _read_ahead
        )

    def advance(self, count: int, value: Any, more: bool) -> None:
        self._move(count, None if self.is_empty else value[1] if more else END)

    def _notes(self) -> dict[str, Any]:
        coming = None if self.between_epochs else batches.fingerprint(self._batch)
        return {"first": self._first, "next": coming, "format_1": self._start_values}

    def _go_to(self, position: Position, notes: dict[str, Any]) -> None:
        self._open(position.epoch, notes.get("format_1", ()))
        taken = position.taken
        if position.ended:
            if self._function is None or self._epochs.variables:
                self._epochs.abandon(self._iterator)
            self._move(taken, END)
        elif taken:
            to_skip = 0 if self.is_empty else taken - 1
            for done in range(0, to_skip, _SKIP_AT_ONCE):
                self._listener.show_skip("batches", done, to_skip)
                batches.skip(self._iterator, min(_SKIP_AT_ONCE, to_skip - done))
            self._move(taken, next(self._iterator, END))
        if notes and any(self._notes()[key] != notes[key] for key in ("first", "next")):
            self._listener.warn(
                f"The data at step {taken} is not what it was before the restart, so the "
                "resume is not exact. Call set_seed before making the data, and iterate it nowhere "
                "else."
            )

    def _move(self, count: int, coming: Any) -> None:
        self.taken += count
        self._batch, self.between_epochs = coming, coming is END
        if self.between_epochs:
            self.length = self.taken

    def _open(self, epoch: int, values: Sequence[np.ndarray] = ()) -> None:
        seed = derive_seed(self._seed, "epoch", epoch)
        # A dataset's threads draw from the global generators for as long as its iterator lives.
        self._iterator = iter(())
        if self._function is None:
            show = functools.partial(self._listener.show_skip, "epochs", total=epoch)
            self._epochs.catch_up(epoch, show, values)
        seed_host(seed)
        if self._function is not None:
            with temporary_seed(seed):
                data = self._function(epoch)
            batches.check_batches(data, f"data({epoch})")
            self._epochs = Epochs(data)
            self._epochs.catch_up(0, values=values)
        self._start_values = [variable.numpy() for variable in self._epochs.variables]
        iterator = self._epochs.open()
        first = next(iterator, END)
        if first is END:
            raise TrainingError(self._explain_empty(epoch))
        self._iterator, self._batch, self.epoch, self.taken = iterator, first, epoch, 0
        self.between_epochs = False
        self._example, self._first = first, batches.fingerprint(first)
        self.length = batches.length(self._epochs.data) or self.length

    def _explain_empty(self, epoch: int) -> str:
        if epoch and isinstance(self._epochs.data, Iterator):
            return (
                f"data has no batches for epoch {epoch}, as an iterator can be read only once. "
                "Pass a function that makes a new one: data=lambda epoch: batches()."
            )
        return f"data has no batches for epoch {epoch}. Is the batch larger than the data?"


def _read_ahead(step: Callable, value: tuple, tables: Sequence) -> tuple[Any, tuple, tf.Tensor]:
    iterator, batch = value
    results = step(batch)
    coming = iterator.get_next_as_optional()
    more = coming.has_value()
    return results, (iterator, tf.cond(more, coming.get_value, lambda: batch)), more
