"""Takes a run back to an earlier checkpoint."""

import os
from typing import Literal

from checkpointing import Checkpoint, CheckpointManager
from trainers.run.folder import RunFolder
from trainers.run.record import Record


def rewind(location: str | os.PathLike[str], step: int | Literal["best"]) -> tuple[int, list[int]]:
    """Makes the run resume from `step`. Returns that step, and the later ones that it set aside."""
    folder = RunFolder(location)
    checkpoint = Checkpoint.open(folder / "checkpoints", step)
    config = Record.read(checkpoint).config
    with CheckpointManager(folder / "checkpoints", {}) as manager:
        before = manager.steps
        chosen = manager.rollback(checkpoint.step)
        folder.record_config(config)
        if later := [each for each in before if each > chosen]:
            folder.append("train.log", f"Rewound from step {later[-1]} to {chosen}.\n".encode())
    return chosen, later
