"""One validation, as `Model.evaluate` runs it."""

from collections.abc import Iterable
from typing import Any

import keras

from trainers.engine.engine import Block
from trainers.engine.evaluation import EvaluationLoop
from trainers.fitting import keras_internals, overrides
from trainers.fitting.backends import Backend
from trainers.fitting.callbacks import Callbacks
from trainers.fitting.data import Data
from trainers.fitting.epochs import KerasEpochs
from trainers.fitting.steps import Logs
from trainers.run.run import Run


class Validation:
    """Runs a model's `test_step` over the validation data, with the callbacks around it.

    Attributes:
        position: Where the data was after the last whole validation, if there was one.
    """

    def __init__(self, model: keras.Model, data: Data, run: Run, backend: Backend) -> None:
        self._model, self._poll = model, run.poll_signals
        self._step = backend.step(trains=False)
        self.source = KerasEpochs(data, run, backend.placement, beside=run.source)
        if run.source.places:  # Its threads would outlast a validation of only some batches.
            self.source.take_turns()
        self._loop = EvaluationLoop(backend.engine(self._step, data.seed), backend.placement)
        self.position: dict[str, Any] | None = None

    def seek(self, position: dict[str, Any] | None, step: int) -> None:
        self.position = position
        if position is not None:
            self.source.seek(position | {"step": step})

    def run(self, callbacks: Callbacks, revision: int, arguments: dict[str, Any]) -> Logs:
        """The step is traced again for each new `revision` of the model.

        Args:
            arguments: What Keras's `fit` would give `evaluate`, for a model that has its own.
        """
        if not overrides.has_own(self._model, "evaluate"):
            return self._run(callbacks, revision)
        with overrides.standing_in(
            self._model, "evaluate", lambda **_: self._run(callbacks, revision)
        ):
            more = {"callbacks": None, "return_dict": True, "_use_cached_eval_dataset": True}
            return self._model.evaluate(**arguments, **more)

    def _run(self, callbacks: Callbacks, revision: int) -> Logs:
        model, source = self._model, self.source
        model.stop_evaluating = False
        callbacks.call("on_test_begin", {})
        model.reset_metrics()
        source.prepare()
        self._loop.prepare(source, revision)
        if callbacks.want_test_batches:
            latest = self._run_in_groups(callbacks)
        else:
            latest = _last(self._loop.blocks(source, self._poll))
        logs = self._step.final_logs(latest)
        callbacks.call("on_test_end", dict(logs))
        self.position = source.state_dict()
        return logs

    def _run_in_groups(self, callbacks: Callbacks) -> dict[str, float]:
        model, source = self._model, self.source
        while not source.between_epochs:
            self._poll()
            if model.stop_evaluating and source.taken:
                list(map(id, source.take(source.room)))  # The next pass starts after these.
            else:
                callbacks.call("on_test_batch_begin", source.taken, {})
                end = source.taken + model.steps_per_execution
                while source.taken < end and not source.between_epochs:
                    latest = _last(self._loop.next_blocks(source, end - source.taken))
                number = keras_internals.batch_number(source.taken, model.steps_per_execution)
                callbacks.call("on_test_batch_end", number, self._step.batch_logs(latest))
        return latest


def _last(blocks: Iterable[Block]) -> dict[str, float]:
    """The results of the last batch, which are running means."""
    latest = {}
    for _, results in blocks:
        latest = {key: values[-1] for key, values in results.items()}
    return latest
