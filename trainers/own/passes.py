"""The position of a loop that may be given other data in each epoch."""

import math
import time
from collections.abc import Iterator
from typing import Any

from trainers.frameworks import is_a
from trainers.own.ranks import Ranks
from trainers.sources import batches
from trainers.sources.base import Listener, Position, Source
from trainers.sources.planned import LoaderSource, PlannedSource, open_planned
from trainers.sources.stream import StreamSource
from trainers.watch.values import fingerprint


class Passes(Source):
    """Counts the loop's epochs, and has a source for each *pass*: each call of `run.batches`.

    Most passes get a new source. A dataset, a `PyDataset`, an iterator or a function that the
    program has made before the loop keeps one, since that knows how its epochs follow each other.

    Attributes:
        seed: The run's.
        scripts_seed: What that would be for a new run, if it comes from the seed of NumPy.
        apart: For each global generator, whether each rank has its own numbers from that seed.
        current: The source of the pass under way.
        needs_opening: To make the latest pass's data again, the state must be as its epoch began.
        draws: Reading that data may move the global generators.
        kept: The sources that last, by the label of their data.
    """

    kind = "a loop's own"

    def __init__(self, listener: Listener) -> None:
        super().__init__(listener)
        self.seed, self.needs_opening, self.draws = 0, False, False
        self.scripts_seed: int | None = None
        self.apart: list[bool] = []
        self.current: Source | None = None
        self.kept: dict[str, Source] = {}
        self._count = 0
        self._saved: dict[str, Any] = {}  # The positions of those that this start has not opened.
        self._sought: dict[str, Any] | None = None
        self._inherited: tuple[list[dict[str, Any]], Ranks] | None = None

    shared = property(lambda self: self.current.shared if self.current else [])
    runs_python = property(lambda self: bool(self.current and self.current.runs_python))

    @property
    def in_use(self) -> list[Any]:
        return self.current.in_use if self.current else []

    def begin_epoch(self) -> None:
        if self.between_epochs:
            self.epoch, self.taken, self.between_epochs = self.epoch + 1, 0, False

    def open(self, data: Any, label: str | None, *, takes_turns: bool) -> Source:
        """Starts a pass, or the one that a checkpoint was in. It reads nothing yet.

        Args:
            label: That of the data, if the program has made it before the loop.
            takes_turns: The loop draws from the global generators.
        """
        self._count += self._sought is None
        number, is_function = self._count - 1, batches.is_function(data)
        is_dataset = is_a(data, "tensorflow.data.Dataset")
        lasts = is_dataset or isinstance(data, Iterator) or is_a(data, "keras.utils.PyDataset")
        label = label if lasts or is_function else None
        source = self.kept.get(label or "") or open_planned(data, self.seed, number, self._listener)
        if source is None:
            first = 0 if label else self.epoch if is_function else number
            source = StreamSource(
                data, self.seed, self._listener, convert=batches.as_given, first=first
            )
            if takes_turns:
                source.take_turns()
        if label and label not in self.kept:
            self.kept[label] = source
        self._sought = self._sought or self._saved.pop(label or "", None)
        self.current, self.draws = source, source.may_draw
        return source

    def find_place(self) -> None:
        """Takes the open pass to its saved position, if it has one."""
        position, self._sought = self._sought, None
        if not (position and (source := self.current)):
            return
        inherited, self._inherited = self._inherited, None
        if inherited and isinstance(source, LoaderSource):
            positions, ranks = inherited
            if source.take_over(positions, ranks.rank, ranks.size):
                return
        source.seek(position | {"step": self._step})
        if inherited:
            self._listener.say(
                "The rest of this epoch cannot be dealt out to another number of ranks, so the "
                "run goes on with the next. A DistributedSampler allows that."
            )
            source.end_epoch()

    def inherit(self, records: list[dict[str, Any]], ranks: Ranks) -> None:
        """After a `seek`, takes the `state_dict` of each of another number of ranks."""
        positions = [record["source"]["current"] for record in records]
        marks = [fingerprint(position) for position in positions]
        is_same_data = len(marks) > 1 and all(mark == marks[0] for mark in marks)
        self._inherited = (positions, ranks) if all(positions) and not is_same_data else None

    def close(self) -> None:
        """Ends the pass, also one that the loop has left early."""
        if self.current:
            self.current.end_epoch()
        self.current = None

    def peek(self) -> Any:
        assert self.current
        started = time.perf_counter()
        batch = self.current.peek()
        self.waited += time.perf_counter() - started
        if self.draws and not self.current.runs_python:
            self.current.pause()  # The step is about to take the global generators.
        return batch

    def take(self, count: int) -> Iterator:
        while count and self.current and not self.current.between_epochs:
            yield self.peek()
            self.move_on()
            count -= 1

    def move_on(self) -> None:
        """To be called when the batch that `peek` gave has been used."""
        assert self.current
        started = time.perf_counter()
        self.current.catch_up()
        for _ in self.current.take(1):
            self.taken += 1
        self.waited += time.perf_counter() - started
        self.length = None if self.current.length == math.inf else self.current.length

    @property
    def is_planned(self) -> bool:
        return isinstance(self.current, PlannedSource)

    def _notes(self) -> dict[str, Any]:
        others = {k: x.state_dict() for k, x in self.kept.items() if x is not self.current}
        is_open = self.current and not self.between_epochs
        current = self.current.state_dict() if is_open and self.current else self._sought
        notes = {"count": self._count, "kept": self._saved | others, "current": current}
        return notes | {"needs_opening": self.needs_opening}

    def _go_to(self, position: Position, notes: dict[str, Any]) -> None:
        self.epoch, self.taken, self.between_epochs = position
        self._count, self._sought, self._saved = (
            notes["count"],
            notes["current"],
            dict(notes["kept"]),
        )
        self.needs_opening, self.current = notes["needs_opening"], None
        for label in self.kept.keys() & self._saved.keys():
            self.kept[label].seek(self._saved.pop(label))

    def forget_pass(self) -> None:
        """For a new loop after one that has ended in the middle of a pass."""
        self.close()
        self.between_epochs, self._sought = True, None
