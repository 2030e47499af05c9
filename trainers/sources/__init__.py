"""Where batches come from. Each source owns its position in the data.

Importing this package imports no framework. The modules that read data do.
"""

from typing import Any

from trainers import frameworks
from trainers.sources.base import Cursor, Listener, OwnRows, Source

__all__ = ["Cursor", "Listener", "Source", "open_source"]


def open_source(data: Any, seed: int, listener: Listener, workers: Any = None) -> Source:
    """The source for a user's `data` argument. Nothing is read yet.

    Args:
        workers: The `Placement` of the steps, if other processes may share the data.
    """
    from trainers.sources import arrays, batches, indexed, stream

    if data is None:
        return indexed.EmptySource(listener)

    if frameworks.current() != "tensorflow":
        if isinstance(data, arrays.Arrays):
            return indexed.ArraySource(data, seed, listener)
        return stream.StreamSource(data, seed, listener, convert=batches.with_own_arrays)

    from trainers.sources import shards, splitting, tensors

    def open_local(own_rows: OwnRows | None) -> Source:
        if isinstance(data, arrays.Arrays):
            return tensors.TensorSource(data, seed, listener, own_rows)
        return stream.StreamSource(data, seed, listener)

    # One process may go on with a run whose workers had divided the files.
    split = splitting.FileSplit(data) if workers and splitting.reads_files(data) else None
    if split or (workers and workers.has_peers):
        return shards.Shards(open_local, workers, listener, split)
    return open_local(None)
