"""What one call of `fit` is to do, and whether a saved run is that same call."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import keras

from trainers.errors import TrainingError
from trainers.fitting.calls import Call
from trainers.fitting.data import Data
from trainers.resume.settings import differences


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
    allow_changes: bool

    def validates_after(self, epoch: int) -> bool:
        every = self.validation_freq
        is_due = epoch + 1 in every if isinstance(every, Collection) else (epoch + 1) % every == 0
        return is_due and self.validation is not None

    def state_dict(self) -> dict[str, Any]:
        return {"settings": self.settings, "follows": self.call.follows}

    def compare(self, saved: Mapping[str, Any] | None) -> str:
        """Refuses a run that this call cannot go on with. Returns the changes that are allowed."""
        run = f"The run in {self.call.logdir}"
        if saved is None:
            raise TrainingError(f"{run} was made by a Trainer, not by fit. Use another logdir.")
        if saved["follows"] != self.call.follows:
            raise TrainingError(
                f"{run} went on from an earlier call of fit, which now ends differently. Move "
                "that folder away to train this part again."
            )
        if saved["epochs"] < self.initial_epoch:
            raise TrainingError(
                f"{run} has had {saved['epochs']} epochs, but initial_epoch is "
                f"{self.initial_epoch}. Leave it as it was, since fit finds its place by itself."
            )
        changes = "; ".join(differences(saved["settings"], self.settings))
        if changes and not self.allow_changes:
            raise TrainingError(
                f"{run} has other settings: {changes}. Use another logdir, or go on with "
                "allow_changes=True."
            )
        if (unlike := self.call.unlike_other_model()) and not self.allow_changes:
            raise TrainingError(
                f"{run} is that of another model of this process, and this one starts with "
                f"{' and '.join(unlike)}. Give each model, fold or trial its own logdir. To put "
                "that run into this model and go on with it, use allow_changes=True."
            )
        return changes
