"""Ready-made hooks. Any callable that takes a `Report` is one too."""

import math
import os
from typing import Any

import keras
import tensorflow as tf

from checkpointing.internal import metric_mode
from trainers.report import Report, direction


class _Plateau:
    """Counts how often in a row a metric has failed to improve."""

    def __init__(self, metric: str, patience: int, mode: str | None, min_delta: float) -> None:
        if mode not in ("min", "max", None):
            raise ValueError(f'mode is {mode!r}; use "min" or "max".')
        if patience < 0:
            raise ValueError(f"patience is {patience}; give a number of evaluations, 0 or more.")
        self._metric = metric
        self._patience = patience
        self._mode = mode
        self._min_delta = abs(min_delta)
        self._lowest = math.inf
        self._waited = 0

    def state_dict(self) -> dict[str, Any]:
        return {"lowest": self._lowest, "waited": self._waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._lowest, self._waited = state["lowest"], state["waited"]

    def _patience_runs_out(self, report: Report) -> bool:
        value = report.metric(self._metric)
        if value is None or report.provisional:
            return False
        if self._mode is None:
            self._mode = metric_mode(self._metric, direction(self._metric, report._directions()))
        loss = value if self._mode == "min" else -value
        if loss < self._lowest - self._min_delta:
            self._lowest, self._waited = loss, 0
            return False
        self._waited += 1
        if self._waited < self._patience:
            return False
        self._waited = 0
        return True


class EarlyStopping(_Plateau):
    """Stops the run when `metric` has not improved for `patience` evaluations in a row.

    `mode` says whether its "min" or its "max" is best. By default that follows from the Keras
    metric of that name, or else from the name, as for `Keep`.
    """

    def __init__(
        self, metric: str, patience: int, mode: str | None = None, *, min_delta: float = 0.0
    ) -> None:
        super().__init__(metric, patience, mode, min_delta)

    def __call__(self, report: Report) -> None:
        if self._patience_runs_out(report):
            report.stop()


class ReduceLROnPlateau(_Plateau):
    """Multiplies the rate by `factor` each time `metric` stalls for `patience` evaluations.

    The optimizer must be in the Trainer's state, where its rate is saved. The rate from here on
    is logged as `learning_rate` whenever the metric is.
    """

    def __init__(
        self,
        optimizer: keras.Optimizer,
        metric: str,
        factor: float,
        patience: int,
        mode: str | None = None,
        *,
        min_delta: float = 0.0,
        min_rate: float = 0.0,
    ) -> None:
        super().__init__(metric, patience, mode, min_delta)
        if not 0 < factor < 1:
            raise ValueError(f"factor is {factor}; give a number between 0 and 1.")
        if not isinstance(optimizer.learning_rate, keras.Variable):
            raise ValueError("This optimizer's rate follows a schedule; give it a plain number.")
        self._optimizer = optimizer
        self._factor = factor
        self._min_rate = min_rate

    def __call__(self, report: Report) -> None:
        rate = self._optimizer.learning_rate
        if self._patience_runs_out(report) and float(rate) > self._min_rate:
            rate.assign(max(float(rate) * self._factor, self._min_rate))
        if report.metric(self._metric) is not None:
            writer = report.writer if report.eval is None else report.eval_writer
            writer.scalar("learning_rate", float(rate))


class WeightHistograms:
    """Logs each weight's histogram at the logged or evaluated steps that `every` divides."""

    def __init__(self, model: keras.Layer | tf.Module, *, every: int = 1) -> None:
        if every < 1:
            raise ValueError(f"every is {every}; give a number of steps, 1 or more.")
        self._model = model
        self._every = every

    def __call__(self, report: Report) -> None:
        if report.step % self._every == 0:
            report.writer.weights(self._model)


class ProfilerWindow:
    """Records a TensorFlow profile into the run's `profile/` folder.

    Hooks run at log and evaluation steps, so the window reaches from the first of those at or
    after `start` to the first at or after `stop`.
    """

    def __init__(self, start: int, stop: int) -> None:
        if not 0 <= start < stop:
            raise ValueError(f"The window is steps {start} to {stop}; start must be below stop.")
        self._start, self._stop = start, stop
        self._recording = False

    def __call__(self, report: Report) -> None:
        if report.step >= self._stop:
            self.close()
        elif report.step >= self._start and not (self._recording or report.provisional):
            if report.logdir is None or "://" in report.logdir:
                raise ValueError("A profile needs a local folder as the run's logdir.")
            tf.profiler.experimental.start(os.path.join(report.logdir, "profile"))
            self._recording = True

    def close(self) -> None:
        """Writes the profile, if one is being recorded."""
        if self._recording:
            self._recording = False
            tf.profiler.experimental.stop()
