"""Finds and reads Keras's metrics, on any backend."""

from collections.abc import Iterable, Iterator, Mapping

import keras
import numpy as np

from trainers import keras_private


class CompiledMetrics(Mapping[str, keras.Variable]):
    """Those of a compiled model. As part of a state, it holds their variables."""

    def __init__(self, model: keras.Model | None) -> None:
        self.model = model

    def reset(self) -> None:
        if self.model is not None:
            self.model.reset_metrics()

    def correct(self, results: dict[str, float]) -> dict[str, float]:
        """Replaces each result by the metric of that name, which knows of all replicas."""
        for metric in self.model.metrics if self.model is not None else ():
            results = results | {k: v for k, v in results_of(metric).items() if k in results}
        return results

    def _variables(self) -> dict[str, keras.Variable]:
        if self.model is None:
            return {}
        tracked = set(map(id, keras.Layer.metrics.fget(self.model)))
        added = [metric for metric in self.model.metrics if id(metric) not in tracked]
        return {f"{m.name}/{i}": v for m in added for i, v in enumerate(m.variables)}

    def __getitem__(self, key: str) -> keras.Variable:
        return self._variables()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._variables())

    def __len__(self) -> int:
        return len(self._variables())


def metrics_in(values: Iterable) -> list[keras.Metric]:
    """The metrics among these values, and those of the layers among them."""
    metrics: dict[int, keras.Metric] = {}
    for value in values:
        if isinstance(value, keras.Metric | keras.Layer):
            metrics |= {
                id(m): m for m in (value.metrics if isinstance(value, keras.Layer) else [value])
            }
    return list(metrics.values())


def directions(values: Iterable, named: Mapping[str, keras.Metric] | None = None) -> dict[str, str]:
    """For the metrics among `values` and the `named` ones, whether their "min" or "max" is best."""
    values = list(values)
    given = [
        m for x in values if isinstance(x, keras.Model) for m in keras_private.given_metrics(x)
    ]
    by_name = {metric.name: metric for metric in metrics_in(values + given)} | dict(named or {})
    return {name: mode for name, m in by_name.items() if (mode := keras_private.direction_of(m))}


def results_of(metric: keras.Metric) -> dict[str, float]:
    """A metric's single numbers by name. It has none if nothing has updated it."""
    if not any(np.any(variable.numpy()) for variable in metric.variables):
        return {}
    result = metric.result()
    results = result if isinstance(result, Mapping) else {metric.name: result}
    return {name: float(np.squeeze(x)) for name, x in results.items() if np.size(x) == 1}
