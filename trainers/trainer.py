"""The Trainer: its public methods, and the program that it gives the loop."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from checkpointing import Keep
from checkpointing.internal import Inventory
from summaries import SummaryWriter
from trainers.changes import hyperparameters, identify
from trainers.checks import explain, machine
from trainers.checks.finite import first_bad_result
from trainers.engine.placement import Placement
from trainers.engine.strategies import place
from trainers.errors import NonFiniteError
from trainers.keras_metrics import directions
from trainers.loop import Loop
from trainers.observers import Evaluate, Observers, by_prefix, require_callable
from trainers.replay import Replay, Start
from trainers.report import Hook, Report
from trainers.run import lineage, naming
from trainers.run.folder import RunFolder
from trainers.run.identity import Identity
from trainers.run.record import OWN, Record
from trainers.run.run import Options, Run
from trainers.run.schedule import Cadence, Due, Target, check_count
from trainers.run.settings import as_json
from trainers.running_metrics import RunningMetrics
from trainers.seeding import current_seed, keeping_generators
from trainers.sources import open_source
from trainers.sources.reach import Reach
from trainers.sources.tf_internals import undistributed
from trainers.stepper import new_run
from trainers.tf_stepper import TensorFlowStepper
from trainers.watch.description import Description


class Trainer:
    """Runs `train_step` over `data` so that a killed run resumes to the same weights and curves.

    Args:
        train_step: Takes a batch, updates the state, and returns a dict of scalars.
        data: `Arrays`, a `tf.data.Dataset`, a loader or another re-iterable of batches, a function
            from the epoch number to one of those, or None for a step that needs no data.
        state: Everything that the step changes, by name, as `CheckpointManager` takes it.
        logdir: The run's folder or URL. None trains without writing. `{id}` in it becomes a
            digest of what the run computes.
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
        allow_changes: Resume although the program, the data or a setting has changed. An
            optimizer or a hook that the checkpoint does not fit then starts afresh.
        allow_non_finite: Keys of the step's results, or of the state's variables, that
            may be NaN or infinite.
        quiet: Print nothing.

    Attributes:
        state: As given.
        logdir: The run's folder or URL, with `{id}` filled in.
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
        machine.require_tensorflow_backend("A Trainer")
        require_callable("train_step", train_step)
        if not isinstance(state, Mapping):
            raise TypeError(f'state is a {type(state).__name__}; give a dict: {{"model": model}}.')
        if OWN in state:
            raise ValueError(f"The name {OWN!r} in state is the Trainer's own; choose another.")
        self._exempt = [allow_non_finite] if isinstance(allow_non_finite, str) else allow_non_finite
        cadence = Cadence(log_every, evaluate_every, save_every)
        hooks = list(hooks)
        for name, values in {"evaluate": by_prefix(evaluate).values(), "hooks": hooks}.items():
            for value in values:
                require_callable(name, value)
        data = undistributed(data)
        script = Script(train_step, data, state, by_prefix(evaluate), hooks)
        family = "" if logdir is None else RunFolder(logdir).absolute
        if logdir is not None and naming.has_id(logdir):
            logdir = script.folder(logdir, family, [as_json(config), mode, current_seed()])
        self.logdir = None if logdir is None else os.path.expanduser(logdir)
        options = Options(logdir, cadence, keep, config, allow_changes, quiet, family)
        placement = place(strategy, mode, peer_timeout)
        self._run = run = new_run(
            options,
            mode,
            placement,
            lambda listener: open_source(data, current_seed(), listener, placement),
            machine.environment,
        )
        self._program = program = TrainerProgram(script, run, placement, self._exempt)
        self._stepper = stepper = program.stepper
        self._loop = Loop(run, stepper, program)
        self._replay = Replay(run, stepper, program, self._loop)
        self.state, self.rng, self.step_tensor = state, stepper.rng, stepper.step_tensor
        self.writer, self.eval_writer = run.writer, run.eval_writer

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
        `stepkeeper stop` saves it, and then raises `SystemExit`.

        Args:
            max_seconds: Save and return once this call has taken so long. The next call goes on.
            reopen: Go on although a hook has stopped the run.

        Returns:
            The run at its last step. `finished` is False if the time ran out first.

        Raises:
            NonFiniteError: A result or a trainable variable is NaN or infinite.
            ChangedError: The run in `logdir` has another program, other data or other settings.
            TrainingError: The run is beyond this target, or the step does something that could
                not be resumed.
        """
        try:
            self._loop.train(Target(steps, epochs), max_seconds, reopen)
        except NonFiniteError as error:
            error.remedy += f" In Python, print(trainer.explain({error.step})) finds the cause."
            raise
        return dataclasses.replace(self._program.report(), finished=self._run.is_over)

    @keeping_generators()
    def evaluate(self) -> dict[str, float]:
        """Evaluates the state as it is now, without changing it or writing the results."""
        if not self._run.evaluates:
            raise ValueError("This Trainer has nothing to evaluate; make it with evaluate=.")
        self._stepper.notice_changes()
        return self._program.observers.evaluate()

    def replay(self, step: int) -> Any:
        """Brings the state to where it was just before update `step`, and returns that one's batch.

        It restores the last checkpoint before that step, or starts from the beginning, and trains
        from there with evaluations and hooks. It writes nothing, so it may run beside the job. A
        later call of `train` goes on from the newest checkpoint.
        """
        check_count("step", step, lowest=1)
        return self._replay.up_to(step)

    def explain(self, step: int) -> str:
        """Replays the run, and says where update `step` first becomes NaN or infinite.

        That is the batch, with its rows, or else the first op that makes such a value. The state
        is left as `replay` leaves it.
        """

        stepper = self._stepper

        def update(batch: Any, step: int, see: Callable) -> dict[str, float]:
            with self._run.muted():
                return stepper.tracer.run_watched(stepper.state, batch, step, see)

        with stepper.running():
            batch = self.replay(step)
            steps = range(self._replay.first_step, step + 1)
            state, first_non_finite = stepper.state, stepper.first_non_finite
            return explain.explain(
                steps, batch, state, self.replay, update, first_non_finite, self._exempt
            )


@dataclasses.dataclass(frozen=True)
class Script:
    """The user's part of a Trainer. The evaluators go by the prefix of their results."""

    step: Callable
    data: Any
    state: Mapping[str, Any]
    evaluators: dict[str, Any]
    hooks: list[Hook]

    @functools.cached_property
    def steering_hooks(self) -> dict[str, Hook]:
        return identify.steering(self.hooks, self.step, self.state, self.data)

    def describe(self) -> Description:
        evaluators = {f"evaluate {k}".rstrip(" /"): x for k, x in self.evaluators.items()}
        step = {"train_step": self.step}
        return identify.describe_program(
            self.state, step, self.data, evaluators, self.steering_hooks
        )

    def folder(self, logdir: str | os.PathLike[str], family: str, settings: list) -> str:
        """Fills in `{id}`. A later stage of a script gets the folder of its first."""
        inventory = Inventory(self.state)
        if earlier := lineage.earlier_call(family, inventory.variables.values()):
            return earlier.folder.location
        identity = Identity(self.describe(), identify.start_of(inventory))
        return naming.fill_in(logdir, identity, [settings, hyperparameters.settings(inventory)])


class TrainerProgram:
    """The `Program` of a Trainer: the user's step, and after it the evaluation and the hooks."""

    has_stages = True
    has_diverged = False  # A result that is not finite raises at once.
    has_restored_values = False

    def __init__(
        self, script: Script, run: Run, placement: Placement, exempt: Collection[str]
    ) -> None:
        train_step, state, self.describe = script.step, script.state, script.describe
        self._script, self._run, self._exempt = script, run, exempt
        others = [train_step, *script.evaluators.values(), *script.hooks]
        if run.source.places and Reach(*others).uses_global_generators:
            run.source.take_turns()
        self.stepper = stepper = TensorFlowStepper(
            train_step, state, self._own_state, run, placement, exempt
        )
        self.observers = observers = Observers(script.evaluators, script.hooks, run, stepper)
        self._metrics = RunningMetrics(
            train_step, "train_step", lambda: stepper.inventory().parts.values()
        )
        self._start = Start(run, stepper)
        self.names, run.evaluates = observers.names, observers.evaluates
        run.logs_evaluations = run.evaluates
        run.directions = lambda: (
            directions(Inventory(state).parts.values()) | observers.directions()
        )

    def _own_state(self) -> dict[str, Any]:
        return {"hooks": self.observers.hook_states(), "metrics": self._metrics.compiled}

    def problems(self) -> Iterator[str]:
        return machine.problems()

    def follow(self) -> None:
        if self._run.checkpoints.folder:
            self.observers.follow(self._script.steering_hooks.values())

    def changes(self, record: Record) -> list[str]:
        return []

    @contextlib.contextmanager
    def starting(self, record: Record | None) -> Iterator[None]:
        if record is None:
            self._start.restore()  # A replay may have gone before.
        yield

    def prepare(self) -> None:
        self.stepper.prepare()
        self._metrics.follow(self.stepper.engine.function)
        self._start.keep()

    def needs_first_save(self) -> bool:
        return False

    def run_steps(self, target: Target) -> None:
        run, stepper = self._run, self.stepper
        stepper.catch_up()
        with run.source.waiting():
            run.source.prepare()
        if not stepper.tracer.is_ready:
            self.prepare()
        if not run.source.taken:
            self._metrics.reset()
        target.last_step(run.progress.step, run.source)  # Refuses epochs of endless data.
        with stepper.blocks(run.steps_to_run(target)) as blocks:
            for count, results in blocks:
                self._check(results)
                run.add_steps(count, results, self._metrics.running_keys(results))
        run.show_steps()

    def _check(self, results: Mapping[str, list[float]]) -> None:
        if bad := first_bad_result(results, (key for key in results if key not in self._exempt)):
            index, key, value = bad
            step = self._run.progress.step + index + 1
            problem = f"train_step returned {value} for {key!r} at step {step}."
            error = self._run.non_finite(problem, step, key)
            error.remedy += f" If that value is meant, pass allow_non_finite=[{key!r}]."
            raise error

    def finish_step(self, due: Due) -> str | None:
        if due.evaluate:
            self._run.add_evaluation(self.observers.evaluate())
        if not (due.log or due.evaluate):
            return None
        report = self.report(logs=due.log)
        stopped_by = self.observers.call_hooks(report)
        self._write(report, logs=due.log, evaluated=due.evaluate)
        return stopped_by

    def conclude(self, *, logged: bool) -> None:
        progress = self._run.progress
        was_evaluated = progress.eval is not None
        evaluates = self._run.evaluates and not was_evaluated
        if not self._run.evaluates:
            self._say(self.report())
        if logged and not evaluates:
            return
        with self.stepper.undoing():
            if evaluates:
                progress.record_evaluation(self.observers.evaluate(), provisional=True)
            report = self.report(logs=not logged, provisional=True)
            if not (logged or was_evaluated):
                self.observers.call_hooks(report)
            elif evaluates:
                # They may want the evaluation, but have already had their say in `train/`.
                self.observers.call_hooks(dataclasses.replace(report, writer=SummaryWriter(None)))
            self._write(report, logs=not logged, evaluated=evaluates)

    def report(self, *, logs: bool = True, provisional: bool = False) -> Report:
        report = self._run.report(logs=logs, provisional=provisional)
        report.train = self._metrics.compiled.correct(report.train)
        return report

    def _write(self, report: Report, *, logs: bool, evaluated: bool) -> None:
        run = self._run
        if logs:
            run.write_summary(report.train)
        if evaluated and report.eval is not None:
            run.eval_writer.scalars(report.eval, step=report.step)
            self._say(report)

    def _say(self, report: Report) -> None:
        epoch = report.epoch if self._run.source.between_epochs else None
        self._run.console.say_results(report.step, epoch, report.train, report.eval or {})

    def score(self, metric: str, *, logged: bool) -> float | None:
        return self.report(logs=logged).metric(metric)

    def record(self, inventory: Inventory) -> dict[str, Any]:
        return {}

    def explain_stop(self) -> str:
        progress = self._run.progress
        how = "use a higher target" if self._run.stages.reopens else "use reopen=True (--reopen)"
        return f"{progress.stopped_by} stopped this run at step {progress.step}. To go on, {how}."

    def close(self) -> None:
        self.observers.close()
