"""Brings a Trainer's state to any step of its run, without writing anything."""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import Any

from checkpointing.internal import Snapshot
from trainers.changes import hyperparameters, optimizers
from trainers.errors import TrainingError
from trainers.loop import Loop
from trainers.program import Program
from trainers.run.progress import Progress
from trainers.run.record import Record
from trainers.run.run import Run
from trainers.run.schedule import Clock, Target
from trainers.run.waypoints import Waypoints
from trainers.stepper import size_of
from trainers.tf_stepper import TensorFlowStepper

_KEEP_START_BYTES = 128 << 20


class Start:
    """The state and the position that a run started from, for a replay that has no checkpoint."""

    def __init__(self, run: Run, stepper: TensorFlowStepper) -> None:
        self._run, self._stepper = run, stepper
        self._position = run.source.state_dict()
        self._snapshot: Snapshot | None = None
        self._outside: dict[str, Any] = {}

    def keep(self) -> None:
        """Copies the state, if it is small and nothing has touched it yet."""
        stepper = self._stepper
        if stepper.is_untouched and size_of(stepper.inventory()) <= _KEEP_START_BYTES:
            self._snapshot = Snapshot(stepper.state)
            self._outside = stepper.save_outside()

    def restore(self) -> None:
        run, stepper = self._run, self._stepper
        if not stepper.is_untouched:
            self._restore_state()
        if not stepper.is_untouched or run.progress.step:
            run.go_to(Progress(), self._position)
        if run.stages.edits or not stepper.is_untouched:
            stepper.set_hyperparameters({}, as_saved=True)

    def _restore_state(self) -> None:
        first, now = self._snapshot, self._stepper.inventory()
        known = {id(v) for v in first.inventory.variables.values()} if first else set()
        new = {key for key, variable in now.variables.items() if id(variable) not in known}
        built_since = [k for k in optimizers.outermost(now) if any(_under(x, k) for x in new)]
        is_whole = all(any(_under(x, key) for key in built_since) for x in new)
        if first is None or not (is_whole and self._run.outside.can_go_back):
            raise TrainingError(
                "No checkpoint is early enough, and this Trainer no longer has the state that the "
                "run started from. Make the model and the Trainer anew, and call that one."
            )
        for key in built_since:
            optimizers.unbuild(now.parts[key])
            self._stepper.tracer.invalidate()
        first.restore(writers=False)
        self._run.outside.load_state_dict(self._outside)


class Replay:
    """Goes back to the last checkpoint before a step, and trains from there as the run did.

    Attributes:
        first_step: The first update that the latest replay has run, or would have.
    """

    def __init__(self, run: Run, stepper: TensorFlowStepper, program: Program, loop: Loop) -> None:
        self._run, self._stepper, self._program, self._loop = run, stepper, program, loop
        self.first_step = 1

    def up_to(self, step: int) -> Any:
        """Stops just before update `step`, and returns the batch of that update."""
        run, stepper = self._run, self._stepper
        with self._reading():
            self._go_back_before(step)
            self.first_step, stepper.is_untouched = run.progress.step + 1, False
            edits = [edit for edit in run.stages.edits if edit.step >= run.progress.step]
            for edit in edits:
                if edit.other and edit.step > run.progress.step:
                    run.console.warn(
                        f"The run was changed after step {edit.step} ({edit.other}), and the "
                        "replay uses today's program throughout, so it may differ from the run."
                    )
            while True:
                self._loop.report_step()
                while edits and edits[0].step <= run.progress.step:
                    hyperparameters.assign(stepper.inventory(), edits.pop(0).new)
                    stepper.notice_changes()
                if run.progress.step >= step - 1:
                    break
                pause = min([step - 1, *(edit.step for edit in edits)])
                self._program.run_steps(Target(pause, None))
            stepper.step_tensor.assign(step)
            return run.source.peek()

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """Takes no lock and logs nothing. Hooks get a scratch folder for their own files."""
        run, stepper = self._run, self._stepper
        run.clock, run.is_past, self._loop.starter.is_current = Clock(), False, False
        with contextlib.ExitStack() as stack:
            stack.enter_context(stepper.running())
            stack.enter_context(run.muted())
            stack.callback(setattr, run, "logdir", run.logdir)
            stack.callback(setattr, run, "waypoints", run.waypoints)
            run.waypoints = Waypoints(None)
            run.logdir = run.logdir and stack.enter_context(tempfile.TemporaryDirectory())
            stack.callback(self._program.close)
            stack.enter_context(run.checkpoints.opened(stepper.state, keep=None))
            stack.enter_context(self._loop.starter.following())
            stack.enter_context(stepper.in_control())
            yield

    def _go_back_before(self, step: int) -> None:
        run, stepper = self._run, self._stepper
        checkpoint = newest = run.checkpoints.open_newest()
        if newest:
            run.admit(record := Record.read(newest))
            run.stages.edits = record.edits
            if record.progress.step >= step:
                checkpoint = run.checkpoints.open_before(step)
        if checkpoint is None:
            self._loop.starter.start_afresh()
            return
        record = Record.read(checkpoint)
        run.outside.load_state_dict(record.outside)
        run.go_to(record.progress, record.data)
        self._loop.starter.prepare_once()
        stepper.restore(checkpoint, record, may_differ=run.admission.permits)
        # From the newest checkpoint on, the script's new values count, as they would in training.
        stepper.set_hyperparameters(stepper.history(record), as_saved=checkpoint is not newest)


def _under(key: str, owner: str) -> bool:
    return key.startswith(f"{owner}/")
