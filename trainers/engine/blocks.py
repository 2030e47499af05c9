"""Many steps in one compiled call."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from trainers.engine.engine import Block
from trainers.engine.step import as_tensors
from trainers.results import result_keys
from trainers.sources import Cursor, Source
from trainers.tf_internals import call_unchecked, ops_are_deterministic

_XLA_STEPS = 256  # XLA needs a fixed size for the results. Any other would compile again.


class CompiledLoop:
    """Applies a compiled step to the batches at a source's cursor.

    Args:
        begin: Traced before each update, with its number.
        xla: Compile the whole loop with XLA, where the cursor allows that.
    """

    def __init__(self, step: Any, begin: Callable[[tf.Tensor], None], xla: bool = False) -> None:
        self._step = step
        self._begin = begin
        self._xla = xla
        self._traced: list[tuple[Any, Callable, list[str]]] = []

    def run(self, source: Source, cursor: Cursor, first: int, count: int) -> Block:
        """Runs `count` updates from number `first` on, or fewer if the cursor has no more."""
        xla = self._xla and cursor.limit is not None
        count = min(count, cursor.limit or count, _XLA_STEPS if xla else count)
        # With op determinism on, TensorFlow refuses to read the clock.
        timed = cursor.may_wait and not ops_are_deterministic()
        known = next((entry for entry in self._traced if entry[0] == (cursor.spec, timed)), None)
        _, loop, keys = entry = known or self._trace(cursor, source.batch_spec(), xla, timed)
        span = tf.constant(np.array([first, count], np.int64))
        try:
            done, more, value, results = call_unchecked(loop, (cursor.value, span, cursor.tables))
        except tf.errors.InvalidArgumentError as error:
            if known or not xla or "compile-time constant" not in error.message:
                raise
            # The step takes a shape from its batch's values, so XLA must compile it by itself.
            self._xla = False
            return self.run(source, cursor, first, count)
        if not known:
            self._traced.append(entry)
        source.advance(done := int(done.numpy()), value, bool(more.numpy()))
        columns = results.numpy()[:done].T.tolist()
        if cursor.may_wait:
            source.waited += sum(columns.pop()) if timed else np.nan
        return done, dict(zip(keys, columns, strict=True))

    def _trace(
        self, cursor: Cursor, batch_spec: Any, xla: bool, timed: bool
    ) -> tuple[Any, Callable, list[str]]:
        step = self._step.get_concrete_function(batch_spec)
        keys = result_keys(step.structured_outputs, "train_step")
        spec, apply = cursor.spec, cursor.apply

        def loop(value: Any, span: tf.Tensor, *tables: Sequence) -> tuple:
            first, count = span[0], tf.cast(span[1], tf.int32)

            def body(done: tf.Tensor, more: tf.Tensor, value: Any, rows: tf.TensorArray) -> tuple:
                self._begin(first + tf.cast(done, tf.int64))
                results, value, more = apply(step, value, tables)
                waited = [_seconds_between(tf.nest.flatten(results), more)] if timed else []
                results = as_tensors(results, "train_step")
                row = tf.convert_to_tensor([*(results[key] for key in keys), *waited], tf.float64)
                return done + 1, more, value, rows.write(done, row)

            # The host adds the values up, and so knows the very step at which one was not finite.
            size = _XLA_STEPS if xla else count
            rows = tf.TensorArray(tf.float64, size, element_shape=[len(keys) + timed])
            scalar = tf.TensorShape([])
            done, more, value, rows = tf.while_loop(
                lambda done, more, *_: more & (done < count),
                body,
                (0, True, value, rows),
                shape_invariants=(scalar, scalar, spec, tf.TensorShape(None)),
                parallel_iterations=1,
            )
            return done, more, value, rows.stack()

        function = tf.function(loop, autograph=False, jit_compile=xla)
        tables = map(tf.TensorSpec.from_tensor, cursor.tables)
        return (
            (spec, timed),
            function.get_concrete_function(spec, tf.TensorSpec([2], tf.int64), *tables),
            keys,
        )


def _seconds_between(results: list[Any], more: tf.Tensor) -> tf.Tensor:
    """The time from the end of the step that gives these results until the next batch is there."""
    with tf.control_dependencies([x for x in results if tf.is_tensor(x)]):
        stepped = tf.timestamp()
    with tf.control_dependencies([stepped, more]):
        return tf.timestamp() - stepped
