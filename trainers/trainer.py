"""The Trainer: the whole outer loop, and the order of things after a step."""

import contextlib
import dataclasses
import os
import signal
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from checkpointing import Checkpoint, Inventory, Keep, Snapshot
from summaries import SummaryWriter
from trainers.changes import hyperparameters
from trainers.changes.tracing import Tracer
from trainers.checks import explain, machine
from trainers.checks.audit import Audit
from trainers.checks.finite import check_finite
from trainers.checks.repeats import Repeats
from trainers.console import Console, format_results
from trainers.engine import ordered_sums
from trainers.engine.engine import Engine
from trainers.engine.randomness import Randomness
from trainers.engine.strategies import place
from trainers.errors import NonFiniteError
from trainers.evaluator import EvaluationContext
from trainers.folder import RunFolder
from trainers.observers import Evaluate, Observers, require_callable
from trainers.progress import Due, Phase, Progress
from trainers.report import Hook, Report
from trainers.resume.checkpointer import OWN, Checkpointer
from trainers.resume.resumer import Resumer
from trainers.resume.settings import Settings
from trainers.running_metrics import RunningMetrics
from trainers.schedule import Cadence, Clock, Target, check_count, finished_epochs
from trainers.seeding import current_seed, derive_seed, keeping_generators
from trainers.signals import Abandoned, Signals
from trainers.sources import Source, open_source


class Trainer:
    """Runs `train_step` over `data` so that a killed run resumes to the same weights and curves.

    Args:
        train_step: Takes a batch, updates the state, and returns a dict of scalars.
        data: `Arrays`, a `tf.data.Dataset`, a loader or another re-iterable of batches, a function
            from the epoch number to one of those, or None for a step that needs no data.
        state: Everything that the step changes, by name, as `CheckpointManager` takes it.
        logdir: The run's folder or URL. None trains without writing.
        evaluate: Returns a dict of scalars, as an `Evaluator` does. A dict of such callables puts
            each one's results under its name, as in `test/loss`.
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
        allow_changes: Resume although the config, the mode or the seed has changed. An optimizer
            or a hook that the checkpoint does not fit then starts afresh.
        allow_non_finite: Keys of the step's results that may be NaN or infinite.
        quiet: Print nothing.

    Attributes:
        state: As given.
        rng: A `tf.random.Generator` for the step, made from the run's seed and saved with it.
        step_tensor: An int64 variable that holds N during update N.
        writer: The writer of `train/`.
        eval_writer: The writer of `eval/`.

    Example:
        >>> import tensorflow as tf
        >>> total = tf.Variable(0)
        >>> def train_step(batch):
        ...     return {"total": total.assign_add(batch)}
        >>> trainer = Trainer(train_step, [1, 2, 3], {"total": total}, logdir="run", quiet=True)
        >>> trainer.train(epochs=2).step, int(total)
        (6, 12)
    """

    def __init__(
        self,
        train_step: Callable,
        data: Any,
        state: Mapping[str, Any],
        *,
        logdir: str | os.PathLike[str] | None = None,
        evaluate: Evaluate | Mapping[str, Evaluate] | None = None,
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
        require_callable("train_step", train_step)
        if not isinstance(state, Mapping):
            raise TypeError(f'state is a {type(state).__name__}; give a dict: {{"model": model}}.')
        if OWN in state:
            raise ValueError(f"The name {OWN!r} in state is the Trainer's own; choose another.")
        self._ranked_by, self._mode = keep.metric, mode
        self._exempt = [allow_non_finite] if isinstance(allow_non_finite, str) else allow_non_finite
        self._cadence = Cadence(log_every, evaluate_every, save_every)
        self._placement = placement = place(strategy, mode, peer_timeout)
        self._seed = seed = current_seed()

        folder = None if logdir is None else RunFolder(logdir)
        self._folder = folder if placement.is_chief else None  # Only the chief writes.
        self._logdir = self._folder.location if self._folder else None
        self.state = state
        self.writer = SummaryWriter(self._folder / "train" if self._folder else None)
        self.eval_writer = SummaryWriter(self._folder / "eval" if self._folder else None)
        with placement.scope():
            self.rng = tf.random.Generator.from_seed(derive_seed(seed, "rng"), alg="philox")
            self.step_tensor = tf.Variable(0, dtype=tf.int64, trainable=False, name="step")

        counters = [self.step_tensor, self.writer.step_tensor]
        self._console = console = Console(quiet or not placement.is_chief, self._folder)
        self._signals = Signals(may_abandon=not placement.has_peers)
        self._progress, self._clock = self._new_progress(), Clock()
        self._settings = Settings(
            config, mode, seed, placement.replicas, allow_changes, f"{folder}"
        )
        self._source = self._open_source(data)
        self._metrics = RunningMetrics(train_step, "train_step")
        self._randomness = Randomness(seed, strategy)
        self._engine = Engine(train_step, mode, placement, self._randomness, counters)
        self._audit = Audit([*counters, self._randomness.variable], self._source, console.warn)
        self._tracer = Tracer(
            train_step, self._engine, self._source, self._audit, self.writer, console
        )
        self._observers = Observers(
            evaluate, hooks, self._source, self._randomness, self._tracer, self._audit, console
        )
        self._repeats = Repeats(console, may_differ=allow_changes)
        self._checkpointer = Checkpointer(folder, keep, placement)
        self._resumer = Resumer(
            self._checkpointer,
            self._progress,
            self._source,
            self._settings,
            self._tracer,
            self._signals,
            console,
            self._prepare_step,
        )

    def train(
        self,
        steps: int | None = None,
        *,
        epochs: int | None = None,
        max_seconds: float | None = None,
        reopen: bool = False,
    ) -> Report:
        """Trains until the whole run has had `steps` steps or `epochs` epochs.

        It resumes from the latest checkpoint, and does nothing if the run is already there.
        Ctrl-C, SIGTERM, SIGHUP, SIGUSR1 and SIGUSR2 first save the run, and then take their course.

        Args:
            max_seconds: Save and return once this call has taken so long. The next call goes on.
            reopen: Go on although a hook has stopped the run.

        Returns:
            The run at its last step. `finished` is False if the time ran out first.

        Raises:
            NonFiniteError: A result or a trainable variable is NaN or infinite.
            TrainingError: The run in `logdir` does not fit this Trainer, or the step does
                something that could not be resumed.
        """
        target, self._clock = Target(steps, epochs), Clock(max_seconds)
        progress = self._progress
        with (
            self._signals.held_back(),
            keeping_generators(self.state, self._source),
            contextlib.suppress(Abandoned),
            self._running(target, reopen),
        ):
            at_start = progress.step, progress.phase
            while True:
                with contextlib.suppress(Abandoned):  # The run is saved with what is left to do.
                    self._finish_step(target)
                received, time_is_up, overdue = self._agree_with_peers()
                ends = bool(received) or time_is_up or self._is_over(target)
                if is_new := (progress.step, progress.phase) != at_start:
                    self._save_if_due(forced=ends or overdue)
                if ends:
                    break
                self._resumer.begin_steps(self._folder)
                self._run_steps(target)
            self._say_why_it_ends(target, received, is_new, reopen)
        return dataclasses.replace(self._report(), finished=self._is_over(target))

    @keeping_generators()
    def evaluate(self) -> dict[str, float]:
        """Evaluates the state as it is now, without changing it or writing the results."""
        if not self._observers.evaluates:
            raise ValueError("This Trainer has nothing to evaluate; make it with evaluate=.")
        self._publish_step()
        step, number = self._progress.step, self._progress.evaluations
        context = EvaluationContext(self._mode, self._placement, number, self._poll_signals)
        return self._observers.evaluate(self._state, step, context, self._signals.abandoning)

    def replay(self, step: int) -> Any:
        """Brings the state to where it was just before update `step`, and returns that one's batch.

        It restores the last checkpoint before that step, or starts from the beginning, and trains
        from there with evaluations and hooks. It writes nothing, so it may run beside the job. A
        later call of `train` goes on from the newest checkpoint.
        """
        check_count("step", step, lowest=1)
        with keeping_generators(self.state, self._source), self._replaying(step) as edits:
            while True:
                self._report_step()
                while edits and edits[0].step <= self._progress.step:
                    hyperparameters.assign(found := Inventory(self._state), edits.pop(0).new)
                    self._tracer.notice(self._state, found)
                if self._progress.step >= step - 1:
                    break
                self._run_steps(Target(min([step - 1, *(edit.step for edit in edits)]), None))
            self.step_tensor.assign(step)
            return self._source.peek()

    def explain(self, step: int) -> str:
        """Replays the run, and says where update `step` first becomes NaN or infinite.

        That is the batch, with its rows, or else the first op that makes such a value. The state
        is left as `replay` leaves it.
        """

        def update(batch: Any, step: int, see: Callable) -> dict[str, float]:
            with self._muted(), ordered_sums.while_running():
                return self._tracer.run_watched(self._state, batch, step, see)

        with keeping_generators(self.state, self._source):
            batch = self.replay(step)
            steps = range(self._resumer.replayed_from + 1, step + 1)
            return explain.explain(steps, batch, self._state, self.replay, update, self._exempt)

    # Starting and ending.

    @property
    def _state(self) -> dict[str, Any]:
        """All that a checkpoint holds."""
        own = {
            "rng": self.rng,
            "writer": self.writer,
            "eval_writer": self.eval_writer,
            "hooks": self._observers.hook_states(),
            "metrics": self._metrics,
        }
        return {**self.state, OWN: own}

    def _open_source(self, data: Any) -> Source:
        return open_source(data, self._seed, self._console, self._placement.own_rows)

    def _new_progress(self) -> Progress:
        return Progress()

    def _start_from(self, checkpoint: Checkpoint | None) -> None:
        self._resumer.start_from(checkpoint)

    def _prepare_step(self) -> None:
        self._tracer.prepare(self._state)

    @contextlib.contextmanager
    def _running(self, target: Target, reopen: bool) -> Iterator[None]:
        """Locks the folder and resumes. On leaving, all that was logged and saved is durable."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._placement.running())
            stack.enter_context(ordered_sums.while_running())
            if not stack.enter_context(self._resumer.training(self._state, target, reopen)):
                self._start_from(self._checkpointer.open_newest())
            for problem in machine.problems():
                self._console.warn(problem)
            stack.enter_context(self._checking_repeats())
            stack.callback(self._close)
            try:
                yield
            except NonFiniteError as error:
                raise explain.with_advice(error, self._checkpointer.saved_step) from None

    def _checking_repeats(self) -> contextlib.AbstractContextManager:
        cadence = self._cadence.log_every, self._cadence.evaluate_every
        program = self._tracer.describe_step(), self._observers.names
        return self._repeats.watching(
            None if self._placement.is_remote else self._folder,
            self._progress.step,
            choices=[self._settings.state_dict(), cadence, program],
            values=hyperparameters.read(Inventory(self._state)),
        )

    @contextlib.contextmanager
    def _replaying(self, step: int) -> Iterator[list]:
        self._clock = Clock()
        with contextlib.ExitStack() as stack:
            for context in (self._placement.running(), ordered_sums.while_running(), self._muted()):
                stack.enter_context(context)
            stack.callback(setattr, self, "_logdir", self._logdir)
            self._logdir = self._logdir and stack.enter_context(tempfile.TemporaryDirectory())
            stack.callback(self._observers.close)
            yield stack.enter_context(self._resumer.replaying(self._state, step))

    @contextlib.contextmanager
    def _muted(self) -> Iterator[None]:
        with self.writer.record_every(2**62), self.eval_writer.record_every(2**62):
            yield

    def _close(self) -> None:
        try:
            self._observers.close()
        finally:
            self._publish_step()
            self.writer.sync()
            self.eval_writer.sync()

    def _say_why_it_ends(self, target: Target, received: int, is_new: bool, reopen: bool) -> None:
        step, stopped_by = self._progress.step, self._progress.stopped_by
        if received or not self._is_over(target):
            self._checkpointer.wait()
            why = f"on {signal.Signals(received).name}" if received else "as the time is up"
            kept = self._checkpointer.saved_step == step
            saved = " The run is saved; run the same command again to go on." * kept
            self._console.say(f"Stopping at step {step} {why}.{saved}")
        elif is_new:
            return
        elif stopped_by and not target.is_reached(step, self._source):
            how = "use a higher target" if reopen else "use reopen=True (--reopen)"
            self._console.say(f"{stopped_by} stopped this run at step {step}. To go on, {how}.")
        elif step:
            self._console.say(f"The run is at step {step}, so there is nothing to do for {target}.")

    # The loop.

    def _run_steps(self, target: Target) -> None:
        """Runs steps until the next thing is due, or the clock asks for a cut."""
        progress, before = self._progress, self._progress.step
        if self._source.is_behind:
            with self._signals.abandoning():
                self._source.catch_up()
        self._source.prepare()
        if not self._tracer.is_ready:
            self._prepare_step()
        if not self._source.taken:
            self._metrics.reset()
        last = target.last_step(before, self._source)
        room = min(self._cadence.steps_to_next(before), target.steps_left(before))
        count, started = int(min(room, self._clock.loop_length)), time.perf_counter()
        with self._tracer.running():
            for done, results in self._engine.run(self._source, before + 1, count):
                self._repeats.add("train", progress.step + 1, results)
                progress.add(done, results, self._exempt)
        self._clock.record_loop(progress.step - before, time.perf_counter() - started)
        self._show_steps(last)

    def _show_steps(self, last: float | None) -> None:
        self._console.show_steps(self._progress.step, last, self._train_results())

    def _finish_step(self, target: Target) -> None:
        """Does what is due after a step and not yet done."""
        self._report_step()
        is_last = self._is_over(target) and not self._resumer.is_past
        if is_last and self._progress.phase < Phase.CONCLUDED:
            self._conclude(logged=self._due().log)
            self._progress.record_conclusion()

    def _report_step(self) -> None:
        """Evaluates, calls the hooks and logs, as far as the cadences ask for it."""
        progress, due, stopped_by = self._progress, self._due(), None
        if due.done is not Phase.UPDATED:
            return
        if due.evaluate:
            progress.record_evaluation(results := self.evaluate(), provisional=False)
            self._repeats.add("eval", progress.step, {k: [v] for k, v in results.items()})
        if due.log or due.evaluate:
            report = self._report(logs=due.log)
            stopped_by = self._call_hooks(report)
            self._write(report, logs=due.log, evaluated=due.evaluate)
        progress.record_report(logged=due.log, stopped_by=stopped_by)
        if stopped_by:
            self._console.say(f"{stopped_by} stopped the run at step {progress.step}.")

    def _conclude(self, *, logged: bool) -> None:
        """Adds what the last step lacks of a summary and an evaluation, provisionally.

        The state is put back afterwards, and the writers with it. So a run that continues from
        here hides these points, and goes on as if it had never ended.
        """
        was_evaluated = self._progress.eval is not None
        evaluates = self._observers.evaluates and not was_evaluated
        if logged and not evaluates:
            return
        before = self._snapshot()
        if evaluates:
            self._progress.record_evaluation(self.evaluate(), provisional=True)
        values = hyperparameters.attributes(before.inventory)
        report = self._report(logs=not logged, provisional=True)
        if not (logged or was_evaluated):
            self._call_hooks(report)
        elif evaluates:
            # They may want the evaluation, but have already had their say in `train/`.
            self._call_hooks(dataclasses.replace(report, writer=SummaryWriter(None)))
        self._write(report, logs=not logged, evaluated=evaluates)
        before.restore()
        hyperparameters.assign(before.inventory, values)
        self._tracer.notice(self._state, before.inventory)

    def _save_if_due(self, *, forced: bool) -> None:
        progress, due, ranking = self._progress, self._due(), {}
        if self._ranked_by and due.done >= Phase.REPORTED:
            report = self._report(logs=due.log or due.done is Phase.CONCLUDED)
            if (value := report.metric(self._ranked_by)) is not None:
                ranking[self._ranked_by] = value
        if forced or ranking or due.save:
            found = Inventory(self._state)
            check_finite(found, progress.step)
            self._tracer.notice_steps(found)
            record = self._record(found)
            self._repeats.mark_save(progress.step, hyperparameters.read(found))
            self._checkpointer.save(progress.step, record, (progress.eval or {}) | ranking)
            self._clock.record_save()

    def _record(self, found: Inventory) -> dict[str, Any]:
        copies = self._placement.gather_copies(self._state, self._audit.written)
        return self._resumer.record(found, self._audit.written) | {"copies": copies}

    def _due(self) -> Due:
        due = self._progress.due(self._cadence, self._source.between_epochs)
        return (
            due if self._observers.evaluates or not due.evaluate else due._replace(evaluate=False)
        )

    def _is_over(self, target: Target) -> bool:
        ended = bool(self._progress.stopped_by) or self._resumer.is_past
        return ended or target.is_reached(self._progress.step, self._source)

    def _agree_with_peers(self) -> tuple[int, bool, bool]:
        """The signal, whether the time is up, and whether a timed save is due.

        Peers must act alike, whatever they saw.
        """
        clock = self._clock
        overdue = self._cadence.save_every is None and clock.save_is_due()
        received, time_is_up, late, shortest = self._placement.highest(
            self._signals.received, clock.time_is_up(), overdue, -clock.loop_length
        )
        clock.limit_loop(-shortest)
        self._signals.adopt(received)
        return received, bool(time_is_up), bool(late)

    def _poll_signals(self) -> None:
        if self._placement.highest(self._signals.received)[0]:
            raise Abandoned

    # Hooks and summaries.

    def _report(self, *, logs: bool = True, provisional: bool = False) -> Report:
        progress = self._progress
        return Report(
            step=progress.step,
            epoch=finished_epochs(self._source),
            train=self._train_results(),
            eval=None if progress.eval is None else dict(progress.eval),
            writer=self.writer,
            eval_writer=self.eval_writer,
            logdir=self._logdir,
            provisional=provisional,
            stopped=bool(progress.stopped_by),
            _logs=logs,
            _has_evaluator=self._observers.evaluates,
        )

    def _train_results(self) -> dict[str, float]:
        return self._metrics.correct(self._progress.means())

    def _snapshot(self) -> Snapshot:
        return self._observers.snapshot(self._state)

    def _publish_step(self) -> None:
        self.writer.global_step = self.eval_writer.global_step = self._progress.step
        self.step_tensor.assign(self._progress.step, read_value=False)

    def _call_hooks(self, report: Report) -> str | None:
        """Returns the name of the hook that has stopped the run, if one has."""
        if not self._observers.has_hooks:
            return None
        self._publish_step()
        return self._observers.call_hooks(self._state, report)

    def _write(self, report: Report, *, logs: bool, evaluated: bool) -> None:
        if logs:
            self.writer.scalars(report.train, step=report.step)
            if rate := self._clock.take_rate():
                self.writer.scalar("time/steps_per_second", rate, step=report.step)
        if evaluated and report.eval is not None:
            self.eval_writer.scalars(report.eval, step=report.step)
            epoch = f" (epoch {report.epoch})" if self._source.between_epochs else ""
            self._console.say(f"step {report.step}{epoch}  eval: {format_results(report.eval)}")
