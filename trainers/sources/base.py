"""What the Trainer needs of its data."""

import abc
import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

OwnRows = Callable[[int], slice]
"""Which rows of a batch of some size this process trains on."""


class Listener(Protocol):
    """Takes what a source has to tell the user."""

    def say(self, message: str) -> None: ...
    def warn(self, message: str) -> None: ...
    def data_has_changed(self, change: str) -> None:
        """Raises unless that is allowed."""

    def show_skip(self, unit: str, done: int, total: int) -> None: ...


class Cursor(NamedTuple):
    """A position as tensors, which a compiled loop can move.

    Attributes:
        spec: The specs of `value`. The loop is traced once for each.
        apply: Takes a step, a value and the tables, and calls the step on the batch there. Returns
            the step's results, the next value, and whether there is a batch at that too.
        tables: Tensors that the loop reads and does not change.
        limit: The most batches that one loop may use. A cursor that has a limit holds nothing but
            tensors of fixed shapes, so XLA can compile the whole loop.
        may_wait: The next batch is made beside the step, and may take longer.
    """

    value: Any
    spec: Any
    apply: Callable[[Callable, Any, Sequence], tuple[Any, Any, Any]]
    tables: Sequence = ()
    limit: int | None = None
    may_wait: bool = False


class Window(NamedTuple):
    """The coming batches of some arrays, for a compiled loop to gather.

    Attributes:
        rows: The row numbers of each batch. There are always as many, so that one trace will do.
        length: How many of those batches are real.
        pack: Makes a batch from a part of each column.
    """

    rows: Any
    length: int
    columns: list[Any]
    pack: Callable[[list], Any]


class Position(NamedTuple):
    """The epoch of the latest batch, how many of its batches were used, and whether that is all."""

    epoch: int = -1
    taken: int = 0
    ended: bool = True

    @property
    def between_epochs(self) -> bool:
        return self.ended


class Batches(Protocol):
    """What an engine needs of a `Source`, or of one pass over an Evaluator's data."""

    @property
    def taken(self) -> int: ...
    @property
    def between_epochs(self) -> bool: ...
    @property
    def room(self) -> int: ...
    @property
    def runs_python(self) -> bool: ...
    def batch_spec(self) -> Any: ...
    def take(self, count: int) -> Iterator: ...
    def cursor(self, count: int) -> Cursor | None: ...


class Source(abc.ABC):
    """Hands out batches, one epoch after another, and finds its way back after a restart.

    Attributes:
        epoch: The epoch of the latest batch, from 0.
        taken: How many of its batches were used.
        between_epochs: The latest batch was the last of its epoch. True at the start.
        length: The number of batches in an epoch, where that is known. It may be infinite.
        is_empty: The step takes no data, and each batch is None.
        is_paused: It has read up to its position, and then stopped its threads or workers.
        waited: The seconds for which steps have waited for batches, or NaN if that is unknown.
        kind: Names the order in which this source reads. Sources of one kind share positions.
    """

    kind: str
    is_empty = is_paused = False
    length: float | None = None
    waited = 0.0

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self.epoch, self.taken, self.between_epochs = Position()
        self._step = 0  # Of the latest seek.

    @property
    def room(self) -> int:
        """The most batches that this epoch may still have, whatever the data holds."""
        return 2**62

    @property
    def runs_python(self) -> bool:
        """Whether threads of the data may be drawing from Python's global generators just now."""
        return False

    @property
    def may_draw(self) -> bool:
        """Whether reading a batch may move the global generators."""
        return False

    @property
    def shared(self) -> list[Any]:
        """The variables, generators and loaders that the data changes ahead of the step.

        The source saves and restores them. Nobody else may put an earlier value back.
        """
        return []

    @property
    def generators(self) -> list[Any]:
        """The generators and variables that the data may draw from."""
        return []

    @property
    def in_use(self) -> list[Any]:
        """The shuffles and generators that nobody else may use until this epoch is over."""
        return []

    @property
    def places(self) -> list[Any]:
        """The `Place`s of the values that the data's own Python can reach."""
        return []

    def take_turns(self) -> None:  # noqa: B027 (most sources have no threads)
        """Says that other code draws from the global generators, so no thread of the data may."""

    def skip_orders(self, count: int) -> None:  # noqa: B027 (only a dataset has shuffles)
        """Has a dataset's shuffles start that many epochs on, past those of earlier calls."""

    def disturb(self) -> None:  # noqa: B027 (most sources have nothing `in_use`)
        """Says that other code has used what is `in_use`, so the batches depend on chance."""

    @abc.abstractmethod
    def peek(self) -> Any:
        """The coming batch. It starts the next epoch if one has ended."""

    def prepare(self) -> None:
        """Starts the next epoch if one has ended. Unlike `peek`, it need not read a batch."""
        self.peek()

    def example(self) -> Any:
        """Some batch. The position stays, but must have been set by `prepare` or `seek`."""
        return self.peek()

    def batch_spec(self) -> Any:
        """What to trace the step with: the specs of a batch, or an example of one."""
        return self.example()

    @abc.abstractmethod
    def take(self, count: int) -> Iterator:
        """Yields up to `count` batches of this epoch, and moves on as each has been used.

        After a signal it may stop early, as the signal may have ended the data's workers.
        """

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Adds the time inside to `waited`."""
        started = time.perf_counter()
        yield
        self.waited += time.perf_counter() - started

    def take_timed(self, count: int) -> Iterator:
        """`take`, with the time between two batches added to `waited`."""
        started = time.perf_counter()
        for batch in self.take(count):
            self.waited += time.perf_counter() - started
            yield batch
            started = time.perf_counter()
        self.waited += time.perf_counter() - started

    def cursor(self, count: int) -> Cursor | None:
        """The position for a compiled loop of up to `count` steps, or None to use `take`."""
        return None

    def window(self, count: int) -> Window | None:
        """Up to `count` batches, if they are rows of arrays. `advance` then moves past them."""
        return None

    def advance(self, count: int, value: Any, more: bool) -> None:  # noqa: B027 (needs a cursor)
        """Takes the cursor's value back from a loop that has used `count` batches."""

    def end_epoch(self) -> None:
        """Leaves out the rest of this epoch."""
        self.between_epochs = True

    def state_dict(self) -> dict[str, Any]:
        """The position, under keys that a checkpoint stores beside the Trainer's own."""
        position = Position(self.epoch, self.taken, self.between_epochs)
        return {"position": position._asdict(), "source": {"kind": self.kind, **self._notes()}}

    def seek(self, record: dict[str, Any]) -> None:
        """Goes to a position, forwards or backwards, and tells if the data there has changed.

        Data that must be read to get there is read only when the next batch is asked for.
        """
        position, notes = Position(**record["position"]), record["source"]
        if notes["kind"] != self.kind:
            self._listener.data_has_changed(f"the data was {notes['kind']}, and is now {self.kind}")
            notes = {}
        self._step = record.get("step", 0)
        self._go_to(position, notes)

    @property
    def is_behind(self) -> bool:
        """Whether `seek` has put off some reading, which may take long."""
        return False

    def verify(self) -> None:  # noqa: B027 (most sources are checked by `seek`)
        """For a run that will read no more: does those of `catch_up`'s checks that are quick."""

    def catch_up(self) -> None:  # noqa: B027 (most sources put nothing off)
        """Does now what `seek` has put off. It starts no new epoch."""

    def pause(self) -> None:  # noqa: B027 (most sources draw nothing)
        """Lets go of the global generators until the next `prepare`, as the program needs them."""

    @abc.abstractmethod
    def _notes(self) -> dict[str, Any]:
        """What `_go_to` needs besides the position, to get there and to check the data."""

    @abc.abstractmethod
    def _go_to(self, position: Position, notes: dict[str, Any]) -> None:
        """Does the work of `seek`. The notes are empty if another kind of source wrote them."""
