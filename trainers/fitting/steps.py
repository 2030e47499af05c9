"""A model's `train_step` or `test_step` as the engine runs it, and the logs that Keras makes."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras

from trainers.fitting import keras_internals
from trainers.variables import count_of

Logs = dict[str, Any]


class Step:
    """The engine carries only scalars. A metric that is none is read from the model instead.

    Args:
        call: Takes a batch, and returns the method's logs.

    Attributes:
        function: Takes a batch, and returns the scalars among those.
    """

    def __init__(self, model: keras.Model, method: Callable, call: Callable) -> None:
        self._model = model
        self._not_scalars: list[str] = []

        @functools.wraps(method)
        def function(batch: Any) -> Logs:
            return self._scalars(call(batch), method.__name__)

        self.function: Callable = function

    def batch_logs(self, scalars: Mapping[str, float]) -> Logs:
        """The logs of a batch, given the results of `function`."""
        metrics = self._metrics() if self._not_scalars else {}
        return dict(sorted({**scalars, **{k: metrics[k] for k in self._not_scalars}}.items()))

    def final_logs(self, scalars: Mapping[str, float]) -> Logs:
        """The logs after the last batch: the model's metrics, if the step returned just those."""
        logs, metrics = self.batch_logs(scalars), self._metrics()
        return metrics if logs.keys() == metrics.keys() else logs

    def _metrics(self) -> Logs:
        return keras_internals.pythonify_logs(self._model.get_metrics_result())

    def _scalars(self, logs: Mapping[str, Any] | None, method: str) -> Logs:
        if not isinstance(logs, Mapping | None):
            raise TypeError(f"{method} returned a {type(logs).__name__}; return a dict of logs.")
        tensors = {key: keras.ops.convert_to_tensor(value) for key, value in _flatten(logs or {})}
        self._not_scalars = [key for key, x in tensors.items() if count_of(x) > 1]
        if self._not_scalars:
            metrics = dict(_flatten(self._model.get_metrics_result()))
            for key in set(self._not_scalars).difference(metrics):
                raise ValueError(
                    f"{method} returned {key!r} of shape {tuple(tensors[key].shape)}. Return its "
                    "mean, or track it with a metric of the model."
                )
        return {key: value for key, value in tensors.items() if key not in self._not_scalars}


def _flatten(logs: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in logs.items():
        yield from _flatten(value) if isinstance(value, Mapping) else [(key, value)]
