"""What one call of `fit` is to do, and whether a saved run is that same call."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

import keras

from checkpointing.internal import Inventory
from trainers.changes import hyperparameters, identify
from trainers.errors import ChangedError, TrainingError
from trainers.fitting.callback_state import hooks_of
from trainers.fitting.calls import Call
from trainers.fitting.data import Data
from trainers.run import lineage, naming
from trainers.run.identity import Identity, as_given
from trainers.run.record import Record
from trainers.run.settings import differences
from trainers.watch.description import Description, is_authored_function


@dataclasses.dataclass(frozen=True, kw_only=True)
class FitRecord:
    """What `fit` adds to the record of a run.

    Attributes:
        settings: The arguments that must stay the same for a resume.
        follows: A hash of how the earlier calls of `fit` on this model and folder ended.
        epochs: How many are finished.
        callbacks: The state of each, by name.
        validation: The position in the validation data.
        stop_training: The model's attribute of that name.
        logs: Those of the latest finished epoch.
    """

    settings: dict[str, Any]
    follows: int
    epochs: int
    callbacks: dict[str, Any]
    validation: dict[str, Any] | None
    stop_training: bool
    logs: dict[str, Any] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """The arguments of `fit`, checked.

    Attributes:
        settings: Those that must stay the same for a resume.
        evaluation: Those that Keras's `fit` would give `evaluate`.
    """

    model: keras.Model
    call: Call
    data: Data
    validation: Data | None
    validation_freq: int | Collection[int]
    initial_epoch: int
    epochs: int
    callbacks: list[keras.callbacks.Callback]
    verbose: int | str
    settings: dict[str, Any]
    evaluation: dict[str, Any]

    def validates_after(self, epoch: int) -> bool:
        every = self.validation_freq
        is_due = epoch + 1 in every if isinstance(every, Collection) else (epoch + 1) % every == 0
        return is_due and self.validation is not None

    @functools.cached_property
    def steering(self) -> dict[str, keras.callbacks.Callback]:
        """Those of the callbacks that can change the training, by name."""
        monitored = [getattr(callback, "monitor", None) for callback in self.callbacks]
        state = {"model": self.model}
        return identify.steering(
            self.callbacks, self.model.train_step, state, self.data.given, monitored
        )

    @property
    def callback_methods(self) -> list[Any]:
        return [method for callback in self.callbacks for method in hooks_of(callback)]

    def describe(self) -> Description:
        model, every = self.model, self.validation_freq
        evaluation = {}
        if self.validation:
            evaluation = {"validation_data": self.validation.given, "test_step": model.test_step}
            evaluation["validation_steps"] = self.validation.steps
            evaluation["validation_freq"] = (
                sorted(every) if isinstance(every, Collection) else every
            )
        state = {"model": model, "optimizer": model.optimizer}
        methods = {name: getattr(model, name) for name in ("fit", "evaluate")}
        evaluation |= {k: x for k, x in methods.items() if is_authored_function(x.__func__)}
        if self.data.steps not in (None, self.data.length):
            evaluation["steps_per_execution"] = model.steps_per_execution
        return identify.describe_program(state, {}, self.data.given, evaluation, self.steering)

    def folder(self, settings: list) -> str | None:
        """That of this call, with `{id}` filled in."""
        call = self.call
        if call.root is not None and naming.has_id(call.root) and not call.chosen:
            inventory = Inventory({"model": self.model, "optimizer": self.model.optimizer})
            entries = self.describe()
            if earlier := lineage.earlier_call(call.key or "", inventory.variables.values()):
                entries = as_given(entries, earlier.left, earlier.identity.entries)
            choices = [settings, self.settings, hyperparameters.settings(inventory), call.follows]
            identity = Identity(entries, identify.start_of(inventory))
            call.chosen = naming.fill_in(call.root, identity, choices, lineage.was_used)
        return call.logdir

    def changes(self, record: Record) -> list[str]:
        """Refuses a run that this call can never go on with. Names the settings that differ."""
        name = f"The run in {self.call.logdir}"
        if record.fit is None:
            raise TrainingError(f"{name} was made by a Trainer, not by fit. Use another logdir.")
        saved = FitRecord(**record.fit)
        if saved.follows != self.call.follows:
            raise ChangedError(
                f"{name} went on from an earlier call of fit, which now ends differently.",
                "Move that folder away to train this part again, or put {id} into the logdir.",
                ["an earlier call of fit ends differently"],
            )
        if saved.epochs < self.initial_epoch:
            raise TrainingError(
                f"{name} has had {saved.epochs} epochs, but initial_epoch is "
                f"{self.initial_epoch}. Leave it as it was, since fit finds its place by itself."
            )
        return list(differences(saved.settings, self.settings))
