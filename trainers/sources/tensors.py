"""`Arrays` for TensorFlow's compiled loop."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from trainers.sources.base import Cursor
from trainers.sources.indexed import ArraySource


class TensorSource(ArraySource):
    """Gives a window as a cursor."""

    def cursor(self, count: int) -> Cursor | None:
        if not (window := self.window(count)):
            return None
        tables, spec = [tf.constant(window.rows), *window.columns], tf.TensorSpec([], tf.int64)
        return Cursor(self._start, spec, self._gather, tables, window.length)

    @functools.cached_property
    def _start(self) -> tf.Tensor:
        return tf.constant(0, tf.int64)

    def _gather(self, step: Callable, index: tf.Tensor, tables: Sequence) -> tuple:
        order, *columns = tables
        rows = tf.gather(order, index)
        parts = [tf.gather(column, rows) for column in columns]
        with tf.init_scope():
            first_row = self._table.read(np.arange(1))
        return step(self._table.pack([*map(_from_words, parts, first_row)])), index + 1, True

    def _gatherable(self, columns: list[tf.Tensor]) -> list[tf.Tensor]:
        return [*map(_as_words, columns)] if _has_gpu() else columns

    def _for_device(self) -> list[tf.Tensor]:
        try:
            return [tf.identity(column) for column in self._gatherable(self._table.whole())]
        except (tf.errors.ResourceExhaustedError, tf.errors.InternalError):  # The device is full.
            return []


def _has_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


def _as_words(column: tf.Tensor) -> tf.Tensor:
    """Packs a column of integers into rows of int64, padded with zeros.

    A GPU has no kernel that gathers small or unsigned integers, and TensorFlow keeps int32 on the
    host. Either way, each step would copy the whole table from one device to the other.
    """
    if not column.dtype.is_integer or column.dtype == tf.int64 or not column.shape.num_elements():
        return column
    rows = np.asarray(column).reshape(len(column), -1).view(np.uint8)
    return tf.constant(np.pad(rows, [(0, 0), (0, -rows.shape[1] % 8)]).view(np.int64))


def _from_words(rows: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """The inverse of `_as_words`, for some rows of the column."""
    if rows.dtype == like.dtype:
        return rows
    count, shape = rows.shape[0], like.shape[1:]
    values = tf.reshape(tf.bitcast(rows, like.dtype), [count, -1])
    return tf.reshape(values[:, : shape.num_elements()], [count, *shape])
