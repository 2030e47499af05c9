"""Keras's epochs, which need not be passes over the data."""

import warnings
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from trainers.errors import TrainingError
from trainers.fitting.data import Data
from trainers.sources import Listener, open_source

_MANY = 2**62


class KerasEpochs:
    """A source whose epoch ends after `data.steps` batches, or earlier with a pass over the data.

    Batches are read from the source inside, so whoever uses some must also `count` them.
    """

    def __init__(
        self, data: Data, listener: Listener, own_rows: Any = None, first: int = 0
    ) -> None:
        self._data = data
        self._source: Any = open_source(data.batches, data.seed, listener, own_rows)
        self.epoch, self.taken, self.between_epochs = first - 1, 0, True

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
        return self._source.state_dict() | {"keras_epoch": own}

    def seek(self, state: dict[str, Any]) -> None:
        self.epoch, self.taken, self.between_epochs = state["keras_epoch"]
        self.between_epochs |= self.room <= 0  # `steps_per_epoch` may have been lowered.
        self._source.seek(state)
