"""One validation, as `Model.evaluate` runs it."""

import time
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from trainers.engine.engine import Engine
from trainers.engine.placement import Placement
from trainers.engine.randomness import Randomness
from trainers.fitting.callbacks import Callbacks
from trainers.fitting.data import Data
from trainers.fitting.epochs import KerasEpochs
from trainers.fitting.steps import Logs, Step
from trainers.schedule import Clock
from trainers.sources import Listener


class Validation:
    """Runs a model's `test_step` over the validation data, many batches in one call.

    Attributes:
        position: Where the data was after the last whole validation, if there was one.
    """

    def __init__(
        self,
        model: keras.Model,
        data: Data,
        mode: str,
        strategy: tf.distribute.Strategy | None,
        placement: Placement,
        listener: Listener,
        training: KerasEpochs,
    ) -> None:
        self._model = model
        self._step = Step(model, trains=False)
        self.source: Any = KerasEpochs(data, listener, placement.own_rows, beside=training)
        randomness = Randomness(data.seed, strategy)
        self._engine = Engine(self._step.function, mode, placement, randomness, [])
        self._revision: int | None = None
        self._placement = placement
        self._clock = Clock()
        self.position: dict[str, Any] | None = None

    def seek(self, position: dict[str, Any] | None, step: int) -> None:
        self.position = position
        if position is not None:
            self.source.seek(position | {"step": step})

    def run(self, callbacks: Callbacks, between_batches: Callable[[], None], revision: int) -> Logs:
        """The step is traced again for each new `revision` of the model."""
        model, source = self._model, self.source
        model.stop_evaluating = False
        callbacks.call("on_test_begin", {})
        model.reset_metrics()
        source.prepare()
        if self._engine.is_compiled and revision != self._revision:
            self._engine.reset()
            self._engine.trace(source.batch_spec())
            self._revision = revision
        while not source.between_epochs:
            between_batches()
            if not callbacks.want_test_batches:
                latest = self._run_batches(self._clock.loop_length)
            elif model.stop_evaluating and source.taken:
                self._skip_the_rest()
            else:
                callbacks.call("on_test_batch_begin", source.taken, {})
                latest = self._run_batches(model.steps_per_execution)
                callbacks.call("on_test_batch_end", source.taken - 1, self._step.batch_logs(latest))
        logs = self._step.final_logs(latest)
        callbacks.call("on_test_end", dict(logs))
        self.position = source.state_dict()
        return logs

    def _run_batches(self, count: int) -> dict[str, float]:
        """Returns the results of the last."""
        source, started = self.source, time.perf_counter()
        blocks = list(self._engine.run(source, source.taken + 1, min(count, source.room)))
        source.count(done := sum(steps for steps, _ in blocks))
        self._clock.record_loop(done, time.perf_counter() - started)
        self._clock.limit_loop(-self._placement.highest(-self._clock.loop_length)[0])
        return {key: values[-1] for key, values in blocks[-1][1].items()}

    def _skip_the_rest(self) -> None:
        self.source.count(sum(1 for _ in self.source.take(self.source.room)))
