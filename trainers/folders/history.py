"""What a run's folder says of its past: its attempts, its allowed changes and its exactness."""

import dataclasses
import os
from typing import Self

from checkpointing import Checkpoint, CheckpointError
from checkpointing.internal import despite_pruning
from trainers.run.attempts import Attempt, read_attempts
from trainers.run.folder import Origin, RunFolder
from trainers.run.record import Record


@dataclasses.dataclass(frozen=True)
class History:
    """It is read without a lock, so the run may be training.

    Attributes:
        record: That of the newest checkpoint, if a run has saved one.
    """

    attempts: list[Attempt]
    record: Record | None
    origin: Origin | None

    @classmethod
    def read(cls, location: str | os.PathLike[str]) -> Self:
        folder = RunFolder(location)
        address = folder.address_to_read("checkpoints")
        try:
            record = despite_pruning(lambda: Record.read(Checkpoint.open(address)))()
        except CheckpointError:
            record = None
        return cls(read_attempts(folder), record, folder.origin())

    @property
    def changes(self) -> list[tuple[int, str]]:
        """What the run has changed on its way, each with the last step before that."""
        if self.record is None:
            return []
        changes = []
        for edit in self.record.edits:
            new = (f"{key} was set to {_shown(value)}" for key, value in edit.new.items())
            phrases = edit.other.split("; ") if edit.other else list(new)[:8]
            changes += [(edit.step, phrase) for phrase in phrases]
        # What was allowed at the newest checkpoint is in no record yet.
        allowed = (entry for attempt in self.attempts for entry in attempt.allowed)
        latest = [entry for entry in allowed if entry["step"] == self.record.progress.step]
        changes += [(entry["step"], phrase) for entry in latest for phrase in entry["changes"]]
        return list(dict.fromkeys(changes))


def _shown(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else repr(value)
