"""Where batches come from. Each source owns its position in the data.

The sources that need TensorFlow are imported on first use, so that `Source` can be had without it.
"""

import importlib
from typing import TYPE_CHECKING, Any

from trainers.sources.base import Cursor, Listener, OwnRows, Source

if TYPE_CHECKING:
    from trainers.sources.arrays import Arrays
    from trainers.sources.observers import Bystanders, Passes

__all__ = ["Arrays", "Bystanders", "Cursor", "Listener", "Passes", "Source", "open_source"]

_MODULES = {"Arrays": "arrays", "Bystanders": "observers", "Passes": "observers"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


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
