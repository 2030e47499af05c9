"""The processes that run one loop of the user's own together, as under `torchrun`."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import TypeVar

from trainers.run.checkpoints import Alone

T = TypeVar("T")


class Ranks(Alone):
    """The `Peers` of a loop. As it is, it suits a process that has none.

    Every rank must call the same methods in the same order. The loop's code has collectives of its
    own, so no rank may wait here for one that has gone on to that code.
    """

    rank, size = 0, 1

    def exchange(self, value: T) -> list[T]:
        """The value of each rank."""
        return [value]

    def from_chief(self, value: T) -> T:
        return value

    def to_chief(self, value: T) -> list[T]:
        """The value of each rank on the chief, and nothing on the others."""
        return [value]

    def meet(self) -> None:
        """Waits for all ranks, and raises the error that one of them has shared."""
        self.highest()

    def sharing_errors(self) -> contextlib.AbstractContextManager:
        """An error inside is raised on all ranks. They must `meet` before the loop goes on."""
        return contextlib.nullcontext()

    def leave(self) -> None:
        """Ends this process's part. A rank that waits for it gets an error."""


def means(values: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """For each name, the mean over the ranks that have a value for it."""
    columns: dict[str, list[float]] = {}
    for name, value in (item for each in values for item in each.items()):
        columns.setdefault(name, []).append(value)
    return {k: x[0] if len(set(x)) == 1 else sum(x) / len(x) for k, x in columns.items()}
