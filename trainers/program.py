"""What the Trainer and `fit` each give the loop."""

import contextlib
from collections.abc import Iterator
from typing import Any, Protocol

from checkpointing.internal import Inventory
from trainers.run.record import Record
from trainers.run.schedule import Due, Target
from trainers.watch.description import Description


class Program(Protocol):
    """What differs between the Trainer and `fit`.

    Attributes:
        names: Those of the user's functions that it calls between steps.
        has_stages: A script may call it with one target after another, on one folder.
    """

    names: list[str]
    has_stages: bool

    @property
    def has_diverged(self) -> bool:
        """Whether a result was not finite, so that the state must not be saved any more."""

    def problems(self) -> Iterator[str]:
        """A warning for whatever on this machine keeps a resume from being exact."""

    def describe(self) -> Description:
        """The user's code and data, as they are now."""

    def follow(self) -> None:
        """Has the run watch what the user's code changes outside the state."""

    def changes(self, record: Record) -> list[str]:
        """How its own settings differ from a record's. Raises if it can never go on from that."""

    def starting(self, record: Record | None) -> contextlib.AbstractContextManager:
        """Surrounds the way to a checkpoint with that record, or to the start of the run."""

    @property
    def has_restored_values(self) -> bool:
        """Whether `starting` has put back values outside the state, which the step may read."""

    def prepare(self) -> None:
        """Makes the step ready to run, which also makes the variables of a compiled one."""

    def needs_first_save(self) -> bool:
        """Whether the run must have a checkpoint before its first step."""

    def run_steps(self, target: Target) -> None:
        """Runs steps until something is due, with what comes before and after them."""

    def finish_step(self, due: Due) -> str | None:
        """Evaluates and logs as is due. Returns the name of whatever has stopped the run."""

    def conclude(self, *, logged: bool) -> None:
        """Adds what the last step lacks of a summary and an evaluation. Its changes are undone."""

    def score(self, metric: str, *, logged: bool) -> float | None:
        """The value by which to rank a checkpoint of this step, if the step has a new one."""

    def record(self, inventory: Inventory) -> dict[str, Any]:
        """Its own fields of the `Record`."""

    def explain_stop(self) -> str:
        """What to say when a call finds that the run has been stopped."""

    def close(self) -> None:
        """Ends a call, also one that has failed."""
