"""Checkpoints that are complete, survive failures, and are written while training goes on."""

from checkpointing.errors import CheckpointError, DamagedError, LockedError, MismatchError
from checkpointing.keep import Keep
from checkpointing.manager import CheckpointManager

__all__ = [
    "CheckpointError",
    "CheckpointManager",
    "DamagedError",
    "Keep",
    "LockedError",
    "MismatchError",
]
