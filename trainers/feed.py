"""The position in the training data, and the way back to it after a restart."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from trainers import batches
from trainers.batches import END, Passes
from trainers.errors import TrainingError
from trainers.seeding import derive_seed, seed_host, temporary_host_seed
from trainers.tf_internals import temporary_seed

Progress = Callable[[str, int, int], None]
"""Takes what is being counted, how many are done, and their total."""

_SKIP_AT_ONCE = 128


class Feed:
    """Hands out batches, one epoch after another.

    The feed reads one batch ahead. So the end of an epoch is known at its last step, and the
    coming batch can be fingerprinted. Iterators are never saved: an epoch is rebuilt and skipped.

    Attributes:
        batch: The batch for the next step, or `END` between epochs.
        iterator: The batches after that one.
        length: The number of batches in an epoch, where it is known.
        start_values: Those that the data's own variables had when this epoch began.
    """

    def __init__(self, data: Any, seed: int) -> None:
        self.is_empty = data is None
        self._function = data if batches.is_function(data) else None
        if not self.is_empty and self._function is None:
            batches.check_batches(data, "data")
        self._passes = Passes(itertools.repeat(None) if self.is_empty else data)
        self._seed = seed
        self._epoch = -1
        self._taken = 0
        self._first = ""
        self._runs_python: bool | None = None
        self.batch: Any = END
        self.iterator: Iterator = iter(())
        self.length: float | None = None
        self.start_values: list[np.ndarray] = []

    @property
    def between_epochs(self) -> bool:
        return self.batch is END

    @property
    def finished_epochs(self) -> int:
        return self._epoch + self.between_epochs

    def steps_until(self, epochs: int) -> float | None:
        """How many steps it takes until that many epochs are finished, if that is known."""
        if self.length is None:
            return None
        return max(0, (epochs - self._epoch) * self.length - self._taken)

    def ready(self) -> Any:
        """Starts the next epoch if one has ended, and returns the coming batch."""
        if self.between_epochs:
            self._open(self._epoch + 1, lambda *_: None)
        return self.batch

    def advance(self, count: int, batch: Any) -> None:
        """Records that `count` batches were used, and that `batch` comes next."""
        self._taken += count
        self.batch = batch
        if self.between_epochs:
            self.length = self._taken

    def position(self) -> dict[str, Any]:
        """Where the feed is and what it has seen there, for `seek`."""
        coming = None if self.between_epochs else batches.fingerprint(self.batch)
        return {"epoch": self._epoch, "taken": self._taken, "first": self._first, "next": coming}

    def seek(
        self, position: dict[str, Any], start_values: Sequence[np.ndarray], progress: Progress
    ) -> Any:
        """Goes to a position. Returns the first batch of its epoch, to trace the step with."""
        first = self._open(position["epoch"], progress, start_values)
        taken = position["taken"]
        if position["next"] is None:
            if self._function is None or self._passes.variables:
                self._passes.abandon(self.iterator)
            self.advance(taken, END)
        elif taken:
            to_skip = 0 if self.is_empty else taken - 1
            for done in range(0, to_skip, _SKIP_AT_ONCE):
                progress("batches", done, to_skip)
                batches.skip(self.iterator, min(_SKIP_AT_ONCE, to_skip - done))
            self.advance(taken, next(self.iterator, END))
        return first

    @contextlib.contextmanager
    def undisturbed(self, step: int) -> Iterator[None]:
        """Gives the code inside global seeds of its own, so that its draws miss the data's."""
        if self._runs_python is None:
            self._runs_python = batches.runs_python(self._passes.data)
        seed = derive_seed(self._seed, "step", step)
        # A dataset's threads go on drawing meanwhile, and would be the ones disturbed.
        host = contextlib.nullcontext() if self._runs_python else temporary_host_seed(seed)
        with host, temporary_seed(seed):
            yield

    def _open(self, epoch: int, progress: Progress, values: Sequence[np.ndarray] = ()) -> Any:
        seed = derive_seed(self._seed, "epoch", epoch)
        # A dataset's threads draw from the global generators for as long as its iterator lives.
        self.iterator = iter(())
        if self._function is None:
            self._passes.catch_up(epoch, lambda done: progress("epochs", done, epoch), values)
        seed_host(seed)
        if self._function is not None:
            with temporary_seed(seed):
                data = self._function(epoch)
            batches.check_batches(data, f"data({epoch})")
            self._passes, self._runs_python = Passes(data), None
            self._passes.catch_up(0, values=values)
        self.start_values = [variable.numpy() for variable in self._passes.variables]
        iterator = self._passes.open()
        first = next(iterator, END)
        if first is END:
            raise TrainingError(self._explain_empty(epoch))
        self.iterator, self.batch, self._epoch, self._taken = iterator, first, epoch, 0
        self._first = batches.fingerprint(first)
        self.length = batches.length(self._passes.data) or self.length
        return first

    def _explain_empty(self, epoch: int) -> str:
        if epoch and isinstance(self._passes.data, Iterator):
            return (
                f"data has no batches for epoch {epoch}, as an iterator can be read only once. "
                "Pass a function that makes a new one: data=lambda epoch: batches()."
            )
        return f"data has no batches for epoch {epoch}. Is the batch larger than the data?"
