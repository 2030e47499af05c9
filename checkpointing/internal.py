"""What `trainers` may use of this package beyond its documented API. It can change at any time."""

from checkpointing.catalog import PrunedError, despite_pruning
from checkpointing.checkpoint import documents
from checkpointing.keep import ENDS_STAGE, metric_mode, mode_by_name
from checkpointing.listing import recorded_ranking
from checkpointing.state.inventory import Inventory
from checkpointing.state.packing import pack, unpack
from checkpointing.state.snapshot import Snapshot, is_plain

__all__ = [
    "ENDS_STAGE",
    "Inventory",
    "PrunedError",
    "Snapshot",
    "despite_pruning",
    "documents",
    "is_plain",
    "metric_mode",
    "mode_by_name",
    "pack",
    "recorded_ranking",
    "unpack",
]
