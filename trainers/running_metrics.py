"""The metrics of a compiled Keras model, whose `train_step` and `test_step` report running means.

A mean of those would be wrong. As in Keras, they are reset before a pass and read after it.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping

import keras
import numpy as np

from trainers.watch.places import find


class RunningMetrics(Mapping[str, keras.Variable]):
    """Those of the model whose `method` a step is or calls. With no such model, it does nothing.

    As part of a state, it holds the variables that `compile` has added to the model.
    """

    def __init__(self, step: Callable, method: str) -> None:
        self._model = next(_compiled_models(step, method), None)

    def reset(self) -> None:
        if self._model is not None:
            self._model.reset_metrics()

    def correct(self, means: dict[str, float]) -> dict[str, float]:
        """Replaces each mean by the metric of that name, if the step has updated that."""
        for metric in self._model.metrics if self._model is not None else ():
            if any(np.any(variable.numpy()) for variable in metric.variables):
                result = metric.result()
                results = result if isinstance(result, Mapping) else {metric.name: result}
                known = means.keys() & results.keys()
                means = means | {key: float(np.squeeze(results[key])) for key in known}
        return means

    def _variables(self) -> dict[str, keras.Variable]:
        if self._model is None:
            return {}
        tracked = set(map(id, keras.Layer.metrics.fget(self._model)))
        added = [metric for metric in self._model.metrics if id(metric) not in tracked]
        return {f"{m.name}/{i}": v for m in added for i, v in enumerate(m.variables)}

    def __getitem__(self, key: str) -> keras.Variable:
        return self._variables()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._variables())

    def __len__(self) -> int:
        return len(self._variables())


def _compiled_models(step: Callable, method: str) -> Iterator[keras.Model]:
    inner = inspect.unwrap(getattr(step, "func", step))
    found = [inner.__self__] if inspect.ismethod(inner) and inner.__name__ == method else []
    found += [named.get() for named in find(step) if method in named.names]
    return (x for x in found if isinstance(x, keras.Model) and x.compiled)
