"""Where batches come from. Each source owns its position in the data."""

from typing import Any

from trainers.sources.arrays import Arrays
from trainers.sources.base import Cursor, Listener, Source
from trainers.sources.indexed import ArraySource, EmptySource, OwnRows
from trainers.sources.observers import Bystanders, Passes
from trainers.sources.stream import StreamSource

__all__ = ["Arrays", "Bystanders", "Cursor", "Listener", "Passes", "Source", "open_source"]


def open_source(
    data: Any, seed: int, listener: Listener, own_rows: OwnRows | None = None
) -> Source:
    """The source for a user's `data` argument. Nothing is read yet."""
    if data is None:
        return EmptySource(listener)
    if isinstance(data, Arrays):
        return ArraySource(data, seed, listener, own_rows)
    return StreamSource(data, seed, listener)
