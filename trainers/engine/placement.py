"""Where steps run. This is the single device; `strategies` has the strategies."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import tensorflow as tf


class Placement:
    """Runs steps in this process, on one device.

    Attributes:
        is_chief: This process writes the run's files.
        is_remote: Steps are sent to other processes through `map`.
        has_peers: Other processes run this same loop, and must do everything in step with it.
        rank: The number of this process among its peers.
        own_rows: With peers, gives the rows that this process uses of a batch of some size.
    """

    strategy: "tf.distribute.Strategy | None" = None
    is_chief = True
    is_remote = False
    has_peers = False
    replicas, rank = 1, 0
    own_rows: Callable[[int], slice] | None = None

    def scope(self) -> contextlib.AbstractContextManager:
        """Where to make the variables that steps read."""
        return contextlib.nullcontext()

    def running(self) -> contextlib.AbstractContextManager:
        """Surrounds all training, and explains the failures of other processes in it."""
        return contextlib.nullcontext()

    def for_training(self, step: Callable) -> Callable:
        """Makes `step` take a global batch, and return its results averaged over that."""
        return step

    def summed(self, function: Callable) -> Callable:
        """Makes `function` take a global batch, and return its results summed over replicas."""
        return function

    def map(self, function: Callable, batches: Iterable) -> Iterable:
        """The results of a function from one of those two methods, for each batch in order.

        Remote calls overlap.
        """
        return map(function, batches)

    def highest(self, *values: int) -> tuple[int, ...]:
        """The highest that any peer has of each value. Every peer must call this."""
        return values

    def exchange(self, value: Any) -> list[Any]:
        """Each peer's value, by rank. Every peer must call this."""
        return [value]

    def gather_copies(self, state: Mapping[str, Any], written: list) -> dict[str, Any]:
        """The peers' copies of the `written` variables, where they differ. All must call this."""
        return {}

    def assign_copies(self, variables: dict[str, Any], copies: dict[str, Any]) -> None:
        """Takes this process's share of what `gather_copies` returned."""
