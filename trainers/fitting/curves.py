"""What `fit` shows in TensorBoard besides the step's logs."""

import functools
from collections.abc import Mapping
from typing import Any

import keras

from checkpointing.internal import Inventory
from summaries import SummaryWriter
from trainers.fitting import keras_internals
from trainers.fitting.steps import Logs
from trainers.watch.digests import as_numpy


def numbers(logs: Logs) -> dict[str, float]:
    """The logs that are single numbers. Callbacks may have added anything."""
    return {k: v for k, v in keras_internals.pythonify_logs(logs).items() if isinstance(v, float)}


class Curves:
    """Writes the learning rates and the epochs' logs, under Keras's names."""

    def __init__(self, state: Mapping[str, Any], train: SummaryWriter, val: SummaryWriter) -> None:
        self._state, self._train, self._val = state, train, val

    def write_rates(self, step: int) -> None:
        self._train.scalars(self._rates(), step=step)

    def write_epoch(self, step: int, epoch: int, logs: Logs) -> None:
        self._train.scalar("epoch", epoch, step=step)
        for key, value in (self._rates() | numbers(logs)).items():
            writer = self._val if key.startswith("val_") else self._train
            writer.scalar(f"epoch_{key.removeprefix('val_')}", value, step=step)

    def _rates(self) -> dict[str, float]:
        rates = {tag: optimizer.learning_rate for tag, optimizer in self._optimizers.items()}
        return {tag: float(as_numpy(rate)) for tag, rate in rates.items()}

    @functools.cached_property
    def _optimizers(self) -> dict[str, keras.Optimizer]:
        """By tag, those that the step has built, and that wrap no other."""
        parts = Inventory(self._state).parts.items()
        built = {k: part for k, part in parts if isinstance(part, keras.Optimizer) and part.built}
        inner = {k: x for k, x in built.items() if not any(o.startswith(f"{k}/") for o in built)}
        return {
            "learning_rate" + f"/{key.removeprefix('model/')}" * (len(inner) > 1): optimizer
            for key, optimizer in inner.items()
        }
