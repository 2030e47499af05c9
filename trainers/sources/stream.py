"""The source for data that is read in turn: datasets, loaders and other iterables."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

from trainers.errors import TrainingError
from trainers.run import signals
from trainers.seeding import global_generators, remember
from trainers.sources import batches, carried, diagnosis
from trainers.sources.base import Cursor, Listener, Position, Source
from trainers.sources.batches import ALL, END, fingerprint
from trainers.sources.epochs import Epochs
from trainers.sources.loaders import LoaderReader, PyDatasetReader
from trainers.sources.readers import Reader

_SKIP_AT_ONCE = 512


class StreamSource(Source):
    """Reads one batch ahead, to know an epoch's end at its last step and to fingerprint it.

    From worker processes it reads two ahead. A signal may end them at any time, and the position
    after the step under way must still be known, so that the run can be saved there.
    """

    kind = "batches"

    def __init__(self, data: Any, seed: int, listener: Listener, **options: Any) -> None:
        """The options are those of `Epochs`."""
        super().__init__(listener)
        if not batches.is_function(data):
            batches.check_batches(data, "data")
        self._data, self._new_epochs = data, functools.partial(Epochs, data, seed, **options)
        self.epochs, self.seed, self._skipped = self._new_epochs(), seed, 0
        self.epoch = self.epochs.first - 1
        self._reader = Reader(())
        self._example: Any = None
        self._first = ""  # The fingerprint of this epoch's first batch.
        self._origin = ""  # That of the run's first.
        self._sought: dict[str, Any] | None = None  # The notes of a seek that is not yet done.
        self._is_open = False  # That seek has opened its epoch.
        # Gives the generators the states that the reader left them in, once others have had them.
        self._take_back: Callable[[], None] | None = None
        self._expected_length: float | None = None
        self._was_interrupted = False  # An exception has gone through the reader's iterator.
        self._is_disturbed = self._is_cut = False
        self._told: set[str] = set()

    @property
    def runs_python(self) -> bool:
        epochs, reader = self.epochs, self._reader
        if reader.batch is END or not reader.has_threads:
            return False
        if epochs.pipeline and not epochs.pipeline.runs_python:
            return False
        return bool(epochs.drew_from(global_generators())) or epochs.reach.uses_global_generators

    @property
    def may_draw(self) -> bool:
        return self.epochs.runs_python

    @property
    def shared(self) -> list[Any]:
        return self.epochs.shared(self._reader.has_threads)

    @property
    def generators(self) -> list[Any]:
        return self.epochs.generators

    @property
    def in_use(self) -> list[Any]:
        if self.between_epochs or not (pipeline := self.epochs.pipeline):
            return self.shared if self._reader.has_threads and not self.between_epochs else []
        late = [stage.dataset for stage in pipeline.opened_late()] + self.epochs.shuffles.inner
        return late + (self.shared if pipeline.runs_ahead else [])

    @property
    def places(self) -> list[Any]:
        is_static = not self.epochs.runs_python or isinstance(self._data, list | tuple)
        return [] if is_static else self.epochs.reach.places

    def take_turns(self) -> None:
        if self.epochs.runs_python and self.epochs.reach.uses_global_generators:
            self.epochs = self._new_epochs(in_turn=True)

    def skip_orders(self, count: int) -> None:
        self._skipped = count
        if self.epochs.pipeline and not self.epochs.is_function:
            state = self.epochs.shuffles.state_dict()
            state["starts"] = [2 * count] * len(state["starts"])
            self.epochs.shuffles.load_state_dict(state)

    def like(self, data: Any, seed: int) -> "StreamSource":
        """A source of other data, which takes turns and skips orders as this one does."""
        in_turn = bool(self.epochs.pipeline and self.epochs.pipeline.in_turn)
        source = StreamSource(data, seed, self._listener, in_turn=in_turn)
        source.skip_orders(self._skipped)
        return source

    def disturb(self) -> None:
        self._is_disturbed = True

    def peek(self) -> Any:
        if self._reader.is_ahead and not self.is_behind and not self._take_back:
            return self._reader.batch
        if not self.epochs.has_workers:
            return self._peek()
        ending, record = signals.current(), self.state_dict()
        with contextlib.suppress(signals.Abandoned), ending.losing_workers(interrupt=True):
            return self._peek()
        self._was_interrupted = True
        with ending.losing_workers(interrupt=False):  # The caller needs a batch: start new workers.
            self.seek(record)
            return self._peek()

    def _peek(self) -> Any:
        self.catch_up()
        if self.between_epochs:
            self._open(self.epoch + 1)
            self.epoch, self.taken, self.between_epochs = self.epoch + 1, 0, False
            if self.epoch == 0 and self._origin not in ("", self._first):
                self._report_difference()
            self._origin = self._first if self.epoch == 0 else self._origin
        if self.epochs.has_workers:
            self._reader.look_ahead()
        return self._reader.batch

    def example(self) -> Any:
        if self._example is None and self._sought is not None and self.epoch >= 0:
            self._open(self.epoch, self._sought)
            # The state is restored before the seek goes on, and generators may be part of it.
            if self.runs_python or (self._reader.has_threads and self.shared):
                self._close()
            else:
                self._is_open = True
                self._take_back = remember([*self.generators, *global_generators()])
        return self.peek() if self._example is None else self._example

    def batch_spec(self) -> Any:
        return self.epochs.current.element_spec if self.epochs.pipeline else self.example()

    def take(self, count: int) -> Iterator:
        ending = signals.current()
        while count and not self.between_epochs:
            if self.is_behind:  # Only where peers are waiting for this process's steps.
                self.peek()
            yield self._reader.batch
            count -= 1
            if not self._move_on(ending, count) and ending.may_abandon:
                return

    def _move_on(self, ending: signals.Signals, left: int) -> bool:
        """Goes to the next batch. Returns False if a signal has kept it from reading on."""
        reader, taken = self._reader, self.taken + 1
        try:
            with ending.losing_workers(interrupt=False):
                reader.step(may_mark=not left)
            self._follow_reader()
            if self.between_epochs or not self.epochs.has_workers:
                return True
            if not (ending.received and ending.may_abandon):
                with ending.losing_workers(interrupt=True):
                    reader.look_ahead(may_mark=left <= 1)
                return True
        except signals.Abandoned:
            self._was_interrupted = True
        # The reader stays open, since closing a loader may wait for its workers too.
        self.taken = taken
        self._put_off()
        return False

    def cursor(self, count: int) -> Cursor | None:
        return self._reader.cursor()

    def advance(self, count: int, value: Any, more: bool) -> None:
        self._reader.advance(count, value, more)
        self._follow_reader()

    def end_epoch(self) -> None:
        if not (self.between_epochs or self._cannot_restart()):  # An iterator goes on where it is.
            self._close()
            self.between_epochs, self._sought, self._is_cut = True, None, True

    def pause(self) -> None:
        if self.runs_python:  # Its threads cannot be held, so they are ended.
            self._put_off()
            self._close()
        elif self._reader.batch is not END and self.epochs.runs_python:
            self._take_back = self._take_back or remember(global_generators())

    def _put_off(self) -> None:
        """Keeps the position as notes, from which `catch_up` will open the data again."""
        self.is_paused |= self._sought is None
        self._sought, self._is_open = self._notes(), False
        if self._reader.index < self.taken:  # The coming batch could not be read.
            self._sought.pop("next", None)

    def _open(self, epoch: int, notes: dict[str, Any] | None = None) -> None:
        """Puts the reader at the first batch of an epoch, of which there may be saved notes."""
        epochs, notes = self.epochs, notes or {}
        if self._cannot_restart() and epoch <= epochs.first:
            if self._was_interrupted or self._reader.index > (
                self.taken if self.epoch == epoch else 0
            ):
                raise TrainingError(diagnosis.CANNOT_GO_BACK)
            return
        self._close()
        self._is_cut = False
        epochs.own_noise = notes.get("own_noise", True)
        show = functools.partial(self._listener.show_skip, "epochs", total=epoch)
        has_marks = bool(notes.get("marks"))
        start = notes.get("start")
        if "format_1" in notes:  # It kept the variables of the dataset's maps, and nothing else.
            start = epochs.with_variables(notes["format_1"])
        reader = epochs.open(epoch, start, has_marks=has_marks, progress=show)
        if reader.batch is END and not (has_marks and isinstance(reader, LoaderReader)):
            raise TrainingError(diagnosis.explain_empty(epochs.current, epoch))
        self._reader, self._example = reader, reader.batch
        self._first = fingerprint(reader.batch)
        self.length = batches.length(epochs.current) or self.length
        if epochs.pipeline and epochs.pipeline.is_endless:
            self.length = math.inf
        for message in diagnosis.hazards(epochs):
            self._tell(message)
        if getattr(reader, "is_in_turn", False) and diagnosis.IN_TURN not in self._told:
            self._told.add(diagnosis.IN_TURN)
            self._listener.say(diagnosis.IN_TURN)

    def _close(self) -> None:
        self._reader.close()
        self._reader, self._is_open, self._take_back = Reader(()), False, None

    def _cannot_restart(self) -> bool:
        """Whether the data is an iterator that has been started, and has no state to set."""
        started = isinstance(self.epochs.data, Iterator) and self._reader.index >= 0
        return started and not self._reader.has_position

    def _follow_reader(self) -> None:
        self.taken, self.between_epochs = self._reader.index, self._reader.batch is END
        if self.between_epochs:
            self.epochs.finish()
            self.length, expected, self._expected_length = self.taken, self._expected_length, None
            if expected not in (None, self.length):
                self._listener.data_has_changed(diagnosis.explain_length(expected, self.length))

    def _tell(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            self._listener.warn(message)

    def _report_difference(self) -> None:
        reason = diagnosis.reason_for_chance(self.epochs)
        if reason := reason or diagnosis.DISTURBED * self._is_disturbed:
            self._tell(f"The data at step {self._step} is not what it was before. {reason}")
        else:
            self._listener.data_has_changed(diagnosis.explain_difference(self.epochs))

    # Saving the position, and getting back to it.

    def _notes(self) -> dict[str, Any]:
        if self._sought is not None:
            return self._sought
        if self.epoch < 0:
            return {}
        epochs, reader = self.epochs, self._reader
        if self._is_cut:
            return {
                "shuffles": epochs.shuffles.state_dict(),
                "start": epochs.start,
                "now": epochs.states(),
            }
        return {
            "origin": self._origin,
            "first": self._first,
            "next": None if self.between_epochs else fingerprint(reader.batch),
            "length": self.length,
            "sizes": epochs.pipeline.sizes if epochs.pipeline else None,
            "shuffles": epochs.shuffles.state_dict(),
            "own_noise": epochs.own_noise,
            "mended": epochs.is_mended,
            "disturbed": self._is_disturbed,
            "start": epochs.start,
            "now": epochs.states(),
            "marks": reader.marks(),
            "ahead": reader.is_ahead,
            "why_no_marks": reader.why_no_marks,
        }

    def _go_to(self, position: Position, notes: dict[str, Any]) -> None:
        if not self._cannot_restart():
            self._close()
        elif position.epoch <= 0 and position.taken < self._reader.index:
            raise TrainingError(diagnosis.CANNOT_GO_BACK)
        if self.epochs.is_mended and "first" in notes and "mended" not in notes:
            notes = {"length": notes.get("length")}  # Formats 1 and 2 left its batches to chance.
        if "format_1" in notes:
            self.epochs.shuffles.start_here()
            notes = notes | {"own_noise": False}
        elif "shuffles" in notes:
            self.epochs.shuffles.load_state_dict(notes["shuffles"])
        self.epoch, self.taken, self.between_epochs = position
        self._origin, self.length = notes.get("origin", self._origin), notes.get("length")
        self._sought, self._expected_length = notes, None
        self._is_disturbed = notes.get("disturbed", False)
        self._is_open = self.is_paused = False
        if self.epoch >= 0 and self.epochs.pipeline is None:
            self.example()  # Only a batch tells what the step must be traced with.

    def verify(self) -> None:
        notes = self._sought or {}
        if notes.get("first") and self.epochs.runs_python and not notes.get("marks"):
            self.example()
            if notes["first"] != self._first:
                self._report_difference()

    @property
    def is_behind(self) -> bool:
        return self._sought is not None

    def catch_up(self) -> None:
        if self._take_back:
            self._take_back()
        self._take_back, self.is_paused = None, False
        if (notes := self._sought) is None or self.epoch < 0:
            self._sought = None
            return
        if not self._is_open:
            self._open(self.epoch, notes)
        self._is_open, epochs, reader = False, self.epochs, self._reader
        # A loader's own state says which epoch it is in, so its first batch need not be that one.
        is_loader = isinstance(reader, LoaderReader) and not isinstance(reader, PyDatasetReader)
        marks = notes.get("marks", [])
        same = bool(marks and is_loader) or notes.get("first") in (None, self._first)
        if marks and (same or is_loader):
            # A dataset that cannot jump, as when it has gained a prefetch, is read up to there.
            has_jumped = any(reader.jump(mark) for mark in marks)
            if isinstance(reader, LoaderReader):
                same = has_jumped
                reader.adopt(marks)
                self._first = notes["first"]
            elif not has_jumped:
                self._open(self.epoch, notes | {"marks": []})
                reader = self._reader
        # Without a first batch on record, the program may have changed the data since the epoch.
        same |= self.between_epochs and notes.get("first", "") is None
        declared = batches.length(epochs.current)
        if not self.between_epochs:
            self._skip_to(self.taken, notes.get("why_no_marks"))
            coming = None if reader.batch is END else fingerprint(reader.batch)
            same &= notes.get("next", coming) == coming
        elif marks or self._must_read_to_the_end(notes, declared):
            self._skip_to(self.taken if self.length == math.inf else ALL)
        length = reader.index if reader.batch is END else declared
        if reader.batch is END:
            epochs.finish()
        self._check(notes, same, length)
        if self.between_epochs or reader.batch is END:
            self.between_epochs, self.length = True, length or self.length
            if reader.batch is not END:
                self._close()
        elif notes.get("ahead"):  # The generators were saved after that read.
            reader.look_ahead()
        self._set_generators(notes)
        self._sought = None

    def _must_read_to_the_end(self, notes: dict[str, Any], declared: float | None) -> bool:
        """Whether the epoch that has just ended must be read again, for its effects or a check."""
        epochs = self.epochs
        if "now" not in notes and (epochs.generators or isinstance(self._reader, PyDatasetReader)):
            return True
        # From the second epoch on, state that is out of sight shows in the first batch.
        python = epochs.is_opaque or (epochs.pipeline and epochs.pipeline.runs_python)
        return bool(python and self.epoch == 0) or (epochs.is_opaque and declared is None)

    def _skip_to(self, index: int, why_no_marks: str | None = None) -> None:
        reader = self._reader
        if why_no_marks and index > reader.index + 1:
            self._listener.say(
                f"Reading {index} batches of this endless dataset again, since {why_no_marks}. "
                "A dataset that ends, without repeat(), goes straight to its epoch."
            )
        while reader.index < index and reader.batch is not END:
            self._listener.show_skip("batches", reader.index, self.taken)
            reader.go_to(min(index, reader.index + _SKIP_AT_ONCE))

    def _set_generators(self, notes: dict[str, Any]) -> None:
        """Gives them the states that they had at the save, unless threads are drawing ahead."""
        generators, now = self.epochs.generators, notes.get("now", [])
        busy = self._reader.has_threads and not self.between_epochs
        moved = {*map(id, carried.changed(generators, self.epochs.start))} if busy else set()
        for generator, state in zip(generators, now, strict=False):
            if id(generator) not in moved:
                carried.set_states([generator], [state])

    def _check(self, notes: dict[str, Any], same: bool, length: float | None) -> None:
        pipeline = self.epochs.pipeline
        was = self.taken if self.between_epochs and "first" in notes else notes.get("length")
        was = None if notes.get("any_length") else was
        # A function's epochs, and those that are filtered, may each have another length.
        is_fixed = not self.epochs.is_function and pipeline and pipeline.has_fixed_length
        is_declared = batches.length(self.epochs.current) is not None
        if was and length and was != length and (self.between_epochs or is_declared or is_fixed):
            self._listener.data_has_changed(diagnosis.explain_length(was, length))
        elif pipeline and notes.get("sizes", pipeline.sizes) not in (None, pipeline.sizes):
            self._listener.data_has_changed(diagnosis.explain_sizes(notes["sizes"], pipeline.sizes))
        elif not same:
            self._report_difference()
        elif is_fixed and length is None:
            self._expected_length = was
