"""Run: the folder, the step, the writers and the record of one training run."""

import contextlib
import dataclasses
import os
import shlex
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from checkpointing import Checkpoint, Keep, MismatchError
from summaries import SummaryWriter
from trainers import draws
from trainers.errors import ChangedError, NonFiniteError, TrainingError
from trainers.report import Report, direction
from trainers.run import heartbeat
from trainers.run.admission import Admission
from trainers.run.attempts import AttemptLog
from trainers.run.checkpoints import Checkpoints, Peers
from trainers.run.console import Console
from trainers.run.folder import RunFolder
from trainers.run.gauges import Gauges
from trainers.run.identity import Identity
from trainers.run.journal import Journal
from trainers.run.outside import Outside
from trainers.run.progress import Progress
from trainers.run.record import Record
from trainers.run.schedule import Cadence, Clock, Due, Pace, Target, finished_epochs
from trainers.run.settings import differences, without_paths
from trainers.run.signals import Abandoned, Signals, describe
from trainers.run.stages import Edit, Stages
from trainers.run.waypoints import Waypoints
from trainers.seeding import is_seeded
from trainers.sources.base import Listener, Position, Source


@dataclasses.dataclass(frozen=True)
class Options:
    """What the user has asked of a run. `Trainer` describes these.

    Attributes:
        family: The same for all the calls that were given one logdir, whichever folder each got.
    """

    logdir: str | os.PathLike[str] | None
    cadence: Cadence
    keep: Keep
    config: Any
    allow_changes: bool
    quiet: bool
    family: str = ""


class Interruption(NamedTuple):
    """What cuts into a run from outside. All peers see the same one."""

    signal: int
    time_is_up: bool
    save_is_overdue: bool

    @property
    def ends_call(self) -> bool:
        return bool(self.signal) or self.time_is_up


class Run:
    """Decides when to log, to save and to end, and whether a start may go on from a checkpoint.

    Args:
        settings: What must stay the same for a resume.
        environment: Gives what should stay the same for an exact one.
        open_source: Makes the source of batches, given whom to tell what it finds.

    Attributes:
        folder: The run's folder, if this process writes it.
        evaluates: There is something to evaluate. Whoever drives the run sets this.
        logs_evaluations: `eval/` has curves, or is going to. Whoever knows that early sets this.
        directions: Gives, for each Keras metric that says so, whether its "min" or "max" is best.
        identity: What the run computes. Whoever drives the run sets this.
        is_past: The run has gone beyond this call's target, so the call is an earlier stage of a
            script that has been restarted.
    """

    def __init__(
        self,
        options: Options,
        *,
        settings: dict[str, Any],
        environment: Callable[[], dict[str, Any]],
        peers: Peers,
        open_source: Callable[[Listener], Source],
    ) -> None:
        self.options, self.settings, self._environment = options, settings, environment
        self._peers, self.evaluates, self.logs_evaluations = peers, False, False
        self.directions: Callable[[], Mapping[str, str]] = dict
        shared = None if options.logdir is None else RunFolder(options.logdir)
        self.folder = folder = shared if peers.is_chief else None
        self.logdir = folder.location if folder else None
        self.writer = SummaryWriter(folder / "train" if folder else None)
        self.eval_writer = SummaryWriter(folder / "eval" if folder else None)
        self.checkpoints = Checkpoints(shared, peers)
        self.console = Console(options.quiet or not peers.is_chief, folder)
        self.signals = Signals(may_abandon=not peers.has_peers)
        self._attempt = AttemptLog(folder)
        self.admission = Admission(
            options.allow_changes, shared, peers, self.console, self._attempt
        )
        self.journal = Journal(
            self.console, lambda: self.admission.permits or bool(self.console.doubt)
        )
        self.identity, self.outside, self.waypoints = Identity(), Outside(), Waypoints(folder)
        self.say, self.warn, self.show_skip = (
            self.console.say,
            self.console.warn,
            self.console.show_skip,
        )
        self.source = open_source(self)
        self.gauges, self._pace = Gauges(self.source), Pace()
        self.progress, self.stages, self.clock = Progress(), Stages(), Clock()
        self.is_past, self.is_seeded = False, is_seeded()
        self._config_is_written = False
        self._resumed_at: int | None = None
        self._inexact: tuple[int, str] | None = None
        self._why_stopped = ""
        self._muting = contextlib.ExitStack()

    # Starting.

    @contextlib.contextmanager
    def opened(self, state: Mapping[str, Any], target: Target, reopen: bool) -> Iterator[None]:
        """Locks the folder for one call. On leaving, all that was logged and saved is durable."""
        keep = self.options.keep
        if keep.metric and not keep.mode:
            keep = dataclasses.replace(keep, mode=direction(keep.metric, self.directions()))
        with self.checkpoints.opened(state, keep), self.console.opened(), self._recorded(target):
            self.stages.begin(target, reopen)
            self.gauges.follow(state)
            self._muting.close()
            try:
                yield
            finally:
                self.writer.sync()
                self.eval_writer.sync()
                self.waypoints.flush()
                self.checkpoints.wait()
        if self.is_past:  # What the script logs before its next stage, it has logged before.
            self._muting.enter_context(self.muted())

    @contextlib.contextmanager
    def _recorded(self, target: Target) -> Iterator[None]:
        attempt, signals = self._attempt, self.signals
        attempt.begin(str(target), self._environment(), heartbeat.this_process())
        outcome, self._why_stopped, self._pace = "stopped", "", Pace()
        try:
            with heartbeat.beating(self.folder, attempt.id, self._pace, signals.request_stop):
                yield
            outcome = "stopped" if self._why_stopped else "finished"
        except Exception as error:
            misfits = isinstance(error, MismatchError) and not self.clock.has_trained
            outcome = "refused" if misfits or isinstance(error, ChangedError) else "failed"
            self._why_stopped = f"{type(error).__name__}: {getattr(error, 'problem', error)}"
            raise
        finally:
            step, total, why = self.progress.step, self._pace.total, self._why_stopped
            if outcome == "finished" and (who := self.progress.stopped_by):
                why = f"{who} ended it"
            elif outcome == "finished":
                total = step
            elif signals.received and not why:
                why = describe(signals.received)
            attempt.note(target=str(self.stages.target))
            attempt.end(outcome, why.strip()[:1000], step, total)

    def start_afresh(self) -> None:
        """For a folder without a checkpoint."""
        self.checkpoints.start_afresh()
        if self.folder:
            draws.keep(self.folder)
        if self.folder and not self.is_seeded:
            self.console.say(
                "This script has no seed. With set_seed(0) at its top, a restart would not be "
                "refused for a split or a constant that it draws at random."
            )

    def admit(self, record: Record, changes: Iterable[str] = ()) -> None:
        """Refuses to go on from a record with other settings, or with these other changes."""
        self._config_is_written = False
        self._resumed_at, self._inexact = record.progress.step, record.inexact
        saved, now = dict(record.settings), self._environment()
        before = {k: now.get(k) if v is None else v for k, v in record.environment.items()}
        if before.get("gpus") != now.get("gpus") and "eager" not in (saved["mode"], self.mode):
            saved["mode"] = self.mode  # Keras turns XLA on by itself where it finds a GPU.
        self.admission.begin(record.progress.step, (self.identity.digest, self.settings))
        self.admission.judge([*differences(saved, self.settings), *changes])
        if outside := "; ".join(differences(before, now)):
            self.console.warn(f"The resume may not be bit-exact: {outside}.")

    def has_libraries_of(self, record: Record) -> bool:
        now = self._environment()
        versions = (name for name in ("keras", "tensorflow", "torch", "jax") if name in now)
        return all(record.environment.get(name) == now[name] for name in versions)

    def data_has_changed(self, change: str) -> None:
        """For what only reading the data shows."""
        if not self.admission.allowed and not self.outside.steers_data:
            self.admission.judge([change], alone=True)
            self.admission.keep()
            self.stages.edits.append(Edit(self.progress.step, None, {"given": {}}, {}, change))

    @property
    def mode(self) -> str:
        return self.settings["mode"]

    def go_to(self, progress: Progress, data: dict[str, Any]) -> None:
        """Sets the count and the position in the data."""
        self.progress = progress
        with self.signals.abandoning():
            self.source.seek(data | {"step": progress.step})

    def has_passed_target(self, step: int, position: Source | Position) -> bool:
        stage_end = self.stages.end_of_this_stage()
        ended_earlier = stage_end is not None and stage_end.step < step
        return ended_earlier or self.stages.target.is_passed(step, position)

    def end_of_stage(self) -> Checkpoint | None:
        """The checkpoint at which a call with this target has ended, or would have."""
        target, stage_end = self.stages.target, self.stages.end_of_this_stage()
        if (step := stage_end.step if stage_end else target.steps) is not None:
            return self.checkpoints.open_at(step)
        return self.checkpoints.open_where(
            lambda x: target.is_reached(0, x.position) and not target.is_passed(0, x.position)
        )

    def beyond_target(self, step: int) -> TrainingError:
        folder, target = self.checkpoints.folder, self.stages.target
        if folder is None:
            return TrainingError(f"This run is at step {step}, and cannot go back to {target}.")
        name = shlex.quote(str(folder))
        return TrainingError(
            f"The run in {folder} is at step {step}, which is beyond {target}.",
            "To get its newest weights, give the target that it has reached. For those of an "
            f"earlier checkpoint, use `stepkeeper fork {name} NEW --step N` or `stepkeeper rewind "
            f"{name} --step N`. `stepkeeper checkpoints list {name}` shows which are kept.",
        )

    def checking_repeats(
        self, program: object, values: Mapping[str, object]
    ) -> contextlib.AbstractContextManager:
        """Inside, results go to the journal, and are compared with an earlier attempt's."""
        cadence = self.options.cadence
        settings = without_paths(self.settings), self.identity.digest
        choices = settings, self._environment(), cadence.log_every, cadence.evaluate_every
        folder = None if self._peers.is_remote else self.folder
        self.gauges.restart()
        self._attempt.note(first_step=self.progress.step, target=str(self.stages.target))
        return self.journal.watching(folder, self.progress.step, [choices, program], values)

    def write_config(self) -> None:
        """Records the config, before the first step that runs under it."""
        if self.folder and not self._config_is_written:
            self.folder.record_config(self.settings["config"], evaluates=self.logs_evaluations)
        self._config_is_written = True

    def _keep_config_with_evaluations(self) -> None:
        """For those that nobody has announced, as when a hook logs to `eval_writer`."""
        is_in_train = self._config_is_written and not self.logs_evaluations
        if is_in_train and self.eval_writer.state_dict()["streams"]:
            self.logs_evaluations, self._config_is_written = True, False
            self.write_config()

    # Steps.

    def steps_to_run(self, target: Target) -> int:
        """How many steps may run before something is due, or the clock asks for a cut."""
        step = self.progress.step
        room = min(self.options.cadence.steps_to_next(step), target.steps_left(step))
        return int(min(room, self.clock.loop_length))

    def add_steps(
        self, count: int, results: Mapping[str, Sequence[float]], running: Collection[str]
    ) -> None:
        """Counts finished steps. The results under the `running` keys are means already."""
        self.journal.add("train", self.progress.step + 1, results)
        self.progress.add(count, results, running)

    def add_evaluation(self, results: dict[str, float]) -> None:
        self.progress.record_evaluation(results)
        self.journal.add("eval", self.progress.step, {k: [v] for k, v in results.items()})

    def due(self) -> Due:
        due = self.options.cadence.due(self.progress.step, self.source.between_epochs)
        return due if self.evaluates else due._replace(evaluate=False)

    def report(self, *, logs: bool = True, provisional: bool = False) -> Report:
        progress = self.progress
        return Report(
            step=progress.step,
            epoch=finished_epochs(self.source),
            train=progress.summary(),
            eval=None if progress.eval is None else dict(progress.eval),
            writer=self.writer,
            eval_writer=self.eval_writer,
            logdir=self.logdir,
            provisional=provisional,
            stopped=bool(progress.stopped_by),
            _logs=logs,
            _has_evaluator=self.evaluates,
            _directions=self.directions,
        )

    def write_summary(self, results: Mapping[str, float]) -> None:
        step = self.progress.step
        readings = self.gauges.read(step, self.options.cadence.log_every) if self.folder else {}
        self.writer.scalars({**readings, **results}, step=step)
        if rate := self.clock.take_rate():
            self.writer.scalar("time/steps_per_second", rate, step=step)

    def show_steps(self) -> None:
        self._update_pace()
        self.console.show_steps(self._pace, self.progress.summary)

    def _update_pace(self) -> None:
        if self.clock.has_trained:
            self._pace.update(self.progress.step, self.stages.target, self.source)

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        with self.writer.muted(), self.eval_writer.muted():
            yield

    # Saving and ending.

    def save(self, metrics: Mapping[str, float], *, again: bool = False, **more: Any) -> None:
        """Starts a save. `more` are the fields of the record that the run does not know itself."""
        self._keep_config_with_evaluations()
        if self._resumed_at is not None and self.console.doubt:
            self._inexact = self._inexact or (self._resumed_at, self.console.doubt)
        record = Record(
            progress=self.progress,
            data=self.source.state_dict(),
            settings=self.settings,
            environment=self._environment(),
            target=str(self.stages.target),
            edits=self.stages.edits,
            identity=self.identity,
            inexact=self._inexact,
            **more,
        )
        self.checkpoints.save(record, metrics, again=again)

    def interruption(self) -> Interruption:
        """Peers must act alike, whatever each has seen. So every peer must call this."""
        clock = self.clock
        self._update_pace()
        overdue = self.options.cadence.save_every is None and clock.save_is_due()
        received, time_is_up, late, shortest = self._peers.highest(
            self.signals.received, clock.time_is_up(), overdue, -clock.loop_length
        )
        clock.limit_loop(-shortest)
        self.signals.adopt(received)
        return Interruption(received, bool(time_is_up), bool(late))

    def poll_signals(self) -> None:
        """Abandons the work under way if any peer has had a signal."""
        if self._peers.highest(self.signals.received)[0]:
            raise Abandoned

    @property
    def is_over(self) -> bool:
        ended = bool(self.progress.stopped_by) or self.is_past
        return ended or self.stages.target.is_reached(self.progress.step, self.source)

    def non_finite(self, problem: str, step: int, key: str | None = None) -> NonFiniteError:
        """The error for a value that is NaN or infinite, with the way back."""
        saved_step = self.checkpoints.saved_step
        last = f"The last good checkpoint is step {saved_step}."
        if saved_step is None:
            last = "There is no checkpoint to go back to."
        error = NonFiniteError(f"{problem} {last}", step, key)
        error.remedy = "Try a lower learning rate, or clip the gradients."
        if saved_step is not None:
            error.remedy = (
                "Its weights may have begun to diverge, so start again in another logdir, with a "
                "lower learning rate or clipped gradients. Or go back to an earlier checkpoint "
                "with `stepkeeper rewind`, and lower the rate there."
            )
        return error

    def say_why_it_stops(self, received: int) -> None:
        """For a call that ends before its run does."""
        self.checkpoints.wait()
        step = self.progress.step
        why = describe(received) if received else "as the time is up"
        is_saved = self.checkpoints.saved_step == step
        saved = " The run is saved; run the same command again to go on." if is_saved else ""
        self._why_stopped = why
        self.console.say(f"Stopping at step {step} {why}.{saved}")
