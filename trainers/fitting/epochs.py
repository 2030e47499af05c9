"""Keras's epochs, which need not be passes over the data."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

from trainers.errors import TrainingError
from trainers.fitting.data import Data
from trainers.seeding import borrowing, remember
from trainers.sources import Cursor, Listener, Source, open_source
from trainers.sources.base import Position, Window
from trainers.sources.wrapper import Wrapper


class KerasEpochs(Wrapper):
    """Cuts another source's passes into epochs of `data.steps` batches. A pass's end ends one too.

    Args:
        first: The number of the first epoch.
        beside: For validation data, the training data. A generator that both draw from is that
            one's to restore.

    Attributes:
        is_steered: A callback may be changing what the data gives, as in a curriculum.
    """

    kind = "Keras's epochs"

    def __init__(
        self,
        data: Data,
        listener: Listener,
        workers: Any = None,
        first: int = 0,
        beside: Source | None = None,
    ) -> None:
        super().__init__(open_source(data.batches, data.seed, listener, workers), listener)
        self._data, self._beside = data, beside
        self.epoch, self.is_steered = first - 1, False
        self._start = self.state_dict()

    @property
    def room(self) -> int:
        return (self._data.steps or super().room) - self.taken

    def peek(self) -> Any:
        self.prepare()
        return self._inner.peek()

    def prepare(self) -> None:
        passes = self._inner
        if isinstance(self._data.batches, Iterator) and passes.between_epochs and passes.taken:
            raise TrainingError(
                "The generator has run out of batches, and cannot start again. Make it endless "
                "and give steps_per_epoch= or validation_steps=, or use a keras.utils.PyDataset."
            )
        self.catch_up()
        if self.between_epochs:
            self.epoch, self.taken, self.between_epochs = self.epoch + 1, 0, False
        passes.prepare()

    def batch_spec(self) -> Any:
        return self._inner.batch_spec() if self._data.spec is None else self._data.spec

    def take(self, count: int) -> Iterator:
        before = self._inner.taken
        yield from self._inner.take(count)
        self._count(self._inner.taken - before)

    def cursor(self, count: int) -> Cursor | None:
        return self._inner.cursor(count)

    def window(self, count: int) -> Window | None:
        return self._inner.window(count)

    def advance(self, count: int, value: Any, more: bool) -> None:
        self._inner.advance(count, value, more)
        self._count(count)

    def _count(self, batches: int) -> None:
        self.taken += batches
        self.between_epochs = self._inner.between_epochs or not self.room
        if self.between_epochs and self._data.steps and self.taken < (self._data.length or 0):
            warnings.warn(
                f"Your input ran out of data after {self.taken} of {self._data.length} steps, so "
                "this epoch is short. Repeat the data, or ask for fewer steps.",
                stacklevel=1,
            )

    def verify(self) -> None:
        with borrowing(self._common_generators()):
            self._inner.verify()

    # Callbacks.

    def notice(self, variables: bool, values: bool) -> None:
        """Takes in that callbacks may have assigned variables, or have set Python's values."""
        if not self.is_steered and (epochs := getattr(self._inner, "epochs", None)):
            reads_variables = bool(epochs.pipeline and epochs.pipeline.reads_variables)
            self.is_steered = (variables and reads_variables) or (values and epochs.runs_python)

    def start_again(self) -> None:
        """Drops what has been read ahead at the start of the run."""
        self._start["source"]["passes"]["source"]["origin"] = ""
        self.seek(self._start)

    # Saving the position, and getting back to it.

    def _notes(self) -> dict[str, Any]:
        passes = self._inner.state_dict()
        if self.is_steered and "first" in passes["source"]:  # It need not come the same again.
            passes["source"] |= {"first": None, "origin": ""}
        if self._data.is_derived and "first" in passes["source"]:
            passes["source"] |= {"length": None, "sizes": None, "any_length": True}
        return {"passes": passes}

    def _go_to(self, position: Position, notes: dict[str, Any]) -> None:
        self.epoch, self.taken, self.between_epochs = position
        self.between_epochs |= self.room <= 0  # `steps_per_epoch` may have been lowered.
        with borrowing(self._common_generators()):
            self._inner.seek(notes["passes"] | {"step": self._step})

    def catch_up(self) -> None:
        if self._beside and self._common_generators():
            self._beside.catch_up()
        if self._inner.is_behind:
            with borrowing(self._common_generators()):
                self._inner.catch_up()

    @contextlib.contextmanager
    def undone_on(self, error: type[BaseException]) -> Iterator[None]:
        """Puts back the generators that the training data saves, if a pass is cut short."""
        self.catch_up()
        put_back = remember(self._common_generators())
        try:
            yield
        except error:
            put_back()
            raise

    def _common_generators(self) -> list[Any]:
        theirs = {*map(id, self._beside.generators)} if self._beside else set()
        return [generator for generator in self._inner.generators if id(generator) in theirs]
