"""What the workers of a job tell each other of their batches."""

from typing import Any, Protocol

import tensorflow as tf

from trainers.errors import TrainingError
from trainers.sources.base import OwnRows
from trainers.sources.batches import fingerprint


class Workers(Protocol):
    """The processes that read the data. Each must make the same calls in the same order."""

    has_peers: bool
    own_rows: OwnRows | None

    @property
    def rank(self) -> int: ...
    def highest(self, *values: int) -> tuple[int, ...]: ...
    def exchange(self, value: Any) -> list[Any]: ...


def differ(workers: Workers, batch: Any) -> bool:
    return len(set(workers.exchange(fingerprint(batch)))) > 1


def joined(workers: Workers, batch: Any, like: Any) -> Any:
    """The batches of all workers as one. A worker that has run out gives None."""
    own = () if batch is None else tf.nest.flatten(batch, expand_composites=True)
    everyones = workers.exchange([None if x is None else x.numpy() for x in own])
    parts = (
        [None if array is None else tf.constant(array) for array in arrays]
        for arrays in everyones
        if arrays
    )
    batches = [tf.nest.pack_sequence_as(like, x, expand_composites=True) for x in parts]
    try:
        return tf.nest.map_structure(_concat, *batches)
    except tf.errors.InvalidArgumentError:
        raise TrainingError(
            "The workers' batches differ in more than their number of rows.",
            "Pad them to one shape, or make them ragged.",
        ) from None


def _concat(*parts: Any) -> Any:
    if isinstance(parts[0], tf.SparseTensor):
        return tf.sparse.concat(0, list(parts))
    return parts[0] if parts[0] is None or parts[0].shape.rank == 0 else tf.concat(parts, 0)
