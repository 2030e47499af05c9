"""Checkpoints that are complete, survive failures, and are written while training goes on."""

from checkpointing.checkpoint import Checkpoint
from checkpointing.errors import CheckpointError, DamagedError, LockedError, MismatchError
from checkpointing.keep import Keep
from checkpointing.listing import Listed, list_checkpoints
from checkpointing.manager import CheckpointManager
from checkpointing.polling import watch
from checkpointing.warm import WarmStart, warm_start
from checkpointing.weights import average, export

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "CheckpointManager",
    "DamagedError",
    "Keep",
    "Listed",
    "LockedError",
    "MismatchError",
    "WarmStart",
    "average",
    "export",
    "list_checkpoints",
    "warm_start",
    "watch",
]
