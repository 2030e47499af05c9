"""What the Trainer needs of its data."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol


class Listener(Protocol):
    """Takes what a source has to tell the user."""

    def say(self, message: str) -> None: ...
    def warn(self, message: str) -> None: ...
    def show_skip(self, unit: str, done: int, total: int) -> None: ...


class Cursor(NamedTuple):
    """A position as tensors, which a compiled loop can move.

    Attributes:
        spec: The specs of `value`. The loop is traced once for each.
        apply: Calls a step on the batch at a value. Returns the step's results, the next value,
            and whether there is a batch at that too.
    """

    value: Any
    spec: Any
    apply: Callable[[Callable, Any], tuple[Any, Any, Any]]


class Source(Protocol):
    """Hands out batches, one epoch after another, and finds its way back after a restart.

    Attributes:
        epoch: The epoch of the latest batch, from 0.
        taken: How many of its batches were used.
        length: The number of batches in an epoch, where that is known. It may be infinite.
        is_empty: The step takes no data, and each batch is None.
    """

    epoch: int
    taken: int
    length: float | None
    is_empty: bool

    @property
    def between_epochs(self) -> bool:
        """Whether the latest batch was the last of its epoch. True at the start."""

    @property
    def runs_python(self) -> bool:
        """Whether threads of the data run Python, and so may draw from its global generators."""

    def peek(self) -> Any:
        """The coming batch. It starts the next epoch if one has ended."""

    def batch_spec(self) -> Any:
        """What to trace the step with: the specs of a batch, or an example of one."""

    def take(self, count: int) -> Iterator:
        """Yields up to `count` batches of this epoch, and moves on as each has been used."""

    def cursor(self) -> Cursor | None:
        """The position for a compiled loop, or None if only Python can read this data."""

    def advance(self, count: int, value: Any, more: bool) -> None:
        """Takes the cursor's value back from a loop that has used `count` batches."""

    def state_dict(self) -> dict[str, Any]:
        """The position, under keys that a checkpoint stores beside the Trainer's own."""

    def seek(self, state: dict[str, Any]) -> Any:
        """Goes to a position, and warns if the data there has changed. Returns some batch."""
