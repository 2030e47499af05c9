"""Checkpoints that are complete, survive failures, and are written while training goes on."""

from checkpointing.errors import CheckpointError, DamagedError, LockedError, MismatchError
from checkpointing.keep import Keep
from checkpointing.manager import CheckpointManager
from checkpointing.polling import watch
from checkpointing.warm import WarmStart, warm_start

__all__ = [
    "CheckpointError",
    "CheckpointManager",
    "DamagedError",
    "Keep",
    "LockedError",
    "MismatchError",
    "WarmStart",
    "warm_start",
    "watch",
]
