"""The Keras metrics that a step updates. Their results are running means, not to be averaged again.

As under `model.fit`, they are reset before each pass over the data, and logged as they are.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from trainers.graphs import components, written_variables
from trainers.keras_metrics import CompiledMetrics, metrics_in, results_of
from trainers.outputs import inputs_behind
from trainers.watch.places import find


class RunningMetrics:
    """Finds the metrics that a step updates, and the results that it reads from them.

    A compiled step's graph shows both. Of an eager step, the metrics count that its code can
    reach, and a result counts if it equals one of theirs.

    Args:
        method: "train_step" or "test_step". The step may be, or call, that method of a model.
        others: More objects among which to look for metrics.

    Attributes:
        compiled: The metrics that `compile` has given that model.
    """

    def __init__(self, step: Callable, method: str, others: Callable[[], Iterable] = tuple) -> None:
        self._step, self._others = step, others
        self.compiled = CompiledMetrics(next(_compiled_models(step, method), None))
        self._updated: list[keras.Metric] | None = None
        self._keys: set[str] | None = None
        self._holders: list[Any] = []

    def follow(self, function: Any) -> None:
        """Looks at the concrete function of a step that is about to run. None means eager."""
        values = [place.get() for place in find(self._step)]
        self._holders = [x for x in values if isinstance(x, keras.Metric | keras.Layer)]
        if function is None:
            self._updated = self._keys = None
            return
        graph = function.graph
        written = _handles(written_variables(graph))
        metrics = metrics_in([*self._holders, *self._others()])
        self._updated = [m for m in metrics if written & _handles(v.value for v in m.variables)]
        handles = _handles(v.value for metric in self._updated for v in metric.variables)
        inner = {id(inside) for outside, inside in graph.captures if id(outside) in handles}
        results = inputs_behind(function).items() if inner else ()
        self._keys = {key for key, inputs in results if inputs and inner >= {*map(id, inputs)}}

    def reset(self) -> None:
        self.compiled.reset()
        for metric in metrics_in(self._holders) if self._updated is None else self._updated:
            metric.reset_state()

    def running_keys(self, results: Mapping[str, Sequence[float]]) -> set[str]:
        """Those among the results of the steps that have just run."""
        if self._keys is not None:
            return self._keys
        now = {value for m in metrics_in(self._holders) for value in results_of(m).values()}
        return {key for key, values in results.items() if values[-1] in now}


def _handles(variables: Iterable[tf.Variable]) -> set[int]:
    return {id(copy.handle) for variable in variables for copy in components(variable)}


def _compiled_models(step: Callable, method: str) -> Iterator[keras.Model]:
    inner = inspect.unwrap(getattr(step, "func", step))
    owners = [inner.__self__] if inspect.ismethod(inner) and inner.__name__ == method else []
    owners += [place.get() for place in find(step) if method in place.names]
    return (x for x in owners if isinstance(x, keras.Model) and x.compiled)
