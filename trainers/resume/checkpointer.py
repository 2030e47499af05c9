"""The Trainer's dealings with the checkpoint manager, on one process or on several."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from checkpointing import Checkpoint, CheckpointManager, Inventory, Keep
from trainers.engine.placement import Placement
from trainers.folder import RunFolder

OWN = "trainer"
"""The name under which the Trainer's own state is saved beside the user's."""

RECORD = f"{OWN}/ledger"
"""The key of the run's record: the joined states of its progress, its source and its settings."""


class _Record(dict[str, Any]):
    """Carries the record into a checkpoint. Its owners read it back from there themselves."""

    def state_dict(self) -> dict[str, Any]:
        return dict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class Checkpointer:
    """Locks a run's checkpoints, and saves and loads its state. Without a folder it keeps nothing.

    Attributes:
        saved_step: The step of the newest checkpoint, which may still be on its way to the disk.
    """

    def __init__(self, folder: RunFolder | None, keep: Keep, placement: Placement) -> None:
        self._folder = folder
        self._keep = keep
        self._placement = placement
        self._record = _Record()
        self._state: Mapping[str, Any] = {}
        self._manager: CheckpointManager | None = None
        self.saved_step: int | None = None

    @contextlib.contextmanager
    def opened(self, state: Mapping[str, Any], *, read_only: bool = False) -> Iterator[None]:
        """Takes the folder, unless `read_only`. On leaving, it waits for the last save."""
        self._state = {**state, OWN: {**state[OWN], "ledger": self._record}}
        if self._folder:
            read_only = read_only or not self._placement.is_chief
            directory = self._folder / "checkpoints"
            self._manager = CheckpointManager(directory, self._state, self._keep, read_only)
        with self._manager or contextlib.nullcontext():
            yield

    def is_current(self) -> bool:
        """Whether nobody else has saved or removed a checkpoint since this object last did."""
        return self._ask_chief(lambda manager: manager.latest_step) == self.saved_step

    def open_newest(self) -> Checkpoint | None:
        """The newest sound checkpoint. All peers get the same one."""
        newest = self._manager.open() if self._manager and self._placement.is_chief else None
        self.saved_step = self._ask_chief(lambda _: newest.step if newest else None)
        if self._manager and self.saved_step is not None:
            return newest or self._manager.open(self.saved_step)
        return None

    def open_before(self, step: int) -> Checkpoint | None:
        """The newest checkpoint from before update `step`."""
        found = self._ask_chief(lambda m: max((s for s in m.steps if s < step), default=None))
        return self._manager.open(found) if self._manager and found is not None else None

    def restore(self, checkpoint: Checkpoint, skip: Collection[str] = ()) -> None:
        """Loads the state, but for the keys under `skip`."""
        assert self._manager, "Only a manager opens checkpoints."
        self._manager.restore(checkpoint, skip=skip)
        copies = checkpoint.state_dict(RECORD).get("copies", {})
        self._placement.assign_copies(Inventory(self._state).variables, copies)

    def start_afresh(self) -> None:
        """Has the writers hide an attempt that never saved."""
        if self._manager and self._placement.is_chief:
            self._manager.restore()

    def wait(self) -> None:
        """Returns once the last save is durable."""
        if self._manager:
            self._manager.wait()

    def save(self, step: int, record: dict[str, Any], metrics: Mapping[str, float]) -> None:
        """Starts a save. A step that a signal had saved before its evaluation gets its metrics."""
        if self._manager is None:
            return
        self._record.update(record)
        if self._placement.is_chief and step != self.saved_step:
            self._manager.save(step, metrics)
        elif self._placement.is_chief and metrics:
            self._manager.add_metrics(step, metrics)
        self.saved_step = step

    def _ask_chief(self, find: Callable[[CheckpointManager], int | None]) -> int | None:
        step = find(self._manager) if self._manager and self._placement.is_chief else None
        (step,) = self._placement.highest(-1 if step is None else step)
        return None if step < 0 else step
