"""Where batches come from. Each source owns its position in the data.

Importing this package imports no framework. The modules that read data do.
"""

from typing import Any

from trainers.sources.base import Cursor, Listener, OwnRows, Source

__all__ = ["Cursor", "Listener", "Source", "open_source"]


def open_source(
    data: Any, seed: int, listener: Listener, own_rows: OwnRows | None = None
) -> Source:
    """The source for a user's `data` argument. Nothing is read yet."""
    from trainers.sources import arrays, indexed, stream

    if data is None:
        return indexed.EmptySource(listener)
    if isinstance(data, arrays.Arrays):
        return indexed.ArraySource(data, seed, listener, own_rows)
    return stream.StreamSource(data, seed, listener)
