"""Reads how the checkpoints in a folder were ranked when they were saved."""

import contextlib

from checkpointing import catalog
from checkpointing.errors import CheckpointError
from checkpointing.stores import Location, open_store


def recorded_ranking(directory: Location) -> dict[str, str] | None:
    """The `metric` and `mode` that the newest checkpoint records, if there is a readable one."""
    with contextlib.suppress(CheckpointError, OSError):
        if steps := (store := open_store(directory)).steps():
            return catalog.read_manifest(store, steps[-1]).meant_ranking
    return None
