"""What `trainers` may use of this package beyond its documented API. It can change at any time."""

from checkpointing.catalog import PrunedError, despite_pruning
from checkpointing.checkpoint import documents
from checkpointing.format.keys import join as join_key
from checkpointing.keep import ENDS_STAGE, NEEDS_STEP, metric_mode, mode_by_name
from checkpointing.listing import recorded_ranking
from checkpointing.manager import accept_new_parts
from checkpointing.state.copies import differing_objects, digest_objects, load_objects
from checkpointing.state.inventory import Inventory
from checkpointing.state.kinds import is_state
from checkpointing.state.packing import pack, unpack
from checkpointing.state.python import Entry
from checkpointing.state.snapshot import Snapshot, is_plain

__all__ = [
    "ENDS_STAGE",
    "NEEDS_STEP",
    "Entry",
    "Inventory",
    "PrunedError",
    "Snapshot",
    "accept_new_parts",
    "despite_pruning",
    "differing_objects",
    "digest_objects",
    "documents",
    "is_plain",
    "is_state",
    "join_key",
    "load_objects",
    "metric_mode",
    "mode_by_name",
    "pack",
    "recorded_ranking",
    "unpack",
]
