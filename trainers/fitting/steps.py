"""A model's `train_step` or `test_step` as the engine runs it, and the logs that Keras makes."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from trainers.engine.replicas import batch_size, replica_loss
from trainers.fitting import keras_internals

Logs = dict[str, Any]


class Step:
    """The engine carries only scalars. A metric that is none is read from the model instead.

    Attributes:
        function: Takes a batch, and returns the scalars among the method's logs.
    """

    def __init__(self, model: keras.Model, *, trains: bool) -> None:
        self._model = model
        self._not_scalars: list[str] = []
        self._first_rows = tf.Variable([0], trainable=False, dtype=tf.int64, name="first_rows")
        method = model.train_step if trains else model.test_step

        @functools.wraps(method)
        def function(batch: Any) -> Logs:
            batch = tf.nest.map_structure(_unless_optional, batch)
            share = replica_loss(tf.ones(()))  # Keras scales the loss itself.
            if not trains and tf.distribute.get_strategy().num_replicas_in_sync > 1:
                # A replica without rows has borrowed one, which must not be counted twice.
                rows = tf.where(share > 0, tf.int32.max, 0)
                batch = tf.nest.map_structure(lambda x: x[:rows], batch)
            with self._weighing(batch):
                return self._scalars(method(batch), method.__name__)

        self.function: Callable = tf.autograph.experimental.do_not_convert(function)

    def batch_logs(self, scalars: Mapping[str, float]) -> Logs:
        """The logs of a batch, given the results of `function`."""
        metrics = self._metrics() if self._not_scalars else {}
        return dict(sorted({**scalars, **{k: metrics[k] for k in self._not_scalars}}.items()))

    def final_logs(self, scalars: Mapping[str, float]) -> Logs:
        """The logs after the last batch: the model's metrics, if the step returned just those."""
        logs, metrics = self.batch_logs(scalars), self._metrics()
        return metrics if logs.keys() == metrics.keys() else logs

    def _weighing(self, batch: Any) -> contextlib.AbstractContextManager:
        """Makes the loss of each of several outputs average as under Keras.

        Keras weighs a batch by its static size, else by 1, and has traced only the first size as
        static. Our one trace has none, and would let a last batch of one row count in full.
        """

        def weigh(mean: keras.metrics.Mean) -> tf.Tensor:
            rows = tf.cast(batch_size(batch), tf.int64)[None]
            self._first_rows.assign(tf.where(mean.count.value > 0, self._first_rows, rows))
            return tf.where(rows == self._first_rows, rows, 1)[0]

        if tf.distribute.has_strategy() or not keras_internals.traces_first_size(self._model):
            return contextlib.nullcontext()
        return keras_internals.weighing_output_losses(self._model, weigh)

    def _metrics(self) -> Logs:
        return keras_internals.pythonify_logs(self._model.get_metrics_result())

    def _scalars(self, logs: Mapping[str, Any] | None, method: str) -> Logs:
        if not isinstance(logs, Mapping | None):
            raise TypeError(f"{method} returned a {type(logs).__name__}; return a dict of logs.")
        tensors = {key: tf.convert_to_tensor(value) for key, value in _flatten(logs or {})}
        self._not_scalars = [key for key, x in tensors.items() if (x.shape.num_elements() or 1) > 1]
        if self._not_scalars:
            metrics = dict(_flatten(self._model.get_metrics_result()))
            for key in set(self._not_scalars).difference(metrics):
                raise ValueError(
                    f"{method} returned {key!r} of shape {tensors[key].shape}. Return its mean, or "
                    "track it with a metric of the model."
                )
        return {key: value for key, value in tensors.items() if key not in self._not_scalars}


def _unless_optional(part: Any) -> Any:
    """Keras takes an `Optional` in a dataset for an input that is left out."""
    return None if isinstance(part, tf.experimental.Optional) else part


def _flatten(logs: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in logs.items():
        yield from _flatten(value) if isinstance(value, Mapping) else [(key, value)]
