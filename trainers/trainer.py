"""The Trainer: the whole outer loop, and the order of things after a step."""

import collections
import contextlib
import dataclasses
import os
import signal
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from checkpointing import Checkpoint, CheckpointError, Keep, Snapshot
from summaries import SummaryWriter
from trainers.checks.audit import Audit
from trainers.checks.finite import FiniteCheck
from trainers.console import Console, format_results
from trainers.engine import ordered_sums
from trainers.engine.engine import Engine
from trainers.engine.strategies import place
from trainers.errors import NonFiniteError, TrainingError
from trainers.evaluator import EvaluationContext
from trainers.folder import RunFolder
from trainers.progress import Due, Phase, Progress
from trainers.report import Hook, Report
from trainers.results import as_floats
from trainers.resume import OWN, RECORD, Checkpointer
from trainers.schedule import Cadence, Clock, Target, finished_epochs
from trainers.seeding import current_seed, derive_seed, temporary_seeds
from trainers.settings import Settings
from trainers.signals import Abandoned, Signals
from trainers.sources import open_source

Evaluate = Callable[[], Mapping[str, Any] | None]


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
        self._hooks = list(hooks)
        _check_arguments(train_step, state, evaluate, self._hooks)
        self._evaluator, self._ranked_by, self._mode = evaluate, keep.metric, mode
        self._exempt = [allow_non_finite] if isinstance(allow_non_finite, str) else allow_non_finite
        self._cadence = Cadence(log_every, evaluate_every, save_every)
        self._placement = placement = place(strategy, mode, peer_timeout)
        self._seed = current_seed()

        folder = None if logdir is None else RunFolder(logdir)
        self._folder = folder if placement.is_chief else None  # Only the chief writes.
        self.writer = SummaryWriter(self._folder / "train" if self._folder else None)
        self.eval_writer = SummaryWriter(self._folder / "eval" if self._folder else None)
        with placement.scope():
            self.rng = tf.random.Generator.from_seed(derive_seed(self._seed, "rng"), alg="philox")
            self.step_tensor = tf.Variable(0, dtype=tf.int64, trainable=False, name="step")
        self.state = state
        own = {"rng": self.rng, "writer": self.writer, "eval_writer": self.eval_writer}
        self._state = {**state, OWN: own | {"hooks": _with_state(self._hooks)}}

        counters = [self.step_tensor, self.writer.step_tensor]
        self._console = console = Console(quiet or not placement.is_chief)
        self._signals = Signals(may_abandon=not placement.has_peers)
        self._progress, self._clock = Progress(), Clock()
        self._settings = Settings(config, mode, self._seed, placement.replicas, allow_changes)
        self._source = open_source(data, self._seed, console, placement.own_rows)
        self._engine = Engine(train_step, mode, placement, counters)
        self._audit = Audit(self._state, counters, console.warn)
        self._check_finite = FiniteCheck()
        self._checkpointer = Checkpointer(folder, keep, placement)
        self._has_trained = self._ended_well = False

    def train(self, steps: int | None = None, *, epochs: int | None = None) -> Report:
        """Trains until the whole run has had `steps` steps or `epochs` epochs.

        It resumes from the latest checkpoint, and does nothing if the run is already there.
        SIGTERM, SIGUSR1 and Ctrl-C first save the run, and then take their usual course.

        Raises:
            NonFiniteError: A result or a trainable variable is NaN or infinite.
            TrainingError: The run could not be resumed as it is, now or later.
        """
        target, self._clock = Target(steps, epochs), Clock()
        with self._signals.held_back(), contextlib.suppress(Abandoned), self._running():
            seen = self._progress.step, self._progress.phase
            while True:
                with contextlib.suppress(Abandoned):  # The run is saved with what is left to do.
                    self._finish_step(target)
                received, overdue = self._agree_with_peers()
                ends = bool(received) or self._is_over(target)
                if (self._progress.step, self._progress.phase) != seen:
                    self._save_if_due(forced=ends or overdue)
                if ends:
                    break
                self._run_steps(target)
            if received:
                name = signal.Signals(received).name
                self._console.say(f"Stopping at step {self._progress.step} on {name}.")
        return self._report()

    def evaluate(self) -> dict[str, float]:
        """Evaluates the state as it is now, without changing it or writing the results."""
        if self._evaluator is None:
            raise ValueError("This Trainer has nothing to evaluate; make it with evaluate=.")
        context = EvaluationContext(
            self._mode, self._placement, self._progress.evaluations, self._poll_signals
        )
        # Even with training=False, Keras's recurrent layers advance their dropout seeds.
        before = Snapshot(self._state)
        try:
            with self._observing(), context.entered(), self._signals.abandoning():
                results = as_floats(self._evaluator(), "evaluate")
        except Abandoned:
            before.restore()
            raise
        before.restore(writers=False)
        return results

    # Starting and ending.

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """Locks the folder and resumes. On leaving, all that was logged and saved is durable."""
        ended_well, self._ended_well = self._ended_well, False
        with (
            self._placement.running(),
            ordered_sums.while_running(),
            self._checkpointer.locked(self._state),
            self._console.opened(self._folder),
        ):
            # After a call that ended well, memory is as good as the checkpoint, and may hold
            # changes that the user has made since.
            if not (ended_well and self._checkpointer.is_current()):
                self._start_from(self._checkpointer.open_newest())
            try:
                yield
            except NonFiniteError as error:
                last = "There is no checkpoint to go back to."
                if (saved := self._checkpointer.saved_step) is not None:
                    last = f"The last good checkpoint is step {saved}."
                raise NonFiniteError(f"{error} {last}") from None
            finally:
                self._close()
        self._ended_well = True

    def _start_from(self, checkpoint: Checkpoint | None) -> None:
        if checkpoint is None:
            if self._has_trained:
                raise TrainingError(
                    "An earlier call of train() failed in the middle of its steps, and there is no "
                    "checkpoint to go back to. Make the model and the Trainer anew."
                )
            self._source.prepare()
            self._prepare_step()
            self._checkpointer.restore(None)
            return
        # The record says how to rebuild the data, the data builds the model, and only then is
        # there a place for the rest.
        record = checkpoint.state_dict(RECORD)
        self._settings.compare(record, self._folder, self._console)
        self._progress.load_state_dict(record)
        with self._signals.abandoning():
            self._source.seek(record)
        self._prepare_step()
        try:
            self._checkpointer.restore(checkpoint)
        except CheckpointError:
            if self._engine.is_compiled:
                raise
            # An eager step builds its layers only by running. The restore undoes its effects.
            with self.writer.record_every(2**62):
                self._engine.run_once(self._source.example(), self._progress.step)
            self._checkpointer.restore(checkpoint)
        self._console.say_resumed(self._progress.step, self._source)

    def _prepare_step(self) -> None:
        """Audits a compiled step as it is traced, and an eager one at its first call."""
        if self._engine.is_compiled:
            self._audit.read_graph(lambda: self._engine.trace(self._source.batch_spec()))
        else:
            self._engine.watch_next_step(self._audit.watching())

    def _close(self) -> None:
        try:
            for hook in self._hooks:
                getattr(hook, "close", lambda: None)()
        finally:
            self.writer.global_step = self.eval_writer.global_step = self._progress.step
            self.writer.sync()
            self.eval_writer.sync()

    # The loop.

    def _run_steps(self, target: Target) -> None:
        """Runs steps until the next thing is due, or the clock asks for a cut."""
        progress, before = self._progress, self._progress.step
        self._source.prepare()
        last = target.last_step(before, self._source)
        room = min(self._cadence.steps_to_next(before), target.steps_left(before))
        self._has_trained = True
        self._settings.take_effect(self._folder)
        started = time.perf_counter()
        count = int(min(room, self._clock.loop_length))
        for done, results in self._engine.run(self._source, before + 1, count):
            progress.add(done, results, self._exempt)
        self._clock.record_loop(progress.step - before, time.perf_counter() - started)
        self._console.show_steps(progress.step, last, progress.means())

    def _finish_step(self, target: Target) -> None:
        """Evaluates, calls the hooks and logs, as far as that is due and not yet done."""
        progress, due = self._progress, self._due()
        if due.done is Phase.UPDATED:
            if due.evaluate:
                progress.record_evaluation(self.evaluate(), provisional=False)
            report = self._report(logs=due.log)
            if due.log or due.evaluate:
                self._call_hooks(report)
                self._write(report, logs=due.log, evaluated=due.evaluate)
            progress.record_report(logged=due.log, stopped=report.stopped)
            if report.stopped:
                self._console.say(f"A hook stopped the run at step {progress.step}.")
        ends_here = self._is_over(target) and not target.is_passed(progress.step, self._source)
        if ends_here and due.done < Phase.CONCLUDED:
            self._conclude(logged=due.log)
            progress.record_conclusion()

    def _conclude(self, *, logged: bool) -> None:
        """Adds what the last step lacks of a summary and an evaluation, provisionally.

        The state is put back afterwards, and the writers with it. So a run that continues from
        here hides these points, and goes on as if it had never ended.
        """
        was_evaluated = self._progress.eval is not None
        evaluates = self._evaluator is not None and not was_evaluated
        if logged and not evaluates:
            return
        before = Snapshot(self._state)
        if evaluates:
            self._progress.record_evaluation(self.evaluate(), provisional=True)
        report = self._report(logs=not logged, provisional=True)
        if not (logged or was_evaluated):
            self._call_hooks(report)
        elif evaluates:
            # They may want the evaluation, but have already had their say in `train/`.
            self._call_hooks(dataclasses.replace(report, writer=SummaryWriter(None)))
        self._write(report, logs=not logged, evaluated=evaluates)
        before.restore()

    def _save_if_due(self, *, forced: bool) -> None:
        progress, due, ranking = self._progress, self._due(), {}
        if self._ranked_by and due.done >= Phase.REPORTED:
            report = self._report(logs=due.log or due.done is Phase.CONCLUDED)
            if (value := report.metric(self._ranked_by)) is not None:
                ranking[self._ranked_by] = value
        if forced or ranking or due.save:
            self._check_finite(self._state, progress.step)
            record = progress.state_dict() | self._source.state_dict() | self._settings.state_dict()
            record["copies"] = self._placement.gather_copies(self._state, self._audit.written)
            self._checkpointer.save(progress.step, record, (progress.eval or {}) | ranking)
            self._clock.record_save()

    def _due(self) -> Due:
        due = self._progress.due(self._cadence, self._source.between_epochs)
        return due if self._evaluator is not None else dataclasses.replace(due, evaluate=False)

    def _is_over(self, target: Target) -> bool:
        return self._progress.stopped or target.is_reached(self._progress.step, self._source)

    def _agree_with_peers(self) -> tuple[int, bool]:
        """The signal and whether a timed save is due. Peers must act alike, whatever they saw."""
        overdue = self._cadence.save_every is None and self._clock.save_is_due()
        received, late, shortest = self._placement.highest(
            self._signals.received, overdue, -self._clock.loop_length
        )
        self._clock.limit_loop(-shortest)
        self._signals.adopt(received)
        return received, bool(late)

    def _poll_signals(self) -> None:
        if self._placement.highest(self._signals.received)[0]:
            raise Abandoned

    # Hooks and summaries.

    def _report(self, *, logs: bool = True, provisional: bool = False) -> Report:
        progress = self._progress
        return Report(
            step=progress.step,
            epoch=finished_epochs(self._source),
            train=progress.means(),
            eval=None if progress.eval is None else dict(progress.eval),
            writer=self.writer,
            eval_writer=self.eval_writer,
            logdir=self._folder.location if self._folder else None,
            provisional=provisional,
            stopped=progress.stopped,
            _logs=logs,
            _has_evaluator=self._evaluator is not None,
        )

    @contextlib.contextmanager
    def _observing(self) -> Iterator[None]:
        """Gives evaluations and hooks the step, and seeds that leave the data's draws alone."""
        self.writer.global_step = self.eval_writer.global_step = step = self._progress.step
        # A dataset's threads go on drawing meanwhile, and would be the ones disturbed.
        seeds = temporary_seeds(derive_seed(self._seed, "step", step), not self._source.runs_python)
        with seeds, ordered_sums.while_running():
            yield

    def _call_hooks(self, report: Report) -> None:
        if self._hooks:
            before = Snapshot(self._state, only_random=True)
            with self._observing():
                for hook in self._hooks:
                    hook(report)
            before.restore()

    def _write(self, report: Report, *, logs: bool, evaluated: bool) -> None:
        if logs:
            self.writer.scalars(report.train, step=report.step)
            if rate := self._clock.take_rate():
                self.writer.scalar("time/steps_per_second", rate, step=report.step)
        if evaluated and report.eval is not None:
            self.eval_writer.scalars(report.eval, step=report.step)
            epoch = f" (epoch {report.epoch})" if self._source.between_epochs else ""
            self._console.say(f"step {report.step}{epoch}  eval: {format_results(report.eval)}")


def _check_arguments(train_step: Any, state: Any, evaluate: Any, hooks: list) -> None:
    evaluators = [] if evaluate is None else [evaluate]
    for name, values in {
        "train_step": [train_step],
        "evaluate": evaluators,
        "hooks": hooks,
    }.items():
        for value in values:
            if not callable(value):
                raise TypeError(f"{name} needs a callable, and got a {type(value).__name__}.")
    if not isinstance(state, Mapping):
        raise TypeError(f'state is a {type(state).__name__}; give a dict: {{"model": model}}.')
    if OWN in state:
        raise ValueError(f"The name {OWN!r} in state is the Trainer's own; choose another.")


def _with_state(hooks: list[Hook]) -> dict[str, list[Hook]]:
    """By class, so that hooks without state can come and go between restarts."""
    found = collections.defaultdict(list)
    for hook in hooks:
        if hasattr(hook, "state_dict") or isinstance(hook, tf.Module):
            found[type(hook).__name__].append(hook)
    return dict(found)
