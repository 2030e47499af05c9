"""Averages a step's results over a data set."""

import collections
import contextlib
import contextvars
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from trainers.checks import machine
from trainers.engine.blocks import Block
from trainers.engine.evaluation import EvaluationLoop
from trainers.engine.placement import Placement
from trainers.engine.replicas import batch_size
from trainers.engine.step import as_tensors, as_unary
from trainers.engine.strategies import place
from trainers.engine.tensorflow import TensorFlowEngine
from trainers.keras_metrics import directions
from trainers.results import as_floats
from trainers.running_metrics import RunningMetrics
from trainers.seeding import keeping_generators
from trainers.sources.observers import Passes
from trainers.sources.peers import differ
from trainers.sources.shards import JoinedPass
from trainers.watch.description import Parts
from trainers.watch.places import find

_WEIGHT = "(weight)"
_NOTHING = "so there is nothing to average"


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
        machine.require_tensorflow_backend("An Evaluator")
        if isinstance(metrics, keras.Metric):
            metrics = [metrics]
        self._step, self._unary = step, as_unary(step)
        self._passes = Passes(data)
        self._weight = weight
        self._metrics = (
            metrics if isinstance(metrics, Mapping) else {m.name: m for m in metrics or ()}
        )
        self._before = before
        self._placement = strategy and place(strategy, "graph", math.inf)
        self._loops: dict[tuple[str, Placement], tuple[EvaluationLoop, RunningMetrics]] = {}
        self._revision = 0

    @keeping_generators()
    def __call__(self) -> dict[str, float]:
        now = _context.get(_ALONE)
        placement = self._placement or now.placement
        self._revision = self._revision if now is _ALONE else now.revision
        if (now.mode, placement) not in self._loops:
            engine = TensorFlowEngine(placement.summed(self._weighed), now.mode, placement)
            running = RunningMetrics(self._step, "test_step")
            self._loops[now.mode, placement] = EvaluationLoop(engine, placement), running
        loop, running = self._loops[now.mode, placement]
        if self._before:
            self._before()

        with self._passes.reading(now.number) as own:
            if own.between_epochs:
                raise ValueError(f"The Evaluator's data has no batches, {_NOTHING}.")
            is_shard = placement.has_peers and differ(placement, own.peek())
            source = JoinedPass(own, placement) if is_shard else own
            if loop.prepare(source, self._revision):
                assert isinstance(loop.engine, TensorFlowEngine)
                running.follow(loop.engine.function)
            running.reset()
            for metric in self._metrics.values():
                metric.reset_state()
            # Keras's metrics read, add and assign, so workers would overwrite each other's updates.
            size = 1 if self._metrics and placement.is_remote else None
            means = _average(loop.blocks(source, now.between_batches, size), running)
        return running.compiled.correct(means) | self._read_metrics()

    def _users_parts(self) -> dict[str, Any]:
        """For the Watch, which does not look into Stepkeeper's own objects."""
        return {"step": self._step, "weight": self._weight, "before": self._before}

    def _described(self) -> Parts:
        """For the description of a run."""
        more = {"data": self._passes.data, "metrics": self._metrics}
        return Parts("an Evaluator", self._users_parts() | more)

    def _directions(self) -> dict[str, str]:
        """Whether the "min" or the "max" of each of its Keras metrics is best."""
        return directions((place.get() for place in find(self._step)), self._metrics)

    def _weighed(self, batch: Any) -> dict[str, tf.Tensor]:
        """The step's results, each times the weight of the batch, and that weight."""
        results = as_tensors(self._unary(batch), "The Evaluator's step")
        if not isinstance(self._weight, str):
            weight = tf.cast((self._weight or batch_size)(batch), tf.float64)
        elif self._weight in results:
            weight = results.pop(self._weight)
        else:
            raise ValueError(f"weight is {self._weight!r}, but the step returns {list(results)}.")
        # A replica without examples has a mean of NaN and a weight of 0.
        weighted = {key: tf.math.multiply_no_nan(value, weight) for key, value in results.items()}
        return weighted | {_WEIGHT: weight}

    def _read_metrics(self) -> dict[str, float]:
        values: dict[str, float] = {}
        for name, metric in self._metrics.items():
            result = metric.result()
            values |= as_floats(result if isinstance(result, Mapping) else {name: result}, name)
        return values


def _average(blocks: Iterable[Block], running: RunningMetrics) -> dict[str, float]:
    """The weighted mean of each result, or the last value of one that is a running mean."""
    sums: dict[str, float] = collections.defaultdict(float)
    latest: dict[str, list[float]] = {}
    averaged: set[str] = set()
    for _, results in blocks:
        for name, values in results.items():
            sums[name] = functools.reduce(operator.add, values, sums[name])
        if weight := results[_WEIGHT][-1]:
            latest = {name: [values[-1] / weight] for name, values in results.items()}
            averaged |= latest.keys() - running.running_keys(latest)
    total = sums.pop(_WEIGHT)
    if sums and not total:
        raise ValueError(f"The Evaluator's data has a total weight of 0, {_NOTHING}.")
    means = {name: value / total for name, value in sums.items()}
    return means | {name: latest[name][0] for name in (sums.keys() & latest.keys()) - averaged}
