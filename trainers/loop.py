"""The outer loop of the Trainer and of `fit`."""

import contextlib
from collections.abc import Iterator
from typing import Any

from trainers.changes import hyperparameters
from trainers.program import Program
from trainers.run.progress import Phase
from trainers.run.run import Run
from trainers.run.schedule import Clock, Target
from trainers.run.signals import Abandoned
from trainers.starter import Starter
from trainers.stepper import Stepper


class Loop:
    """Drives a program: it resumes the run, and then runs steps, reports and saves in turn."""

    def __init__(self, run: Run, stepper: Stepper, program: Program) -> None:
        self._run, self._stepper, self._program = run, stepper, program
        self.starter = Starter(run, stepper, program)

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
                self._leave_proof()
            elif not is_new:
                self._say_why_nothing_ran(target)

    # Around steps.

    def _begin_steps(self) -> None:
        run = self._run
        run.write_config()
        self.starter.begin_training()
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
            was_restored = stack.enter_context(self.starter.started())
            for problem in stepper.engine.problems():
                run.console.warn(problem)
            values = hyperparameters.read(stepper.inventory())
            stack.enter_context(run.checking_repeats(program.names, values))
            stack.callback(stepper.publish_step)
            stack.callback(program.close)
            if was_restored and run.journal.has_trial and not run.is_over:
                run.journal.compare_trial(*self._try_step())
            yield

    def _leave_proof(self) -> None:
        """A run that saves as it stops repeats no step, so it leaves a trial step to compare."""
        run = self._run
        is_saved = run.checkpoints.saved_step == run.progress.step and not run.is_over
        if is_saved and not run.console.doubt and self._stepper.can_try:
            run.journal.add_trial(run.progress.step, *self._try_step())

    def _try_step(self) -> tuple[dict[str, Any], dict[str, float]]:
        if not self._stepper.tracer.is_ready:
            self._program.prepare()
        return self._stepper.try_step()
