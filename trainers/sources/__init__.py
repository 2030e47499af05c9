"""Where batches come from. Each source owns its position in the data."""

from typing import Any

from trainers.sources.base import Cursor, Listener, Source
from trainers.sources.replay import ReplaySource

__all__ = ["Cursor", "Listener", "Source", "open_source"]


def open_source(data: Any, seed: int, listener: Listener) -> Source:
    """The source for a user's `data` argument. Nothing is read yet."""
    return ReplaySource(data, seed, listener)
