"""Saves a run and resumes it: the Trainer's dealings with the checkpoint manager."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from checkpointing import CheckpointError, CheckpointManager, Keep
from checkpointing.state import components, find_variables
from summaries import SummaryWriter
from trainers.errors import NonFiniteError, TrainingError
from trainers.finite import FiniteCheck
from trainers.run import OWN, Run
from trainers.settings import differences, environment
from trainers.stepper import Stepper

LEDGER = f"{OWN}/ledger"


class Keeper:
    """Owns a run's folder while it is open. Without a folder it keeps nothing.

    Attributes:
        saved_step: The step of the newest checkpoint, which may still be on its way to the disk.
    """

    def __init__(
        self, run: Run, stepper: Stepper, keep: Keep, settings: dict[str, Any], allow_changes: bool
    ) -> None:
        self._run = run
        self._stepper = stepper
        self._keep = keep
        self._settings = settings
        self._allow_changes = allow_changes
        self._check_finite = FiniteCheck()
        self._manager: CheckpointManager | None = None
        self._has_trained = self._is_recorded = False
        self._ended_well = False
        self.saved_step: int | None = None

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Locks the folder and brings the state to its latest checkpoint.

        On leaving, it waits for the last save and unlocks the folder.
        """
        run = self._run
        with contextlib.ExitStack() as stack:
            if run.folder:
                directory, read_only = run.folder / "checkpoints", not run.placement.is_chief
                self._manager = CheckpointManager(directory, run.state, self._keep, read_only)
                stack.enter_context(self._manager)
            stack.enter_context(run.console.opened(run.own_folder))
            ended_well, self._ended_well = self._ended_well, False
            # After a call that ended well, memory is as good as the checkpoint, and may hold
            # changes that the user has made since.
            if not ended_well or self._latest_step() != self.saved_step:
                self._restore()
            try:
                yield
            except NonFiniteError as error:
                last = "There is no checkpoint to go back to."
                if self.saved_step is not None:
                    last = f"The last good checkpoint is step {self.saved_step}."
                raise NonFiniteError(f"{error} {last}") from None
        self._ended_well = True

    def begin_training(self) -> None:
        """Records the settings, before the first step that runs under them."""
        run, config = self._run, self._settings["config"]
        self._has_trained = True
        if self._is_recorded:
            return
        self._is_recorded = True
        content = json.dumps(config, indent=2).encode() + b"\n"
        if run.own_folder and run.own_folder.read("config.json") != content:
            if config:
                # The dashboard lists the metrics of the folders below that of the hparams.
                with SummaryWriter(run.own_folder.location) as writer:
                    writer.hparams(config)
            run.own_folder.write("config.json", content)
        run.ledger.settings = self._settings
        run.ledger.environment = environment(run.placement.replicas)

    def save(self, metrics: Mapping[str, float]) -> None:
        """Starts a save of the current step, unless a trainable variable is not finite."""
        run, step = self._run, self._run.ledger.step
        self._check_finite(run.state, step)
        if self._manager is None:
            return
        run.ledger.position, run.ledger.start_values = run.feed.position(), run.feed.start_values
        if run.placement.has_peers:
            run.ledger.copies = run.placement.gather_copies(self._may_differ())
        if run.placement.is_chief and step != self.saved_step:
            self._manager.save(step, metrics)
        elif run.placement.is_chief and metrics:
            self._manager._amend(step, metrics)
        self.saved_step = step

    def _latest_step(self) -> int | None:
        return self._ask_chief(lambda manager: manager.latest_step)

    def _ask_chief(self, find: Callable[[CheckpointManager], int | None]) -> int | None:
        placement = self._run.placement
        step = find(self._manager) if self._manager and placement.is_chief else None
        (step,) = placement.highest(-1 if step is None else step)
        return None if step < 0 else step

    def _restore(self) -> None:
        run, self._is_recorded = self._run, False
        # The ledger says how to rebuild the data, the data builds the model, and only then is
        # there a place for the rest.
        self.saved_step = self._ask_chief(lambda manager: manager.restore(only=LEDGER))
        if self._manager and self.saved_step is not None:
            self._resume(self._manager, self.saved_step)
        elif self._has_trained:
            raise TrainingError(
                "An earlier call of train() failed in the middle of its steps, and there is no "
                "checkpoint to go back to. Make the model and the Trainer anew."
            )
        else:
            self._stepper.prepare(run.feed.ready())
            if self._manager and run.placement.is_chief:
                self._manager.restore()  # Has the writers hide an attempt that never saved.

    def _resume(self, manager: CheckpointManager, step: int) -> None:
        run = self._run
        if not run.placement.is_chief:
            manager.restore(step, only=LEDGER)
        position = run.ledger.position
        self._compare_settings()
        with run.abandoning():
            batch = run.feed.seek(position, run.ledger.start_values, run.console.show_skip)
        if run.feed.position() != position:
            run.console.warn(
                f"The data at step {step} is not what it was before the restart, so the resume is "
                "not exact. Call set_seed before making the data, and iterate it nowhere else."
            )
        self._stepper.prepare(batch)
        try:
            manager.restore(step)
        except CheckpointError:
            if self._stepper.is_compiled:
                raise
            # An eager step builds its layers only by running. The restore undoes its effects.
            with run.writer.record_every(2**62):
                self._stepper.run_once(batch, step)
            manager.restore(step)
        run.placement.assign_copies(find_variables(run.state), run.ledger.copies)
        where = f"after epoch {position['epoch'] + 1}"
        if position["next"] and not run.feed.is_empty:
            where = f"in epoch {position['epoch'] + 1}, after batch {position['taken']}"
        run.console.say(f"Resumed at step {step}{'' if run.feed.is_empty else f', {where}'}.")
        run.console.write_log()

    def _compare_settings(self) -> None:
        run = self._run
        if changes := "; ".join(differences(run.ledger.settings, self._settings)):
            if not self._allow_changes:
                raise TrainingError(
                    f"The run in {run.folder} has other settings: {changes}. Use another logdir, "
                    "or go on with allow_changes=True (--allow-changes)."
                )
            run.console.say(f"Continuing with changed settings: {changes}.")
        now = environment(run.placement.replicas)
        if changes := "; ".join(differences(run.ledger.environment, now)):
            run.console.warn(f"The resume may not be bit-exact: {changes}.")

    def _may_differ(self) -> dict[str, tf.Variable]:
        """The variables that each replica updates by itself, such as batch statistics."""
        state = self._run.state
        optimizers = [x for x in tf.nest.flatten(state) if isinstance(x, keras.Optimizer)]
        in_step = {id(variable.value) for x in optimizers for variable in x.variables}
        changed = {id(components(variable)[0]) for variable in self._stepper.audit.written}
        return {
            key: variable
            for key, variable in find_variables(state).items()
            if isinstance(variable, tf.distribute.DistributedValues)
            and id(components(variable)[0]) in changed
            and not (variable.trainable or id(variable) in in_step)
        }
