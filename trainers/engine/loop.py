"""Many steps in one compiled call."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from trainers.results import as_tensors, result_keys
from trainers.sources import Cursor, Source

Block = tuple[int, dict[str, list[float]]]
"""A number of consecutive steps, and each key's value at each of them."""


class Loop:
    """Applies a compiled step to the batches at a source's cursor.

    Args:
        begin: Traced before each update, with its number.
    """

    def __init__(self, step: Any, begin: Callable[[tf.Tensor], None]) -> None:
        self._step = step
        self._begin = begin
        self._traced: dict[str, Callable] = {}

    def run(self, source: Source, cursor: Cursor, first: int, count: int) -> Block:
        """Runs `count` updates from number `first` on, or fewer if the epoch ends."""
        if (key := repr(cursor.spec)) not in self._traced:
            self._traced[key] = self._trace(cursor, source.batch_spec())
        span = tf.constant([first, count], tf.int64)
        done, more, value, columns = self._traced[key](cursor.value, span)
        source.advance(done := int(done), value, bool(more))
        return done, {key: column.numpy()[:done].tolist() for key, column in columns.items()}

    def _trace(self, cursor: Cursor, batch_spec: Any) -> Callable:
        step = self._step.get_concrete_function(batch_spec)
        keys = result_keys(step.structured_outputs, "train_step")
        spec, apply = cursor.spec, cursor.apply

        def loop(value: Any, span: tf.Tensor) -> tuple:
            first, count = span[0], tf.cast(span[1], tf.int32)

            def body(done: tf.Tensor, more: tf.Tensor, value: Any, columns: list) -> tuple:
                self._begin(first + tf.cast(done, tf.int64))
                results, value, more = apply(step, value)
                results = as_tensors(results, "train_step")
                columns = [c.write(done, results[k]) for k, c in zip(keys, columns, strict=True)]
                return done + 1, more, value, columns

            # The host adds the values up, and so knows the very step at which one was not finite.
            columns = [tf.TensorArray(tf.float64, count, element_shape=()) for _ in keys]
            scalar, unknown = tf.TensorShape([]), tf.TensorShape(None)
            done, more, value, columns = tf.while_loop(
                lambda done, more, *_: more & (done < count),
                body,
                (0, True, value, columns),
                shape_invariants=(scalar, scalar, spec, [unknown] * len(keys)),
                parallel_iterations=1,
            )
            return done, more, value, {k: c.stack() for k, c in zip(keys, columns, strict=True)}

        function = tf.function(loop, autograph=False)
        return function.get_concrete_function(spec, tf.TensorSpec([2], tf.int64))
