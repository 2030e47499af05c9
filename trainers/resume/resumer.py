"""Joins the states of a run's parts into a checkpoint, and brings them back from one."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from checkpointing import Checkpoint, Inventory, Snapshot
from trainers.changes import hyperparameters, optimizers
from trainers.changes.hyperparameters import Change, Hyperparameters, Record, Values
from trainers.changes.tracing import Tracer
from trainers.console import Console
from trainers.errors import TrainingError
from trainers.folder import RunFolder
from trainers.progress import Phase, Progress
from trainers.resume import loading
from trainers.resume.checkpointer import OWN, RECORD, Checkpointer
from trainers.resume.settings import Settings
from trainers.schedule import Target
from trainers.signals import Signals
from trainers.sources import Source

State = Mapping[str, Any]

_KEEP_START_BYTES = 128 << 20


@dataclasses.dataclass(frozen=True)
class Edit:
    """A change that the program made to a run, between two steps.

    Attributes:
        step: The last step before it.
        stage: The target of the call of `train` that ended there, if the next had another.
        before: The record of the hyperparameters until then.
        new: Those that it set.
        other: What else it changed, which a replay cannot do again.
    """

    step: int
    stage: str | None
    before: Record
    new: Values
    other: str


class _Call(NamedTuple):
    target: Target
    reopen: bool


class Resumer:
    """Decides where a call of `train` or `replay` starts from, and gets all parts there.

    Attributes:
        is_past: The run has gone beyond this call's target, so the call is an earlier stage of a
            script that has been restarted.
        replayed_from: The step to which the latest replay went back.
    """

    def __init__(
        self,
        checkpointer: Checkpointer,
        progress: Progress,
        source: Source,
        settings: Settings,
        tracer: Tracer,
        signals: Signals,
        console: Console,
        prepare_step: Callable[[], None],
    ) -> None:
        self._checkpointer, self._progress, self._source = checkpointer, progress, source
        self._settings, self._tracer = settings, tracer
        self._signals, self._console = signals, console
        self._hyperparameters = Hyperparameters()
        self._edits: list[Edit] = []
        self._prepare_step = prepare_step
        self._state: State = {}
        self._call = _Call(Target(0, None), reopen=False)
        self._previous: str | None = None  # The target of the latest call.
        self._reopenings: list[str] = []
        self._first_record = progress.state_dict() | source.state_dict()
        self._first_state: Snapshot | None = None
        self._is_untouched = True  # The state is as the program made it.
        self._has_trained = self._is_current = self.is_past = False
        self.replayed_from = 0
        self._sought: int | None = None  # The source is where that checkpoint has it.

    @contextlib.contextmanager
    def training(self, state: State, target: Target, reopen: bool) -> Iterator[bool]:
        """Locks the folder. On leaving, it waits for the last save.

        After a call that ended well, memory is as good as the checkpoint, and may hold changes
        that the program has made since. It yields whether that is so. If not, call `start_from`.
        """
        self._state, self._call = state, _Call(target, reopen)
        self._reopenings += [str(target)] * reopen
        with self._checkpointer.opened(state), self._console.opened(), self._in_control():
            is_current, self._is_current = self._is_current, False
            is_current = is_current and self._checkpointer.is_current()
            self.is_past = is_current and self._has_passed()
            if goes_on := is_current and not self._must_restore_again():
                found = Inventory(state)
                change = self._hyperparameters.keep(found)
                other = [name for name in self._tracer.notice(state, found) if "/" not in name]
                self._log_edit(self._previous, change, ", ".join(other))
            self._previous = str(target)
            yield goes_on
        self._is_current = not self._must_restore_again()

    def start_from(self, checkpoint: Checkpoint | None) -> None:
        """Brings every part to a checkpoint, or to the start of the run."""
        if checkpoint:
            self._resume(checkpoint)
        elif self._has_trained:
            raise TrainingError(
                "An earlier call of train() failed in the middle of its steps, and there is no "
                "checkpoint to go back to. Make the model and the Trainer anew."
            )
        else:
            self._return_to_start()
            self._checkpointer.start_afresh()

    @contextlib.contextmanager
    def replaying(self, state: State, step: int) -> Iterator[list[Edit]]:
        """Goes back to before update `step`, and yields the edits from there on. It only reads."""
        self._state = state
        with self._checkpointer.opened(state, read_only=True), self._in_control():
            self._is_current = self.is_past = False
            newest = self._checkpointer.open_newest()
            is_newest = newest is None or (newest.step or 0) < step
            checkpoint = newest if is_newest else self._checkpointer.open_before(step)
            if newest:
                self._settings.compare(record := newest.state_dict(RECORD), self._console)
                self._edits = [Edit(**edit) for edit in record.get("edits", ())]
            if checkpoint:
                record = self._seek(checkpoint)
                self._load(checkpoint, may_differ=self._settings.allow_changes)
                self._set_values(record, record.get("hyperparameters"), not is_newest)
            else:
                self._return_to_start()
            edits = [edit for edit in self._edits if edit.step >= self._progress.step]
            for edit in edits:
                if edit.other and edit.step > self._progress.step:
                    self._console.warn(
                        f"The run was changed after step {edit.step} ({edit.other}), and the "
                        "replay uses today's program throughout, so it may differ from the run."
                    )
            self._sought, self._is_untouched = None, False
            self.replayed_from = self._progress.step
            yield edits

    def begin_steps(self, folder: RunFolder | None) -> None:
        """To be called before steps that count."""
        self._settings.take_effect(folder)
        self._has_trained, self._is_untouched, self._sought = True, False, None

    def record(self, found: Inventory, written: list) -> dict[str, Any]:
        """All that a checkpoint holds besides the state."""
        values = self._hyperparameters.record(found, {found.key_of(v) for v in written})
        return {
            **self._progress.state_dict(),
            **self._source.state_dict(),
            **self._settings.state_dict(),
            "target": str(self._call.target),
            "hyperparameters": values,
            "edits": [vars(edit) for edit in self._edits],
            "optimizers": loading.optimizer_classes(found),
        }

    @contextlib.contextmanager
    def _in_control(self) -> Iterator[None]:
        self._hyperparameters.take_over(Inventory(self._state))
        try:
            yield
        finally:
            self._hyperparameters.hand_back(Inventory(self._state))

    def _resume(self, checkpoint: Checkpoint) -> None:
        record = checkpoint.state_dict(RECORD)
        self._edits = [Edit(**edit) for edit in record.get("edits", ())]
        stage = self._stage()
        changes = [] if stage else [self._settings.compare(record, self._console)]
        is_again = self._sought == checkpoint.step
        self._seek(checkpoint)
        self.is_past = self._has_passed()
        afresh = self._load(checkpoint, may_differ=bool(stage) or self._settings.allow_changes)
        values = stage.before if stage else record.get("hyperparameters")
        change = self._set_values(record, values, as_saved=False)
        if not is_again:
            self._console.say_resumed(self._progress.step, self._source)
        if self.is_past:
            return
        if is_again:
            self._console.say(
                f"Restored step {self._progress.step} again, as it already holds what the script "
                "has changed since the last call of train."
            )
        if afresh:
            names = ", ".join(key.removeprefix(f"{OWN}/") for key in afresh)
            changes.append(f"another {names}")
            self._console.say(f"Not restored, as the program has changed it: {names}.")
        if change.new:
            self._tracer.invalidate()  # A function of the user's may have been traced before.
            described = hyperparameters.describe(change.before["values"], change.new)
            self._console.say(f"The program gives new values, which are used: {described}.")
        self._log_edit(record.get("target"), change, "; ".join(filter(None, changes)))

    def _seek(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """The record says how to rebuild the data, and the data builds the model."""
        record = checkpoint.state_dict(RECORD)
        self._progress.load_state_dict(record)
        if self._sought != checkpoint.step:
            with self._signals.abandoning():
                self._source.seek(record)
            self._sought = checkpoint.step
        self._prepare()
        return record

    def _load(self, checkpoint: Checkpoint, *, may_differ: bool) -> list[str]:
        self._is_untouched = False
        run = functools.partial(self._tracer.run_unlogged, self._progress.step)
        build = None if self._tracer.is_compiled else run
        afresh, rebuilt = loading.load(
            self._checkpointer, checkpoint, self._state, may_differ=may_differ, build=build
        )
        if rebuilt:
            self._tracer.invalidate()
        return afresh

    def _set_values(
        self, record: Mapping[str, Any], values: Record | None, as_saved: bool
    ) -> Change:
        found = Inventory(self._state)
        if values is None:
            values = self._hyperparameters.guess_record(found, self._settings.new_numbers(record))
        later = [edit for edit in self._edits[::-1] if edit.step >= record["step"]]
        first = {key: given[0] for edit in later for key, given in edit.before["given"].items()}
        change = self._hyperparameters.resume(found, values, first, as_saved=as_saved)
        self._tracer.notice(self._state, found)
        return change

    def _prepare(self) -> None:
        """Traces the step. A small state is kept as it then is, for a replay from the start."""
        self._tracer.notice(self._state, Inventory(self._state))
        if self._is_untouched and not self._tracer.is_ready:
            self._prepare_step()
            if _size(Inventory(self._state)) <= _KEEP_START_BYTES:
                self._first_state = Snapshot(self._state)

    def _return_to_start(self) -> None:
        if not self._is_untouched:
            self._restore_first_state()
        if self._sought is not None or not self._is_untouched:
            self._source.seek(self._first_record)
        self._progress.load_state_dict(self._first_record)
        self._sought = None
        self._source.prepare()
        self._prepare()
        if self._edits or not self._is_untouched:
            self._set_values(self._first_record, {}, as_saved=True)

    def _restore_first_state(self) -> None:
        first, found = self._first_state, Inventory(self._state)
        known = {id(v) for v in first.inventory.variables.values()} if first else set()
        new = {key for key, variable in found.variables.items() if id(variable) not in known}
        for key, optimizer in optimizers.outermost(found).items():
            if slots := {name for name in new if name.startswith(f"{key}/")}:
                new -= slots
                if first:
                    optimizers.unbuild(optimizer)
                    self._tracer.invalidate()
        if first is None or new:
            raise TrainingError(
                "No checkpoint is early enough, and this Trainer no longer has the state that the "
                "run started from. Make the model and the Trainer anew, and call that one."
            )
        first.restore(writers=False)

    def _stage(self) -> Edit | None:
        """The edit that followed an earlier call with this target."""
        target, reopen = self._call
        return next((e for e in self._edits if e.stage == str(target) and not reopen), None)

    def _has_passed(self) -> bool:
        ended_earlier = (stage := self._stage()) is not None and stage.step < self._progress.step
        return ended_earlier or self._call.target.is_passed(self._progress.step, self._source)

    def _must_restore_again(self) -> bool:
        """What a script does after a stage that is past is in the checkpoint already."""
        return self.is_past and self._checkpointer.saved_step is not None

    def _log_edit(self, previous: str | None, change: Change, other: str) -> None:
        """Also lifts a stop, if the call asks for that."""
        target, may_reopen = str(self._call.target), self._call.reopen and not self.is_past
        reopened = may_reopen and self._progress.reopen(target, self._reopenings.count(target))
        if change.new or other or reopened:
            ended = self._progress.phase is Phase.CONCLUDED and previous != target
            stage = previous if ended else None
            self._edits.append(Edit(self._progress.step, stage, *change, other))


def _size(found: Inventory) -> int:
    variables = found.variables.values()
    arrays = sum(getattr(part, "nbytes", 0) for part in found.parts.values())
    return arrays + sum((v.shape.num_elements() or 0) * v.dtype.size for v in variables)
