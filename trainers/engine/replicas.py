"""Splits a global batch between replicas, and scales each one's loss by its share."""

import contextlib
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from trainers.errors import TrainingError
from trainers.tf_internals import intercepting_ops, is_taping


class _Replica(threading.local):
    share: tf.Tensor | None = None
    scaled = False


_replica = _Replica()  # A strategy runs each replica's code on a thread of its own.


def replica_loss(loss: tf.Tensor) -> tf.Tensor:
    """Scales the mean loss of a replica's examples for differentiation.

    Gradients are summed over replicas. With this scale their sum is the gradient of the mean over
    the global batch, however unevenly that was split. On one device it returns `loss`.

        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(per_example_loss)
            scaled = replica_loss(loss)
        optimizer.apply(tape.gradient(scaled, weights), weights)
        return {"loss": loss}
    """
    if _replica.share is None:
        return loss
    _replica.scaled = True
    return loss * tf.cast(_replica.share, loss.dtype)


@contextlib.contextmanager
def sharing(share: tf.Tensor, replicas: int) -> Iterator[None]:
    """Tells `replica_loss` which fraction of the global batch this thread's replica has.

    Raises:
        TrainingError: The code inside differentiates a mean, and does not scale it.
    """
    _replica.share, _replica.scaled = share, replicas == 1
    means: list[str] = []

    def see(op_type: str, inputs: Sequence, outputs: Sequence, attrs: Any) -> None:
        is_arithmetic = op_type in ("Mean", "Mul", "RealDiv", "DivNoNan")
        if is_arithmetic and not _replica.scaled and is_taping() and outputs[0].shape.rank == 0:
            _replica.scaled = op_type != "Mean" and _scales(inputs, replicas)
            means.extend([op_type] * (op_type != "Mul"))

    try:
        with intercepting_ops(see):
            yield
    finally:
        _replica.share = None
    if means and not _replica.scaled:
        raise TrainingError(
            f"train_step differentiates a mean over each replica's rows, so its gradients are "
            f"summed over {replicas} replicas instead of averaged.",
            "Differentiate trainers.replica_loss(loss).",
        )


def _scales(operands: Sequence, replicas: int) -> bool:
    """Whether a constant factor or divisor stands for the replicas, or for a global batch."""
    values = [abs(float(x)) for x in map(tf.get_static_value, operands) if x is not None and x]
    counts = [max(value, 1 / value) / replicas for value in values if math.isfinite(value)]
    return any(abs(count - max(round(count), 1)) < 1e-6 * count for count in counts)


def batch_size(batch: Any) -> tf.Tensor:
    """The length of the batch's first tensor that has one, else 1."""
    for leaf in filter(_has_rows, tf.nest.flatten(batch)):
        return leaf.nrows(tf.int32) if isinstance(leaf, tf.RaggedTensor) else tf.shape(leaf)[0]
    return tf.constant(1)


def first_row(replica: Any, replicas: int, size: Any) -> Any:
    """Where a replica's rows start in a global batch of `size`."""
    return (replica * size + replicas - 1) // replicas


def shard(batch: Any, *, allow_empty: bool) -> tuple[Any, tf.Tensor]:
    """The calling replica's rows of a global batch, and their fraction of it.

    A batch may have fewer rows than there are replicas. Unless `allow_empty`, a replica without
    any borrows one at a share of 0, since batch normalization would learn NaN from nothing.
    """
    replica = tf.distribute.get_replica_context()
    index, count = tf.cast(replica.replica_id_in_sync_group, tf.int32), replica.num_replicas_in_sync
    size = batch_size(batch)
    start, stop = (first_row(i, count, size) for i in (index, index + 1))
    share = tf.cast(stop - start, tf.float64) / tf.cast(size, tf.float64)
    if not allow_empty:
        start = tf.minimum(start, stop - 1)
    return tf.nest.map_structure(lambda x: x[start:stop] if _has_rows(x) else x, batch), share


def _has_rows(leaf: Any) -> bool:
    return tf.is_tensor(leaf) and leaf.shape.rank != 0
