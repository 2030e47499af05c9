"""What happens between two compiled loops: evaluation, hooks and summaries."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from checkpointing.state import Snapshot
from summaries import SummaryWriter
from trainers.console import format_results
from trainers.evaluator import Occasion, occasion
from trainers.interrupts import Abandoned
from trainers.report import Hook, Report
from trainers.results import as_floats
from trainers.run import Run
from trainers.schedule import Clock

Evaluate = Callable[[], Mapping[str, Any] | None]


class Reporter:
    """Observes a run without changing its course; only hooks may do that."""

    def __init__(
        self, run: Run, evaluate: Evaluate | None, hooks: Sequence[Hook], mode: str
    ) -> None:
        self._run = run
        self._evaluate = evaluate
        self._hooks = hooks
        self._mode = mode
        self.can_evaluate = evaluate is not None

    def current(self, *, logs: bool = True, provisional: bool = False) -> Report:
        """The run as the ledger has it."""
        run, ledger = self._run, self._run.ledger
        return Report(
            step=ledger.step,
            epoch=run.feed.finished_epochs,
            train=dict(ledger.means()),
            eval=None if ledger.eval is None else dict(ledger.eval),
            writer=run.writer,
            eval_writer=run.eval_writer,
            logdir=run.own_folder.location if run.own_folder else None,
            provisional=provisional,
            stopped=ledger.stopped,
            _logs=logs,
            _has_evaluator=self.can_evaluate,
        )

    def report(self, clock: Clock, *, logs: bool, evaluates: bool) -> None:
        """Does what the cadences ask for at this step."""
        ledger = self._run.ledger
        if evaluates:
            ledger.eval = self.evaluate()
            ledger.evaluations += 1
        report = self.current(logs=logs)
        self._call_hooks(report)
        self._write(report, clock, logs=logs, evaluated=evaluates)
        if logs:
            ledger.train, ledger.totals = ledger.means(), {}
        if report.stopped:
            ledger.stopped = True
            self._run.console.say(f"A hook stopped the run at step {ledger.step}.")

    def conclude(self, clock: Clock, *, logged: bool) -> None:
        """Adds what the last step lacks of a summary and an evaluation, provisionally.

        The state is put back afterwards, and the writers with it. So a run that continues from
        here hides these points, and goes on as if it had never ended.
        """
        ledger = self._run.ledger
        evaluates = self.can_evaluate and ledger.eval is None
        if logged and not evaluates:
            return
        hooks_have_run = logged or ledger.eval is not None
        before = Snapshot(self._run.state)
        results = ledger.eval = self.evaluate() if evaluates else ledger.eval
        report = self.current(logs=not logged, provisional=True)
        if not hooks_have_run:
            self._call_hooks(report)
        elif evaluates:
            # They may want the evaluation, but have already had their say in `train/`.
            self._call_hooks(dataclasses.replace(report, writer=SummaryWriter(None)))
        self._write(report, clock, logs=not logged, evaluated=evaluates)
        before.restore()
        ledger.eval = results

    def evaluate(self) -> dict[str, float]:
        """Evaluates, and undoes whatever that changed. A signal raises `Abandoned`."""
        if self._evaluate is None:
            raise ValueError("This Trainer has nothing to evaluate; make it with evaluate=.")
        run = self._run
        self._set_writers()
        # Even with training=False, Keras's recurrent layers advance their dropout seeds.
        before = Snapshot(run.state)
        token = occasion.set(
            Occasion(self._mode, run.placement, run.ledger.evaluations, self._poll)
        )
        try:
            with run.feed.undisturbed(run.ledger.step), run.abandoning():
                results = as_floats(self._evaluate(), "evaluate")
        except Abandoned:
            before.restore()
            raise
        finally:
            occasion.reset(token)
        before.restore(logs=False)
        return results

    def close(self) -> None:
        """Closes the hooks, and makes the events durable."""
        try:
            for hook in self._hooks:
                getattr(hook, "close", lambda: None)()
        finally:
            self._set_writers()
            self._run.writer.sync()
            self._run.eval_writer.sync()

    def _poll(self) -> None:
        if self._run.placement.highest(self._run.interrupts.received)[0]:
            raise Abandoned

    def _set_writers(self) -> None:
        self._run.writer.global_step = self._run.eval_writer.global_step = self._run.ledger.step

    def _call_hooks(self, report: Report) -> None:
        if not self._hooks:
            return
        self._set_writers()
        before = Snapshot(self._run.state, only_random=True)
        with self._run.feed.undisturbed(report.step):
            for hook in self._hooks:
                hook(report)
        before.restore()

    def _write(self, report: Report, clock: Clock, *, logs: bool, evaluated: bool) -> None:
        run = self._run
        if logs:
            run.writer.scalars(report.train, step=report.step)
            if rate := clock.take_rate():
                run.writer.scalar("time/steps_per_second", rate, step=report.step)
        if evaluated and report.eval is not None:
            run.eval_writer.scalars(report.eval, step=report.step)
            epoch = f" (epoch {report.epoch})" if run.feed.between_epochs else ""
            run.console.say(f"step {report.step}{epoch}  eval: {format_results(report.eval)}")
