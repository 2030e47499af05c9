"""Keras's epochs, which need not be passes over the data."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from trainers.errors import TrainingError
from trainers.fitting.data import Data
from trainers.seeding import borrowing
from trainers.sources import Listener, carried, open_source

_MANY = 2**62


class KerasEpochs:
    """A source whose epoch ends after `data.steps` batches, or earlier with a pass over the data.

    Batches are read from the source inside, so whoever uses some must also `count` them.

    Args:
        beside: For validation data, the training data. A generator that both draw from is that
            one's to restore.

    Attributes:
        is_steered: A callback may be changing what the data gives, as in a curriculum.
    """

    def __init__(
        self,
        data: Data,
        listener: Listener,
        own_rows: Any = None,
        first: int = 0,
        beside: Any = None,
    ) -> None:
        self._data, self._beside = data, beside
        self._source: Any = open_source(data.batches, data.seed, listener, own_rows)
        self.epoch, self.taken, self.between_epochs = first - 1, 0, True
        self.is_steered = False
        self._start = self.state_dict()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    @property
    def length(self) -> float | None:
        return self._data.steps or self._source.length

    @property
    def room(self) -> int:
        """How many more batches this epoch may have."""
        return (self._data.steps or _MANY) - self.taken

    def skip_orders(self, count: int) -> None:
        """Has a dataset's shuffles start that many epochs on, past those of earlier calls."""
        if isinstance(self._data.batches, tf.data.Dataset):
            shuffles = self._source.epochs.shuffles
            state = shuffles.state_dict()
            shuffles.load_state_dict(state | {"starts": [2 * count] * len(state["starts"])})

    def notice(self, variables: bool, values: bool) -> None:
        """Takes in that callbacks may have assigned variables, or have set Python's values."""
        if not self.is_steered and (epochs := getattr(self._source, "epochs", None)):
            stages = epochs.pipeline.stages if variables and epochs.pipeline else ()
            reads_variables = any(graph.variables for stage in stages for graph in stage.graphs)
            self.is_steered = reads_variables or (values and epochs.runs_python)

    def start_again(self) -> None:
        """Drops what has been read ahead at the start of the run."""
        self.seek(self._start | {"source": self._start["source"] | {"origin": ""}})

    def peek(self) -> Any:
        self.prepare()
        return self._source.peek()

    def prepare(self) -> None:
        source = self._source
        if isinstance(self._data.batches, Iterator) and source.between_epochs and source.taken:
            raise TrainingError(
                "The generator has run out of batches, and cannot start again. Make it endless "
                "and give steps_per_epoch= or validation_steps=, or use a keras.utils.PyDataset."
            )
        self.catch_up()
        if self.between_epochs:
            self.epoch, self.taken, self.between_epochs = self.epoch + 1, 0, False
        source.prepare()

    def batch_spec(self) -> Any:
        return self._source.batch_spec() if self._data.spec is None else self._data.spec

    def count(self, batches: int) -> None:
        self.taken += batches
        self.between_epochs = self._source.between_epochs or not self.room
        if self.between_epochs and self._data.steps and self.room:
            warnings.warn(
                f"Your input ran out of data after {self.taken} of {self._data.steps} steps, so "
                "this epoch is short. Repeat the data, or ask for fewer steps.",
                stacklevel=1,
            )

    def end_epoch(self) -> None:
        self.between_epochs = True

    def state_dict(self) -> dict[str, Any]:
        own = [self.epoch, self.taken, self.between_epochs]
        state = self._source.state_dict() | {"keras_epoch": own}
        if self.is_steered and "first" in state["source"]:  # It need not come the same again.
            state["source"] |= {"first": None, "origin": ""}
        return state

    def seek(self, state: dict[str, Any]) -> None:
        self.epoch, self.taken, self.between_epochs = state["keras_epoch"]
        self.between_epochs |= self.room <= 0  # `steps_per_epoch` may have been lowered.
        with borrowing(self._common_generators()):
            self._source.seek(state)

    def catch_up(self) -> None:
        if self._beside and self._common_generators():
            self._beside.catch_up()
        if self._source.is_behind:
            with borrowing(self._common_generators()):
                self._source.catch_up()

    @contextlib.contextmanager
    def undone_on(self, error: type[BaseException]) -> Iterator[None]:
        """Puts back the generators that the training data saves, if a pass is cut short."""
        self.catch_up()
        before = carried.get_states(common := self._common_generators())
        try:
            yield
        except error:
            carried.set_states(common, before)
            raise

    def _common_generators(self) -> list[Any]:
        theirs = {*map(id, self._beside.generators)} if self._beside else set()
        return [generator for generator in self._source.generators if id(generator) in theirs]
