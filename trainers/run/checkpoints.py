"""A run's dealings with the checkpoint manager, in one process or in several."""

import collections
import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Protocol

from checkpointing import Checkpoint, CheckpointError, CheckpointManager, Keep
from checkpointing.internal import ENDS_STAGE, accept_new_parts
from trainers.run.folder import RunFolder
from trainers.run.record import OWN, Record


class Peers(Protocol):
    """The processes that run one job together.

    Attributes:
        is_chief: This process writes the run's files.
        has_peers: Other processes run the same loop, and must do everything in step with it.
        is_remote: Steps run on other processes, in no fixed order.
    """

    is_chief: bool
    has_peers: bool
    is_remote: bool

    def highest(self, *values: int) -> tuple[int, ...]:
        """The highest that any peer has of each value. Every peer must call this."""


class _Carrier:
    """Carries a record into a checkpoint. `Record.read` gets it out again."""

    record: Record | None = None

    def state_dict(self) -> dict[str, Any]:
        return self.record.as_plain() if self.record else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class _With(collections.ChainMap):
    """A live mapping with another value under one name. What is assigned goes to that mapping."""

    def __init__(self, mapping: Any, name: str, value: Any) -> None:
        super().__init__({name: value}, mapping)

    def __setitem__(self, key: str, value: Any) -> None:
        self.maps[1][key] = value


class Alone:
    """The `Peers` of a process that has none."""

    is_chief, has_peers, is_remote = True, False, False

    def highest(self, *values: int) -> tuple[int, ...]:
        return values


class Checkpoints:
    """Locks a run's checkpoints, and saves and restores its state. With no folder it keeps nothing.

    Attributes:
        saved_step: The step of the newest checkpoint, which may still be on its way to the disk.
    """

    def __init__(self, folder: RunFolder | None, peers: Peers) -> None:
        self.folder, self._peers = folder, peers
        self._carrier = _Carrier()
        self._manager: CheckpointManager | None = None
        self.saved_step: int | None = None

    @contextlib.contextmanager
    def opened(self, state: Mapping[str, Any], keep: Keep | None) -> Iterator[None]:
        """Takes the lock, or only reads if `keep` is None. Leaving waits for the last save."""
        if self.folder:
            # No copy, as a restore replaces JAX's arrays in the state itself.
            state = _With(state, OWN, _With(state[OWN], "ledger", self._carrier))
            read_only = keep is None or not self._peers.is_chief
            directory = self.folder / "checkpoints"
            self._manager = CheckpointManager(directory, state, keep or Keep(), read_only)
        with self._manager or contextlib.nullcontext():
            yield

    def is_current(self) -> bool:
        """Whether nobody else has saved or removed a checkpoint since this object last did."""
        return self._ask_chief(lambda manager: manager.latest_step) == self.saved_step

    def look_at_newest(self) -> Checkpoint | None:
        """Like `open_newest`, but it reads a sound one's tensors only as they are asked for."""
        if self.folder and self._ask_chief(lambda manager: manager.latest_step) is not None:
            with contextlib.suppress(CheckpointError):
                Record.read(newest := Checkpoint.open(self.folder.address_to_read("checkpoints")))
                return newest
        return self.open_newest()

    def open_newest(self) -> Checkpoint | None:
        """The newest sound checkpoint. All peers get the same one."""
        newest = self._manager.open() if self._manager and self._peers.is_chief else None
        self.saved_step = self._ask_chief(lambda _: newest.step if newest else None)
        if self._manager and self.saved_step is not None:
            return newest or self._manager.open(self.saved_step)
        return None

    def open_before(self, step: int) -> Checkpoint | None:
        """The newest checkpoint from before update `step`."""
        earlier = self._ask_chief(lambda m: max((s for s in m.steps if s < step), default=None))
        return self._manager.open(earlier) if self._manager and earlier is not None else None

    def open_where(self, is_wanted: Callable[[Record], bool]) -> Checkpoint | None:
        """The newest checkpoint with such a record."""

        def find(manager: CheckpointManager) -> int | None:
            address = self.folder.address_to_read("checkpoints") if self.folder else ""
            records = ((x, Record.read(Checkpoint.open(address, x))) for x in manager.steps[::-1])
            return next((step for step, record in records if is_wanted(record)), None)

        step = self._ask_chief(find)
        return self._manager.open(step) if self._manager and step is not None else None

    def open_at(self, step: int) -> Checkpoint | None:
        kept = self._ask_chief(lambda manager: step if step in manager.steps else None)
        return self._manager.open(kept) if self._manager and kept is not None else None

    def keep_as_end_of_stage(self) -> None:
        """Marks the newest checkpoint, so that `Keep` spares it."""
        self.add_metrics({ENDS_STAGE: 1})

    def add_metrics(self, metrics: Mapping[str, float]) -> None:
        """To the newest checkpoint."""
        if self._manager and self._peers.is_chief and self.saved_step is not None:
            self._manager.add_metrics(self.saved_step, metrics)

    def mismatches(self, checkpoint: Checkpoint, skip: Collection[str]) -> list[str]:
        """The keys that would keep `restore` from loading a checkpoint."""
        assert self._manager, "Only a manager opens checkpoints."
        return list(self._manager.mismatches(checkpoint, skip=skip))

    def restore(self, checkpoint: Checkpoint, skip: Collection[str]) -> None:
        """Loads the state, but for the keys under `skip`."""
        assert self._manager, "Only a manager opens checkpoints."
        self._manager.restore(checkpoint, skip=skip)

    def accept_new_parts(self) -> None:
        """Says that a restarted program has all that is in the state now, before it restores."""
        if self._manager:
            accept_new_parts(self._manager)

    def start_afresh(self) -> None:
        """Has the writers hide an attempt that never saved."""
        if self._manager and self._peers.is_chief:
            self._manager.restore()

    def save(self, record: Record, metrics: Mapping[str, float], *, again: bool = False) -> None:
        """Starts a save. A step that is saved already only gets the metrics, unless `again`."""
        assert self._manager, "A run without a folder has nothing to save to."
        self._carrier.record, step = record, record.progress.step
        if self._peers.is_chief and (again or step != self.saved_step):
            self._manager.save(step, metrics)
        elif self._peers.is_chief and metrics:
            self._manager.add_metrics(step, metrics)
        self.saved_step = step

    def wait(self) -> None:
        """Returns once the last save is durable."""
        if self._manager:
            self._manager.wait()

    def _ask_chief(self, find: Callable[[CheckpointManager], int | None]) -> int | None:
        step = find(self._manager) if self._manager and self._peers.is_chief else None
        (step,) = self._peers.highest(-1 if step is None else step)
        return None if step < 0 else step
