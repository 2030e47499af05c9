"""Makes global batches from the shares of a dataset's files, of which each worker reads its own.

A run keeps the number of shares that it began with, and its batches depend only on that number. So
any number of workers can go on with it, and then each reads several shares, or none.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from trainers.errors import TrainingError
from trainers.seeding import derive_seed
from trainers.sources import batches
from trainers.sources.base import Listener, Position, Source
from trainers.sources.peers import Workers, joined
from trainers.sources.splitting import FileSplit
from trainers.sources.stream import StreamSource


class _Share:
    """Hands out the rows of a source's batches in any numbers."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._used = 0  # The rows of the source's coming batch that are gone.
        self._record: dict[str, Any] = {}  # Kept while the source stays, as it hashes a batch.

    def rows_at_hand(self) -> int:
        """It is 0 only at the end of a pass."""
        self.source.catch_up()
        while not self.source.between_epochs:
            if (left := len(tf.nest.flatten(self.source.peek())[0]) - self._used) > 0:
                return left
            list(self.source.take(1))
            self._used, self._record = 0, {}
        return 0

    def take(self, count: int) -> Any:
        rows = slice(self._used, self._used + count)
        self._used += count
        return _on_rows(lambda x: x[rows], self.source.peek())

    def start_pass(self) -> None:
        self.source.prepare()
        self._record = {}

    def state_dict(self) -> dict[str, Any]:
        self._record = self._record or self.source.state_dict()
        return self._record | {"used": self._used}

    def seek(self, record: dict[str, Any]) -> None:
        self.source.seek(record)
        self._used, self._record = record["used"], {}


class Shares(Source):
    """Fills each batch evenly from the shares that still have rows. It reads one batch ahead.

    Args:
        whole: The source of the dataset as the user gave it.
        count: The number of shares.
    """

    kind = "split by file"

    def __init__(
        self,
        split: FileSplit,
        whole: StreamSource,
        count: int,
        workers: Workers,
        listener: Listener,
    ) -> None:
        super().__init__(listener)
        self._split, self._whole, self._workers = split, whole, workers
        self._size, self._peers = split.batch_size, len(workers.exchange(None))
        # As a strategy divides a batch, so that each share's rows land on its own worker.
        starts = [-(-index * self._size // count) for index in range(count + 1)]
        self._even = [starts[index + 1] - starts[index] for index in range(count)]
        self._first_row = starts[min(workers.rank, count)]
        self._own: dict[int, _Share] = {}
        for index in range(count):
            if index * self._peers // count == workers.rank:
                seed = derive_seed(whole.seed, "share", index)
                self._own[index] = _Share(whole.like(split.share(index, count, seed), seed))
        self.length = math.inf if split.passes < 0 else batches.length(split.dataset)
        self._passes = 0  # How many this epoch has begun.
        self._at_hand = [0] * count  # The rows that each share is known to have ready.
        self._before: dict[str, Any] = {}  # The place before the coming batch was read.
        self._drop_rows()

    _sources = property(lambda self: [share.source for share in self._own.values()])
    runs_python = property(lambda self: any(x.runs_python for x in self._sources))
    may_draw = property(lambda self: any(x.may_draw for x in self._sources))
    is_behind = property(lambda self: any(x.is_behind for x in self._sources))
    is_paused = property(lambda self: any(x.is_paused for x in self._sources))
    shared = property(lambda self: [part for x in self._sources for part in x.shared])
    in_use = property(lambda self: [part for x in self._sources for part in x.in_use])
    generators = property(lambda self: self._whole.generators)
    places = property(lambda self: self._whole.places)

    def disturb(self) -> None:
        for source in self._sources:
            source.disturb()

    def verify(self) -> None:
        for source in self._sources:
            source.verify()

    def catch_up(self) -> None:
        for source in self._sources:
            source.catch_up()

    def pause(self) -> None:
        for source in self._sources:
            source.pause()

    def close(self) -> None:
        for source in self._sources:
            source.end_epoch()

    def start(self) -> bool:
        """Opens the run's first pass. Returns False on all workers if any share has no rows."""
        has_failed = True
        with contextlib.suppress(TrainingError):  # The whole dataset reports any other cause.
            self._start_pass()
            has_failed = False
        self.epoch, self.between_epochs = 0, False
        return not self._workers.highest(has_failed)[0]

    def prepare(self) -> None:
        self.catch_up()
        if self.between_epochs:
            self.epoch, self.taken, self.between_epochs = self.epoch + 1, 0, False
            self._passes = 0
            self._start_pass()
        if not any(self._counts):
            self._read_ahead()

    def peek(self) -> Any:
        self.prepare()
        return joined(self._workers, self._own_rows(), self._split.dataset.element_spec)

    def example(self) -> Any:
        return self._filled([*self._sources, self._whole][0].example(), 0)

    def batch_spec(self) -> Any:
        return self._split.dataset.element_spec

    def take(self, count: int) -> Iterator:
        if not self.between_epochs:
            self.prepare()
        while count and not self.between_epochs:
            # Rows are sent only if some worker is to train on rows that another has read.
            is_even = self._counts == self._even and len(self._even) == self._peers
            yield self._filled(self._own_rows(), self._first_row) if is_even else self.peek()
            self.taken, count = self.taken + 1, count - 1
            self._read_ahead()

    def _filled(self, rows: Any, first: int) -> Any:
        """A full batch with these rows from `first` on, and copies of them in the other places."""
        return _on_rows(lambda x: tf.gather(x, (np.arange(self._size) - first) % len(x)), rows)

    def _start_pass(self) -> None:
        self._passes += 1
        for share in self._own.values():
            share.start_pass()

    def _read_ahead(self) -> None:
        """Reads this worker's rows of the coming batch, or ends the epoch."""
        self._before, split = self._place(), self._split
        self._drop_rows()
        while not self._read_within_pass():
            is_last = self._passes == split.passes
            if is_last or not split.joins_passes:
                if any(self._counts) and not split.drops_remainder:
                    return
                self._drop_rows()
            if is_last:
                self.between_epochs, self.length = True, self.taken
                return
            self._start_pass()

    def _read_within_pass(self) -> bool:
        """Adds rows to the coming batch. Returns whether the pass had enough to fill it."""
        while sum(self._counts) < self._size:
            if not all(self._at_hand):
                own = {index: share.rows_at_hand() for index, share in self._own.items()}
                counts = (own.get(index, 0) for index in range(len(self._even)))
                self._at_hand = list(self._workers.highest(*counts))
            if not any(self._at_hand):
                return False
            for index, count in enumerate([*_quotas(self._even, self._counts, self._at_hand)]):
                self._counts[index] += count
                self._at_hand[index] -= count
                if count and index in self._own:
                    self._pieces[index].append(self._own[index].take(count))
        return True

    def _drop_rows(self) -> None:
        self._counts = [0] * len(self._even)  # Each share's rows in the coming batch.
        self._pieces: dict[int, list] = {index: [] for index in self._own}

    def _own_rows(self) -> Any:
        """This worker's rows of the coming batch, or None."""
        pieces = [piece for share in self._pieces.values() for piece in share]
        return _on_rows(lambda *parts: tf.concat(parts, 0), *pieces) if pieces else None

    def _place(self) -> dict[str, Any]:
        shares = {index: share.state_dict() for index, share in self._own.items()}
        return {"passes": self._passes, "shares": shares}

    def _notes(self) -> dict[str, Any]:
        place = self._before if any(self._counts) else self._place()
        shares = [x for own in self._workers.exchange(place["shares"]) for x in own.values()]
        return place | {"shares": shares, "length": self.length}

    def _go_to(self, position: Position, notes: dict[str, Any]) -> None:
        for index, share in self._own.items():
            share.seek(notes["shares"][index] | {"step": self._step})
        self.epoch, self.taken, self.between_epochs = position
        self._passes, self.length = notes["passes"], self.length or notes["length"]


def _quotas(even: list[int], counts: list[int], at_hand: list[int]) -> Iterator[int]:
    """How many rows each share adds to a batch. Those with rows make up for those without."""
    missing = sum(even) - sum(counts)
    due = [max(0, a - b) if rows else 0 for a, b, rows in zip(even, counts, at_hand, strict=True)]
    extra = 0 if any(due) else math.ceil(missing / sum(map(bool, at_hand)))
    for wanted, rows in zip(due, at_hand, strict=True):
        yield (quota := min(wanted + extra, rows, missing))
        missing -= quota


def _on_rows(function: Callable, *batches: Any) -> Any:
    with tf.device("CPU"):
        return tf.nest.map_structure(function, *batches)
