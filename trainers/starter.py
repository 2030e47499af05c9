"""Brings a run to where a call goes on from: the start, a checkpoint, or the end of a stage."""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from checkpointing import Checkpoint
from trainers.changes import identify
from trainers.changes.hyperparameters import Hyperparameters
from trainers.errors import ChangedError, TrainingError
from trainers.program import Program
from trainers.run import lineage, naming
from trainers.run.identity import GRAPH, STEP, Identity, as_given
from trainers.run.record import OWN, Record
from trainers.run.record import STEP as OUTSIDE_OF_STEP
from trainers.run.run import Run
from trainers.run.settings import describe_values, is_rate
from trainers.run.stages import Change
from trainers.stepper import Stepper
from trainers.variables import Variable, value_of
from trainers.watch import digests
from trainers.watch.description import Entry


class _Left(NamedTuple):
    """The loop's part of a `Leftover`.

    Attributes:
        half_trained: The variables that a failed call has trained, each with its digest.
    """

    hyperparameters: Hyperparameters
    half_trained: list[tuple[weakref.ref[Variable], str]]


class Starter:
    """Starts each call of one loop, and refuses one whose run has changed."""

    def __init__(self, run: Run, stepper: Stepper, program: Program) -> None:
        self._run, self._stepper, self._program = run, stepper, program
        self._has_trained = self._ends_stage = False
        self._own: lineage.Leftover | None = None  # Of this loop's latest call.
        self._earlier: lineage.Leftover | None = None  # Of any, with these objects and this folder.
        self._restored_step: int | None = None
        # The state is that of the newest checkpoint, with what the script has changed since.
        self.is_current = False

    @contextlib.contextmanager
    def started(self) -> Iterator[bool]:
        """Surrounds a call. Yields whether it has restored a checkpoint."""
        with self.following(), self._stepper.in_control():
            yield self._start()
        self.is_current = not self._run.is_past

    def begin_training(self) -> None:
        """To be called before steps run."""
        if self._ends_stage:
            self._run.checkpoints.keep_as_end_of_stage()
        self._has_trained, self._ends_stage = True, False

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Describes the program as the script has given it, and notes how the call leaves it."""
        run, stepper, program = self._run, self._stepper, self._program
        stepper.follow_step()
        program.follow()
        if (folder := run.checkpoints.folder) is None:
            yield
            return
        earlier = lineage.earlier_call(run.options.family, stepper.objects()) or self._own
        self._earlier = earlier if earlier and earlier.folder.absolute == folder.absolute else None
        run.identity = Identity(program.describe())
        if earlier:
            entries = as_given(run.identity.entries, earlier.left, earlier.identity.entries)
            run.identity = Identity(entries, earlier.identity.start)
        if self._earlier:  # What its hooks have changed is then not taken for the script's doing.
            stepper.hyperparameters = self._earlier.more.hyperparameters
        steps_begun, has_failed = stepper.steps_begun, True
        try:
            yield
            has_failed = False
        finally:
            has_trained = stepper.steps_begun > steps_begun
            if has_trained or not (has_failed and stepper.is_untouched):
                self._leave(
                    finished=not has_failed and run.is_over, failed=has_failed and has_trained
                )

    def _leave(self, *, finished: bool, failed: bool) -> None:
        run, stepper = self._run, self._stepper
        assert run.checkpoints.folder
        written = stepper.written if failed and not stepper.placement.is_remote else []
        self._own = lineage.Leftover(
            objects=list(map(weakref.ref, stepper.objects())),
            folder=run.checkpoints.folder,
            identity=run.identity,
            left=self._program.describe(),
            step=self._restored_step if run.is_past else run.checkpoints.saved_step,
            finished=finished,
            more=_Left(stepper.hyperparameters, [(weakref.ref(v), _digest(v)) for v in written]),
        )
        lineage.leave(run.options.family, self._own)

    @contextlib.contextmanager
    def as_last_call(self) -> Iterator[None]:
        """For work that the latest call has put off, whose changes are no edit of the script."""
        before = self._program.describe() if self._own else {}
        yield
        if self._own:
            left, after = self._own.left, self._program.describe()
            left |= {key: entry for key, entry in after.items() if left.get(key) == before.get(key)}

    # Where to go on from.

    def _start(self) -> bool:
        run, stepper = self._run, self._stepper
        was_current, self.is_current = self.is_current, False
        was_current = was_current and run.checkpoints.is_current()
        run.is_past = was_current and run.has_passed_target(run.progress.step, run.source)
        if was_current and not (run.is_past and run.checkpoints.folder):
            self._log_edit(*stepper.keep_changes())
            if run.is_past:
                raise run.beyond_target(run.progress.step)
        elif newest := run.checkpoints.open_newest():
            return self._go_on_from(newest)
        elif self._has_trained or self._is_half_trained():
            raise TrainingError(
                "An earlier call has left this model half trained, and there is no checkpoint to "
                "go back to. Make the model and its optimizer anew, as your script does."
            )
        else:
            self.start_afresh()
            run.start_afresh()
        return False

    def _is_half_trained(self) -> bool:
        pairs = [(ref(), x) for ref, x in self._earlier.more.half_trained] if self._earlier else []
        return bool(pairs) and all(v is not None and _digest(v) == digest for v, digest in pairs)

    def start_afresh(self) -> None:
        if folder := self._run.checkpoints.folder:
            lineage.forget(folder.absolute)
        with self._program.starting(None):
            self._run.source.prepare()
            self.prepare_once()
        if folder:
            self._run.identity = self._whole_identity()

    def _go_on_from(self, newest: Checkpoint) -> bool:
        run, record = self._run, Record.read(newest)
        run.stages.edits, run.stages.previous = record.edits, record.target
        run.is_past = run.has_passed_target(record.progress.step, record.position)
        stage_end = run.stages.end_of_this_stage()
        if not run.is_past:
            self._resume(newest, record)
        elif self._program.has_stages and (checkpoint := run.end_of_stage()):
            self._resume(checkpoint, Record.read(checkpoint))
        elif stage_end and "values" in stage_end.before:  # Format 2 kept no ends of stages.
            self._resume(
                newest, dataclasses.replace(record, hyperparameters=stage_end.before), check=False
            )
        elif not (run.stages.target.is_reached(0, run.source) and self._stepper.is_untouched):
            self._program.changes(record)
            raise run.beyond_target(record.progress.step)
        return not self._stepper.is_untouched

    # Resuming.

    def _resume(self, checkpoint: Checkpoint, record: Record, *, check: bool = True) -> None:
        """Checks the program, finds the data, traces the step and restores the state."""
        run, stepper = self._run, self._stepper
        old = record.identity if check and not self._is_next_stage(record) else None
        changes = self._differences(old, record) if old else {}
        # Only its graph can tell whether the step's code still computes the same.
        is_sure = any(not key.startswith(STEP) for key in changes)
        if check:
            run.admit(
                record, [*self._program.changes(record), *(changes.values() if is_sure else ())]
            )
        with self._program.starting(record), self._restoring_outside(record):
            run.go_to(record.progress, record.data)
            self.prepare_once()  # Only now, as the data builds the model.
            if check:
                self._check_traced(record, old, step_is_judged=is_sure)
            afresh = stepper.restore(
                checkpoint, record, may_differ=run.admission.permits or not check
            )
            change = stepper.set_hyperparameters(stepper.history(record), as_saved=False)
        self._restored_step = record.progress.step
        run.admission.keep()
        self._announce(change, afresh)

    def _is_next_stage(self, record: Record) -> bool:
        """Whether the script goes on from its own last call, and so means what it has changed."""
        earlier = self._earlier
        if not (earlier and earlier.step == record.progress.step and self._program.has_stages):
            return False
        is_new_target = earlier.finished and record.target != str(self._run.stages.target)
        return is_new_target or earlier is self._own

    def _differences(self, old: Identity, record: Record) -> dict[str, str]:
        return old.differences(
            self._run.identity, same_libraries=self._run.has_libraries_of(record)
        )

    @contextlib.contextmanager
    def _restoring_outside(self, record: Record) -> Iterator[None]:
        """It comes before the rest, since the data may read those values."""
        self._run.outside.load_state_dict(record.outside)
        try:
            yield
        except ChangedError:
            self._run.outside.load_state_dict({})
            raise

    def _check_traced(self, record: Record, old: Identity | None, *, step_is_judged: bool) -> None:
        """Judges what only the traced step shows: its graph, its weights and its rates."""
        run = self._run
        is_fresh = self._stepper.is_untouched and not self._earlier
        run.identity = self._whole_identity() if is_fresh else run.identity
        changes = self._new_values(record) if not self._is_next_stage(record) else []
        if old and not step_is_judged:
            changes += self._differences(old, record).values()
        weights = self._other_weights(old, record) if old and is_fresh else []
        run.admission.judge(changes + weights)
        if run.is_over and not run.is_past:
            run.source.verify()
        if record.identity and not weights:
            graphs = {k: x for k, x in record.identity.entries.items() if k == STEP + GRAPH and old}
            entries = ({} if run.admission.allowed else graphs) | run.identity.entries
            run.identity = Identity(entries, record.identity.start)

    def _whole_identity(self) -> Identity:
        """With the graph and the weights, which are there once the step has been traced."""
        run, stepper = self._run, self._stepper
        inventory = stepper.inventory()
        entries = {key: x for key, x in run.identity.entries.items() if key != STEP + GRAPH}
        is_as_given = not (
            run.outside.has_changed(OUTSIDE_OF_STEP) or self._program.has_restored_values
        )
        if (
            is_as_given
            and not stepper.placement.strategy
            and (graph := stepper.engine.digest(inventory))
        ):
            entries[STEP + GRAPH] = Entry("the step", graph)
        return Identity(entries, identify.start_of(inventory))

    def _other_weights(self, old: Identity, record: Record) -> list[str]:
        folder = self._run.checkpoints.folder
        assert folder
        # `fit` would give a fold or a trial of a loop the run of the one before it.
        is_second = lineage.was_used(folder.absolute) and not self._program.has_stages
        keys = naming.other_weights(folder, old.start, self._run.identity.start, is_second)
        keys = [key for key in keys if key not in (record.hyperparameters or {}).get("values", {})]
        more = f" and {len(keys) - 1} more" * (len(keys) > 1)
        whose = ", from those of another model of this process" * is_second
        return [f"the starting weights differ{whose}, in {keys[0]}{more}"] if keys else []

    def _new_values(self, record: Record) -> list[str]:
        """A new learning rate is no change as long as there are steps for it."""
        run, stepper, history = self._run, self._stepper, record.hyperparameters
        new = stepper.hyperparameters.new_values(stepper.inventory(), history) if history else {}
        has_steps = not run.is_over or (run.stages.reopens and not run.is_past)
        return [
            describe_values({key: (history or {})["given"][key][-1]}, {key: value})
            + ", and no step remains" * is_rate(key)
            for key, value in new.items()
            if not (has_steps and is_rate(key))
        ]

    def _announce(self, change: Change, afresh: list[str]) -> None:
        run, say = self._run, self._run.console.say
        run.console.say_resumed(run.progress.step, run.source)
        if run.is_past:
            return
        if afresh:
            names = ", ".join(key.removeprefix(f"{OWN}/") for key in afresh)
            say(f"Not restored, as the program has changed it: {names}.")
        if change.new:
            self._stepper.tracer.invalidate()  # A function of the user's may have been traced.
            described = describe_values(change.before["values"], change.new)
            say(f"The program gives new values, which are used: {described}.")
        self._log_edit(change, run.admission.allowed)

    def prepare_once(self) -> None:
        """Traces the step before anything is restored or trained, so that the state is whole."""
        self._stepper.notice_changes()
        if self._stepper.is_untouched and not self._stepper.tracer.is_ready:
            self._program.prepare()

    def _log_edit(self, change: Change, other: list[str]) -> None:
        run, folder = self._run, self._run.checkpoints.folder
        follows = bool(folder and lineage.finished_at(folder.absolute) == run.progress.step)
        self._ends_stage = follows and self._program.has_stages
        run.stages.log(run.progress, change, "; ".join(other), follows=self._ends_stage)


def _digest(variable: Variable) -> str:
    return digests.of_array(value_of(variable))
