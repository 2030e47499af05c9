"""The Trainer: the user owns the step; it owns the count, the data position, logs and saves."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import tensorflow as tf

from checkpointing import Keep
from trainers import ordered_sums
from trainers.audit import Audit
from trainers.interrupts import Abandoned
from trainers.keeper import Keeper
from trainers.placement import place
from trainers.report import Hook, Report
from trainers.reporter import Evaluate, Reporter
from trainers.run import Run
from trainers.schedule import Cadence, Clock, Target, is_due
from trainers.settings import as_json
from trainers.stepper import Stepper


class Trainer:
    """Runs `train_step` over `data` so that a killed run resumes to the same weights and curves.

    Args:
        train_step: Takes a batch, updates the state, and returns a dict of scalars.
        data: A `tf.data.Dataset`, a re-iterable of batches, a function from the epoch number to
            either, or None for a step that needs no data.
        state: Everything that the step changes, by name, as `CheckpointManager` takes it.
        logdir: The run's folder or URL. None trains without writing.
        evaluate: Returns a dict of scalars, as an `Evaluator` does.
        hooks: Called with a `Report` at log and evaluation steps. A hook's `state_dict` is saved,
            and its `close` is called when `train` ends, where it has them.
        log_every: Steps between summaries. None is each epoch's end.
        evaluate_every: Steps between evaluations. None is each epoch's end.
        save_every: Steps between saves. None is each epoch's end, and every ten minutes.
        keep: Which checkpoints stay. If it names a metric, each new value of that is saved too.
        mode: "eager", "graph" or "xla".
        strategy: The `tf.distribute.Strategy` in whose scope the state was made.
        peer_timeout: Under parameter servers, the seconds to wait for a task that is silent.
        config: A dict or dataclass of the settings that define the run.
        allow_changes: Resume although the config, the mode or the seed has changed.
        allow_non_finite: Keys of the step's results that may be NaN or infinite.
        quiet: Print nothing.

    Attributes:
        state: As given.
        rng: A `tf.random.Generator` for the step, made from the run's seed and saved with it.
        step_tensor: An int64 variable that holds N during update N.
        writer: The writer of `train/`.
        eval_writer: The writer of `eval/`.
    """

    def __init__(
        self,
        train_step: Callable,
        data: Any,
        state: Mapping[str, Any],
        *,
        logdir: str | os.PathLike[str] | None = None,
        evaluate: Evaluate | None = None,
        hooks: Iterable[Hook] = (),
        log_every: int | None = 100,
        evaluate_every: int | None = None,
        save_every: int | None = None,
        keep: Keep = Keep(),  # noqa: B008 (it is immutable)
        mode: str = "graph",
        strategy: tf.distribute.Strategy | None = None,
        peer_timeout: float = 300,
        config: Any = None,
        allow_changes: bool = False,
        allow_non_finite: Collection[str] = (),
        quiet: bool = False,
    ) -> None:
        hooks = list(hooks)
        _check_callable(
            train_step=[train_step], evaluate=[] if evaluate is None else [evaluate], hooks=hooks
        )
        self._cadence = Cadence(log_every, evaluate_every, save_every)
        self._ranked_by = keep.metric
        self._exempt = [allow_non_finite] if isinstance(allow_non_finite, str) else allow_non_finite
        placement = place(strategy, mode, peer_timeout)
        self._run = run = Run(data, state, hooks, logdir, placement, quiet)
        self.state, self.rng, self.step_tensor = state, run.rng, run.step_tensor
        self.writer, self.eval_writer = run.writer, run.eval_writer

        counters = [run.step_tensor, run.writer.step_tensor]
        audit = Audit(run.state, counters, run.console.warn)
        settings = {"config": as_json(config), "mode": mode, "seed": run.seed}
        self._stepper = Stepper(train_step, mode, run.feed, run.placement, counters, audit)
        self._reporter = Reporter(run, evaluate, hooks, mode)
        self._keeper = Keeper(run, self._stepper, keep, settings, allow_changes)

    def train(self, steps: int | None = None, *, epochs: int | None = None) -> Report:
        """Trains until the whole run has had `steps` steps or `epochs` epochs.

        It resumes from the latest checkpoint, and does nothing if the run is already there.
        SIGTERM, SIGUSR1 and Ctrl-C first save the run, and then take their usual course.

        Raises:
            NonFiniteError: A result or a trainable variable is NaN or infinite.
            TrainingError: The run could not be resumed as it is, now or later.
        """
        target, clock = Target(steps, epochs), Clock()
        with (
            self._run.interrupts.held_back(),
            contextlib.suppress(Abandoned),
            self._run.placement.running(),
            ordered_sums.while_running(),
            self._keeper.opened(),
            contextlib.closing(self._reporter),
        ):
            while True:
                is_new = self._report(target, clock)
                received, overdue = self._agree(clock)
                ends = bool(received) or self._is_over(target)
                if is_new:
                    self._save_if_due(clock, ends=ends, overdue=overdue)
                if ends:
                    break
                self._advance(target, clock)
            if received:
                name = signal.Signals(received).name
                self._run.console.say(f"Stopping at step {self._run.ledger.step} on {name}.")
        return self._reporter.current()

    def evaluate(self) -> dict[str, float]:
        """Evaluates the state as it is now, without changing it or writing the results."""
        with ordered_sums.while_running():
            return self._reporter.evaluate()

    def _advance(self, target: Target, clock: Clock) -> None:
        """Runs steps until the next thing is due, or the clock asks for a cut."""
        ledger, feed, before = self._run.ledger, self._run.feed, self._run.ledger.step
        feed.ready()
        last = target.last_step(before, feed)
        room = min(self._cadence.steps_to_next(before), target.steps_left(before))
        self._keeper.begin_training()
        started = time.perf_counter()
        for done, results in self._stepper.run(before + 1, int(min(room, clock.loop_length))):
            ledger.add(done, results, self._exempt)
        clock.record_loop(ledger.step - before, time.perf_counter() - started)
        self._run.console.show_steps(ledger.step, last, ledger.means())

    def _report(self, target: Target, clock: Clock) -> bool:
        """Evaluates, calls hooks and logs, as far as due. False if this step has had all that."""
        ledger, feed, step = self._run.ledger, self._run.feed, self._run.ledger.step
        logs = is_due(self._cadence.log_every, step, feed)
        evaluates = self._reporter.can_evaluate and is_due(self._cadence.evaluate_every, step, feed)
        is_new = ledger.reported < step
        with contextlib.suppress(Abandoned):  # The ledger is saved with what is left to do.
            if is_new and (logs or evaluates):
                self._reporter.report(clock, logs=logs, evaluates=evaluates)
            ledger.reported = step
            ends_here = self._is_over(target) and not target.is_passed(step, feed)
            if ends_here and ledger.concluded < step:
                self._reporter.conclude(clock, logged=logs)
                ledger.concluded, is_new = step, True
        return is_new

    def _agree(self, clock: Clock) -> tuple[int, bool]:
        """The signal and whether a timed save is due. Peers must act alike, whatever they saw."""
        interrupts = self._run.interrupts
        overdue = self._cadence.save_every is None and clock.save_is_due()
        received, late, shortest = self._run.placement.highest(
            interrupts.received, overdue, -clock.loop_length
        )
        clock.loop_length = -shortest
        if received:
            interrupts.received = received
        return received, bool(late)

    def _save_if_due(self, clock: Clock, *, ends: bool, overdue: bool) -> None:
        ledger, feed, step = self._run.ledger, self._run.feed, self._run.ledger.step
        ranking = {}
        if self._ranked_by and ledger.reported == step:
            logs = ledger.concluded == step or is_due(self._cadence.log_every, step, feed)
            if (value := self._reporter.current(logs=logs).metric(self._ranked_by)) is not None:
                ranking[self._ranked_by] = value
        if ends or overdue or ranking or is_due(self._cadence.save_every, step, feed):
            self._keeper.save((ledger.eval or {}) | ranking)
            clock.record_save()

    def _is_over(self, target: Target) -> bool:
        return self._run.ledger.stopped or target.is_reached(self._run.ledger.step, self._run.feed)


def _check_callable(**arguments: list) -> None:
    for name, values in arguments.items():
        for value in values:
            if not callable(value):
                raise TypeError(f"{name} needs a callable, and got a {type(value).__name__}.")
