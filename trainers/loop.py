"""The outer loop of the Trainer and of `fit`, and how it resumes."""

import contextlib
from collections.abc import Iterator
from typing import Any, Protocol

from checkpointing import Checkpoint
from checkpointing.internal import Inventory
from trainers import leftovers
from trainers.changes import hyperparameters
from trainers.checks import machine
from trainers.errors import TrainingError
from trainers.run.progress import Phase
from trainers.run.record import OWN, Record
from trainers.run.run import Run
from trainers.run.schedule import Clock, Due, Target
from trainers.run.signals import Abandoned
from trainers.run.stages import Change
from trainers.stepper import Stepper


class Program(Protocol):
    """What differs between the Trainer and `fit`.

    Attributes:
        names: Those of the user's functions that it calls between steps.
    """

    names: list[str]

    @property
    def has_diverged(self) -> bool:
        """Whether a result was not finite, so that the state must not be saved any more."""

    def starting(self, record: Record | None) -> contextlib.AbstractContextManager:
        """Surrounds the way to a checkpoint with that record, or to the start of the run."""

    def prepare(self) -> None:
        """Makes the step ready to run, which also makes the variables of a compiled one."""

    def needs_first_save(self) -> bool:
        """Whether the run must have a checkpoint before its first step."""

    def run_steps(self, target: Target) -> None:
        """Runs steps until something is due, with what comes before and after them."""

    def finish_step(self, due: Due) -> str | None:
        """Evaluates and logs as is due. Returns the name of whatever has stopped the run."""

    def conclude(self, *, logged: bool) -> None:
        """Adds what the last step lacks of a summary and an evaluation. Its changes are undone."""

    def score(self, metric: str, *, logged: bool) -> float | None:
        """The value by which to rank a checkpoint of this step, if the step has a new one."""

    def record(self, inventory: Inventory) -> dict[str, Any]:
        """Its own fields of the `Record`."""

    def explain_stop(self) -> str:
        """What to say when a call finds that the run has been stopped."""

    def close(self) -> None:
        """Ends a call, also one that has failed."""


class Loop:
    """Drives a program: it resumes the run, and then runs steps, reports and saves in turn."""

    def __init__(self, run: Run, stepper: Stepper, program: Program) -> None:
        self._run, self._stepper, self._program = run, stepper, program
        self._has_trained = False
        # The state is that of the newest checkpoint, with what the script has changed since.
        self.is_current = False

    def train(self, target: Target, max_seconds: float | None, reopen: bool) -> None:
        run, program = self._run, self._program
        run.clock = Clock(max_seconds)
        with run.signals.held_back(), contextlib.suppress(Abandoned), self._call(target, reopen):
            at_start = run.progress.step, run.progress.phase
            while True:
                with contextlib.suppress(Abandoned):  # The run is saved with what is left to do.
                    self.report_step()
                    self._conclude_if_over()
                interruption = run.interruption()
                ends = interruption.ends_call or run.is_over
                if is_new := (run.progress.step, run.progress.phase) != at_start:
                    self._save_if_due(forced=ends or interruption.save_is_overdue)
                if ends:
                    break
                self._begin_steps()
                program.run_steps(target)
            if interruption.signal or not run.is_over:
                run.say_why_it_stops(interruption.signal)
            elif not is_new:
                self._say_why_nothing_ran(target)

    # Around steps.

    def _begin_steps(self) -> None:
        run = self._run
        run.write_config()
        self._has_trained = True
        if run.checkpoints.saved_step is None and self._program.needs_first_save():
            self._save_if_due(forced=True)
            run.checkpoints.wait()

    def report_step(self) -> None:
        """Does what the cadences ask for after the latest step, unless that is done."""
        run = self._run
        if run.progress.phase == Phase.UPDATED:
            due = run.due()
            stopped_by = self._program.finish_step(due)
            run.progress.record_report(logged=due.log, stopped_by=stopped_by)
            if stopped_by:
                run.console.say(f"{stopped_by} stopped the run at step {run.progress.step}.")

    def _conclude_if_over(self) -> None:
        """Logs and evaluates the last step, provisionally.

        The program then puts the state back, and the writers with it. So a run that continues from
        here hides these points, and goes on as if it had never ended.
        """
        run = self._run
        if run.progress.phase < Phase.CONCLUDED and run.is_over and not run.is_past:
            self._program.conclude(logged=run.due().log)
            run.progress.phase = Phase.CONCLUDED

    def _save_if_due(self, *, forced: bool) -> None:
        run, program, progress = self._run, self._program, self._run.progress
        if program.has_diverged:  # The last good checkpoint stays.
            return
        due, metric, score = run.due(), run.options.keep.metric, None
        if metric and progress.phase >= Phase.REPORTED:
            score = program.score(metric, logged=due.log or progress.phase == Phase.CONCLUDED)
        if not (forced or due.save or score is not None):
            return
        inventory = self._stepper.inventory()
        self._stepper.check(inventory)
        if run.checkpoints.folder:
            ranking = {} if metric is None or score is None else {metric: score}
            fields = self._stepper.record(inventory) | program.record(inventory)
            run.journal.note_save(progress.step, hyperparameters.read(inventory))
            run.save((progress.eval or {}) | ranking, **fields)
        run.clock.record_save()

    def _say_why_nothing_ran(self, target: Target) -> None:
        run, step = self._run, self._run.progress.step
        if run.progress.stopped_by and not target.is_reached(step, run.source):
            run.console.say(self._program.explain_stop())
        elif step:
            run.console.say(f"The run is at step {step}, so there is nothing to do for {target}.")

    # Starting a call.

    @contextlib.contextmanager
    def _call(self, target: Target, reopen: bool) -> Iterator[None]:
        """Locks the folder, and brings the run to where it goes on from."""
        run, stepper, program = self._run, self._stepper, self._program
        with contextlib.ExitStack() as stack:
            stack.enter_context(stepper.running())
            stack.enter_context(run.opened(stepper.state, target, reopen))
            is_half_trained = stack.enter_context(leftovers.passed_on(run, stepper))
            stack.enter_context(stepper.in_control())
            self._start(self._has_trained or is_half_trained)
            for problem in machine.problems():
                run.console.warn(problem)
            described = stepper.tracer.describe_step(), program.names
            values = hyperparameters.read(stepper.inventory())
            stack.enter_context(run.checking_repeats(described, values))
            stack.callback(stepper.publish_step)
            stack.callback(program.close)
            yield
        self.is_current = not self._must_restore_again()

    def _start(self, has_trained: bool) -> None:
        run, stepper = self._run, self._stepper
        was_past, was_current, self.is_current = run.is_past, self.is_current, False
        was_current = was_current and run.checkpoints.is_current()
        run.is_past = was_current and run.has_passed_target()
        if was_current and not self._must_restore_again():
            self._log_edit(*stepper.keep_changes())
        elif checkpoint := run.checkpoints.open_newest():
            record = Record.read(checkpoint)
            with self._program.starting(record):
                self._resume(checkpoint, record, again=was_past)
        elif has_trained:
            raise TrainingError(
                "An earlier call has left this model half trained, and there is no checkpoint to "
                "go back to. Make the model and its optimizer anew, as your script does."
            )
        else:
            self.start_afresh()
            run.checkpoints.start_afresh()

    def start_afresh(self) -> None:
        with self._program.starting(None):
            self._run.source.prepare()
            self.prepare_once()

    def _resume(self, checkpoint: Checkpoint, record: Record, *, again: bool) -> None:
        """Checks the settings, finds the data, traces the step and restores the state."""
        run, stepper, say = self._run, self._stepper, self._run.console.say
        run.stages.edits, run.stages.previous = record.edits, record.target
        # An earlier stage of a restarted script may have other settings than the checkpoint.
        stage_end = run.stages.end_of_this_stage()
        changes = [] if stage_end else run.admit(record)

        run.go_to(record.progress, record.data)
        run.is_past = run.has_passed_target()
        self.prepare_once()  # Only now, as the data builds the model.
        may_differ = bool(stage_end) or run.options.allow_changes
        afresh = stepper.restore(checkpoint, record, may_differ=may_differ)
        history = stage_end.before if stage_end else stepper.history(record)
        change = stepper.set_hyperparameters(history, as_saved=False)

        if not again:
            run.console.say_resumed(run.progress.step, run.source)
        elif not run.is_past:
            say(
                f"Restored step {run.progress.step} again, as it already holds what the script "
                "has changed since the last call of train."
            )
        if afresh and not run.is_past:
            names = ", ".join(key.removeprefix(f"{OWN}/") for key in afresh)
            changes.append(f"another {names}")
            say(f"Not restored, as the program has changed it: {names}.")
        if change.new and not run.is_past:
            stepper.tracer.invalidate()  # A function of the user's may have been traced before.
            described = hyperparameters.describe(change.before["values"], change.new)
            say(f"The program gives new values, which are used: {described}.")
        self._log_edit(change, changes)

    def prepare_once(self) -> None:
        """Traces the step before anything is restored or trained, so that the state is whole."""
        self._stepper.notice_changes()
        if self._stepper.is_untouched and not self._stepper.tracer.is_ready:
            self._program.prepare()

    def _log_edit(self, change: Change, other: list[str]) -> None:
        if not self._run.is_past:
            self._run.stages.log(self._run.progress, change, "; ".join(other))

    def _must_restore_again(self) -> bool:
        """What a script does after a stage that is past is in the checkpoint already."""
        return self._run.is_past and self._run.checkpoints.saved_step is not None
