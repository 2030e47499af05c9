"""Checkpoints that are complete, survive failures, and are written while training goes on."""

from checkpointing.checkpoint import Checkpoint
from checkpointing.errors import CheckpointError, DamagedError, LockedError, MismatchError
from checkpointing.keep import Keep
from checkpointing.manager import CheckpointManager
from checkpointing.polling import watch
from checkpointing.state.inventory import Inventory
from checkpointing.state.snapshot import Snapshot
from checkpointing.warm import WarmStart, warm_start

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "CheckpointManager",
    "DamagedError",
    "Inventory",
    "Keep",
    "LockedError",
    "MismatchError",
    "Snapshot",
    "WarmStart",
    "warm_start",
    "watch",
]
