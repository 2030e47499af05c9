"""Averages a step's results over a data set."""

import collections
import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from trainers.engine.placement import Placement
from trainers.engine.replicas import batch_size
from trainers.engine.step import compile_step
from trainers.engine.strategies import place
from trainers.results import as_floats, as_tensors
from trainers.running_metrics import RunningMetrics
from trainers.seeding import keeping_generators
from trainers.sources import Passes


@dataclasses.dataclass(frozen=True)
class EvaluationContext:
    """What a Trainer tells the Evaluators that its `evaluate` calls, however they are wrapped.

    Attributes:
        number: How many evaluations the run has had.
        between_batches: May raise, to abandon the evaluation.
        revision: Differs once a Python value has changed that a trace would have fixed.
    """

    mode: str = "graph"
    placement: Placement = dataclasses.field(default_factory=Placement)
    number: int = 0
    between_batches: Callable[[], None] = lambda: None
    revision: int = 0

    @contextlib.contextmanager
    def entered(self, revision: int) -> Iterator[None]:
        token = _context.set(dataclasses.replace(self, revision=revision))
        try:
            yield
        finally:
            _context.reset(token)


_context: contextvars.ContextVar[EvaluationContext] = contextvars.ContextVar("evaluation")
_ALONE = EvaluationContext()


class Evaluator:
    """A callable that runs `step` on every batch of `data`, and returns the averages.

    Under a Trainer it takes the Trainer's mode and strategy. Alone it runs in graph mode.

    Args:
        step: Takes a batch. Returns a dict of scalars, each a mean over that batch, or None.
        data: A finite `tf.data.Dataset`, a re-iterable of batches, or a function that returns one.
        weight: What a batch counts for: a function of the batch, or the key of one of the step's
            results, which is then left out. By default, the batch's size.
        metrics: Keras metrics that `step` updates, in a list or by name. They are reset before the
            first batch and read after the last.
        before: Called first, for instance to clear an RNN's carry.
        strategy: For use without a Trainer.

    Example:
        >>> import tensorflow as tf
        >>> batches = [tf.constant([1.0, 2.0, 3.0]), tf.constant([6.0])]
        >>> Evaluator(lambda batch: {"mean": tf.reduce_mean(batch)}, batches)()
        {'mean': 3.0}
    """

    def __init__(
        self,
        step: Callable,
        data: Any,
        *,
        weight: Callable | str | None = None,
        metrics: Sequence[keras.Metric] | Mapping[str, keras.Metric] | None = None,
        before: Callable[[], object] | None = None,
        strategy: tf.distribute.Strategy | None = None,
    ) -> None:
        if isinstance(metrics, keras.Metric):
            metrics = [metrics]
        self._step = step
        self._passes = Passes(data)
        self._weight = weight
        self._metrics = (
            metrics if isinstance(metrics, Mapping) else {m.name: m for m in metrics or ()}
        )
        self._before = before
        self._placement = strategy and place(strategy, "graph", math.inf)
        self._compiled: dict[tuple[str, Placement], Callable] = {}
        self._revision = 0

    @keeping_generators()
    def __call__(self) -> dict[str, float]:
        now = _context.get(_ALONE)
        placement = self._placement or now.placement
        if now is not _ALONE and now.revision != self._revision:
            self._compiled, self._revision = {}, now.revision
        if (key := (now.mode, placement)) not in self._compiled:
            self._compiled[key] = self._compile(*key)
        if self._before:
            self._before()
        running = RunningMetrics(self._step, "test_step")
        running.reset()
        for metric in self._metrics.values():
            metric.reset_state()

        sums: dict[str, float] = collections.defaultdict(float)
        total, count = 0.0, 0
        # Keras's metrics read, add and assign, so workers would overwrite each other's updates.
        in_turn = bool(self._metrics)
        with self._passes.reading(now.number) as batches:
            for weighted, weight in placement.map(self._compiled[key], batches, in_turn=in_turn):
                now.between_batches()
                total, count = total + float(weight), count + 1
                for name, value in weighted.items():
                    sums[name] += float(value)
        if not count or (sums and not total):
            found = "a total weight of 0" if count else "no batches"
            raise ValueError(f"The Evaluator's data has {found}, so there is nothing to average.")
        means = {name: value / total for name, value in sums.items()}
        return running.correct(means) | self._read_metrics()

    def _compile(self, mode: str, placement: Placement) -> Callable:
        def weighed(batch: Any) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
            results = as_tensors(self._step(batch), "The Evaluator's step")
            weight = tf.cast(self._weigh(batch, results), tf.float64)
            # A replica without examples has a mean of NaN and a weight of 0.
            return {k: tf.math.multiply_no_nan(v, weight) for k, v in results.items()}, weight

        step = compile_step(placement.summed(weighed), mode)
        if mode == "eager" or placement.is_remote or self._passes.spec is None:
            return step
        # One graph for all of the dataset's shapes.
        return step.get_concrete_function(self._passes.spec)  # type: ignore[attr-defined]

    def _weigh(self, batch: Any, results: dict[str, tf.Tensor]) -> Any:
        if not isinstance(self._weight, str):
            return (self._weight or batch_size)(batch)
        if self._weight not in results:
            raise ValueError(f"weight is {self._weight!r}, but the step returns {list(results)}.")
        return results.pop(self._weight)

    def _read_metrics(self) -> dict[str, float]:
        values: dict[str, float] = {}
        for name, metric in self._metrics.items():
            result = metric.result()
            values |= as_floats(result if isinstance(result, Mapping) else {name: result}, name)
        return values
