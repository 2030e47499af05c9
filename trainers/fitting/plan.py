"""What one call of `fit` is to do, and whether a saved run is that same call."""

import dataclasses
from collections.abc import Collection
from typing import Any

import keras

from trainers.errors import TrainingError
from trainers.fitting.calls import Call
from trainers.fitting.data import Data
from trainers.run.record import Record
from trainers.run.run import Run
from trainers.run.settings import differences


@dataclasses.dataclass(frozen=True, kw_only=True)
class FitRecord:
    """What `fit` adds to the record of a run.

    Attributes:
        settings: The arguments that must stay the same for a resume.
        follows: A hash of how the earlier calls of `fit` on this model and folder ended.
        epochs: How many are finished.
        callbacks: The state of each, by name.
        constants: The numbers outside the model that callbacks have changed.
        validation: The position in the validation data.
        stop_training: The model's attribute of that name.
        logs: Those of the latest finished epoch.
    """

    settings: dict[str, Any]
    follows: int
    epochs: int
    callbacks: dict[str, Any]
    constants: dict[str, Any]
    validation: dict[str, Any] | None
    stop_training: bool
    logs: dict[str, Any] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """The arguments of `fit`, checked.

    Attributes:
        settings: Those that must stay the same for a resume.
    """

    call: Call
    data: Data
    validation: Data | None
    validation_freq: int | Collection[int]
    initial_epoch: int
    epochs: int
    callbacks: list[keras.callbacks.Callback]
    verbose: int | str
    settings: dict[str, Any]

    def validates_after(self, epoch: int) -> bool:
        every = self.validation_freq
        is_due = epoch + 1 in every if isinstance(every, Collection) else (epoch + 1) % every == 0
        return is_due and self.validation is not None

    def admit(self, record: Record | None, run: Run) -> FitRecord | None:
        """Refuses a run that this call cannot go on with. Returns `fit`'s part of its record."""
        if record is None:
            self.call.forget_other_model()
            return None
        name = f"The run in {self.call.logdir}"
        if record.fit is None:
            raise TrainingError(f"{name} was made by a Trainer, not by fit. Use another logdir.")
        saved = FitRecord(**record.fit)
        if saved.follows != self.call.follows:
            raise TrainingError(
                f"{name} went on from an earlier call of fit, which now ends differently. Move "
                "that folder away to train this part again."
            )
        if saved.epochs < self.initial_epoch:
            raise TrainingError(
                f"{name} has had {saved.epochs} epochs, but initial_epoch is "
                f"{self.initial_epoch}. Leave it as it was, since fit finds its place by itself."
            )
        run.allow(differences(saved.settings, self.settings))
        if (unlike := self.call.unlike_other_model()) and not run.options.allow_changes:
            raise TrainingError(
                f"{name} is that of another model of this process, and this one starts with "
                f"{' and '.join(unlike)}. Give each model, fold or trial its own logdir. To put "
                "that run into this model and go on with it, use allow_changes=True."
            )
        return saved
