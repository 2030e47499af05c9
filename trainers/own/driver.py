"""Drives one outer loop of the user's: it hands out epochs and batches, and acts between them."""

import contextlib
import sys
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

from summaries import SummaryWriter
from trainers.errors import TrainingError
from trainers.frameworks import is_a
from trainers.own.hazards import Entanglement
from trainers.own.keeper import Keeper
from trainers.own.logbook import Logbook, Remarks
from trainers.own.passes import Passes
from trainers.own.ranks import Ranks
from trainers.own.script import Script, can_skip_rounds
from trainers.own.side import Side
from trainers.own.state import State
from trainers.run.progress import Phase
from trainers.run.run import Run
from trainers.run.schedule import LOOP_SECONDS
from trainers.run.signals import Abandoned
from trainers.seeding import derive_seed, global_generators, seed_generators
from trainers.sources.planned import distributed_sampler
from trainers.suggestions import did_you_mean
from trainers.watch import frames


class Driver:
    """The loop's code runs while these generators are suspended. They save only where it is.

    Ranks agree on all that they do here, and meet last thing before the loop's code goes on. They
    cannot do so in `log` and `log_eval`, which one of them may call alone.

    Args:
        writers: Those that the loop may log to by itself. Only they are told of each step.

    Attributes:
        step: The step under way or, between steps, the last that was finished.
        in_pass: The loop is taking batches.
    """

    def __init__(
        self,
        run: Run,
        passes: Passes,
        state: State,
        sides: Sequence[Side],
        frame: FrameType,
        writers: Collection[SummaryWriter],
        ranks: Ranks,
        remarks: Remarks,
    ) -> None:
        self._run, self._state, self._sides, self.frame = run, state, sides, frame
        self._passes, self._ranks, self._remarks = passes, ranks, remarks
        self._writers, self._script = writers, (script := Script(frame))
        self._exits = script.exits
        self._entanglement: Entanglement | None = None
        self._unchecked: list[Any] = []
        self._graphs: set[int] = set()
        self._keeper = Keeper(run, passes, state, sides, script, ranks)
        self._generators = global_generators()
        self._sides_that_seed = [side for side in sides if side.has_generators]
        self._logbook = Logbook(run, self._keeper, ranks)
        self._muting, self._audit = contextlib.ExitStack(), contextlib.ExitStack()
        self.step = self._first_step = self._passes_in_epoch = 0
        self.in_pass = self._in_step = self._in_epoch = self._is_cut = self._may_save = False
        self._is_unsaved = self._has_no_end = False
        self._flush_at = 0.0
        self._stopping = self._has_stepped = self._ranks_need_a_look = False
        self._token: object = None  # Stands for the pass under way.

    @contextlib.contextmanager
    def running(self, *, follows: bool) -> Iterator[None]:
        """Surrounds the outer loop."""
        run, keeper = self._run, self._keeper
        keeper.start(follows=follows)
        self._first_step = run.progress.step
        self._show_step(run.progress.step - (self._passes.taken if keeper.pending else 0))
        for side in self._sides:
            side.follow(keeper.carried.datasets)
        if run.is_over and not run.is_past:
            run.console.say(f"The run has ended at step {self.step}, so there is nothing to do.")
        elif not run.is_over:
            run.logs_evaluations |= self._script.mentions("log_eval")
            run.write_config()
        finished = False
        with run.checking_repeats(keeper.program, {}), self._muting, self._audit:
            if keeper.pending:
                self._muting.enter_context(run.muted())
            try:
                yield
                finished = True
            finally:
                keeper.leave(finished=finished)
        self._reseed("end", self.step)
        if self.step > self._first_step:
            run.console.say_results(self.step, None, run.progress.summary(), {})
        if (
            self.step > self._first_step
            and run.options.keep.metric
            and not self._logbook.has_ranked
        ):
            run.console.say(
                f"run.log_eval was given no {run.options.keep.metric!r} to rank checkpoints by."
                + did_you_mean(run.options.keep.metric, run.progress.eval or {})
            )

    def line_of_exit(self) -> int | None:
        """That of the `break` or `return` which has ended the run, if falling out would differ."""
        index = (self._run.progress.stopped_by or "").partition(" ")[2]
        return self._exits[int(index)] if index and int(index) < len(self._exits) else None

    # Epochs.

    def begin_epoch(self) -> int:
        self._passes.begin_epoch()
        self._in_epoch, self._passes_in_epoch = True, 0
        self._reseed("epoch", self._passes.epoch)
        return self._passes.epoch

    def end_epoch(self, *, ends_run: bool = False) -> None:
        """To be called when the loop asks for the next epoch, or has left by `break`."""
        run, passes, keeper = self._run, self._passes, self._keeper
        self.settle(force=True)
        if keeper.pending:
            raise TrainingError(
                f"The run was saved in the middle of epoch {passes.epoch + 1}, but the loop has "
                "not come to run.batches again in that epoch.",
                "Check for the end of training after the inner loop, not before it.",
            )
        self._remarks.flush()
        if self._passes_in_epoch:
            self._write_evaluation()
        elif self._on_any_rank(self._logbook.row or self._logbook.evaluation or not ends_run):
            self._show_step(self.step + 1)  # An epoch without batches is one step.
            self._finish_step()
        if self._stopping:
            self._halt()
        if run.options.cadence.log_every is None:
            self._logbook.write_summary()
        passes.between_epochs, self._in_epoch = True, False
        line = self.frame.f_lineno
        how = f"break {self._exits.index(line)}" if line in self._exits else "break"
        run.progress.stopped_by = max(self._ranks.exchange(how * ends_run)) or None
        self._is_unsaved = True
        self._act(is_due=run.options.cadence.save_every is None or passes.needs_opening)
        keeper.opening = (
            self.step if run.checkpoints.saved_step == self.step and not self._is_unsaved else None
        )
        keeper.is_first_epoch = False

    # Batches.

    def batches(self, data: Any, *, is_outer: bool) -> Iterator:
        """Yields one pass, or its part up to the run's target."""
        run, passes = self._run, self._passes
        source = self._open_pass(data, is_outer)
        token = self._token = object()
        last_step = run.stages.target.steps
        while self._has_batch(source):
            try:
                batch = passes.peek()
            except BaseException as error:
                self._ranks.leave()  # The others have gone on to their step.
                if isinstance(error, Abandoned) and not self._ranks.has_peers:
                    self._act(is_due=False, has_proof=False)  # A signal has ended the workers.
                raise
            self._begin_step()
            try:
                yield batch
            except GeneratorExit:
                self._is_cut = self._token is token
                self._audit.__exit__(GeneratorExit, None, None)
                raise
            if self._token is not token:
                return
            self._finish_step()
            if self._stopping:
                self._halt()
            if not source.between_epochs:  # Else the save comes when the epoch has ended.
                if self.step == last_step:
                    return self._act(is_due=True)
                if self._ranks_need_a_look if self._ranks.has_peers else self._needs_a_look():
                    self._act(is_due=False)
        self._close_pass()

    def _has_batch(self, source: Any) -> bool:
        return not (source.between_epochs and self._has_stepped) and source.length != 0

    def _open_pass(self, data: Any, is_outer: bool) -> Any:
        run, passes, keeper = self._run, self._passes, self._keeper
        callers = list(frames.callers(sys._getframe()))
        inside = callers[: callers.index(self.frame)] if self.frame in callers else []
        label = keeper.carried.label_of(data)
        self._has_no_end = isinstance(data, Iterator) and bool(label or is_outer)
        self.in_pass, self._passes_in_epoch = True, self._passes_in_epoch + 1
        is_plain = self.frame in callers and can_skip_rounds(callers[0])
        self._may_save = self._passes_in_epoch == 1 and is_plain
        self._remarks.flush()
        self._write_evaluation()
        if is_outer and (sampler := distributed_sampler(data)) is not None:
            sampler.set_epoch(passes.epoch)  # The loop has no line at which to do that.
        source = passes.open(data, label, takes_turns=self._script.draws)
        self._state.sources = [*passes.kept]
        is_static = passes.is_planned or (
            is_a(data, "tensorflow.data.Dataset") and not source.places
        )
        if self._passes_in_epoch == 1:
            is_fixed = isinstance(data, range) or (label and is_static)
            passes.needs_opening = self._on_any_rank(not is_fixed or self._script.has_branched)
        keeper.carried.enter_pass(inside if self._may_save else [], data)
        self._has_stepped = bool(keeper.pending)
        if not passes.is_planned:  # A list must be restored first, as the loop may shuffle it.
            passes.find_place()
        if source.is_behind:  # Reading up to there may repeat changes to the loop's values.
            saved = None if keeper.pending else keeper.carried.state_dict()
            with run.signals.abandoning():
                source.catch_up()
            if not source.runs_python:
                source.pause()
            if saved:
                keeper.carried.load_state_dict(saved)
        if keeper.pending:
            keeper.finish_resume()
            passes.find_place()
            self._muting.close()
            self._logbook.row = {}
            self._show_step(run.progress.step)
            if not is_outer:
                frames.advance_enumerates(passes.taken, callers[0])
        saves = run.checkpoints.folder
        self._graphs = keeper.carried.live_graphs() if saves and self._may_save else set()
        self._unchecked = [data] if saves and passes.draws and not passes.is_planned else []
        if self._ranks.has_peers:
            if self._has_batch(source):
                passes.peek()  # What is wrong with the data mostly shows here, where all hear it.
            self._compare_ranks(has_ended=not self._has_batch(source))
        return source

    def _close_pass(self) -> None:
        self._token, self.in_pass = None, False
        self._keeper.carried.leave_pass()
        self._passes.close()
        self._logbook.flush()
        self._reseed("after", self.step)
        self._ranks.meet()

    def settle(self, *, force: bool = False) -> None:
        """Finishes the step and the pass that the loop has left by `break`."""
        if self._is_cut or (force and self.in_pass):
            if self._in_step:
                self._finish_step()
            self._is_cut = False
            self._close_pass()

    # Steps.

    def _begin_step(self) -> None:
        self._in_step = self._has_stepped = True
        self._show_step(self.step + 1)
        if self._unchecked:
            self._entanglement = Entanglement(self._unchecked.pop(), self._state.holders())
        if self._passes.draws:
            self._reseed("update", self.step)
        elif self._sides_that_seed:  # A checkpoint has the global generators, which saves time.
            self._reseed("update", self.step, host=False)
        if self.step == self._first_step + 1:
            for side in self._sides:
                self._audit.enter_context(side.first_step(self._state))

    def _finish_step(self) -> None:
        run, was_first = self._run, self.step == self._first_step + 1
        self._in_step, self._is_unsaved = False, True
        self._logbook.end_step()
        if self._entanglement:
            self._check_data(self._entanglement.reason())
        if was_first:
            self._audit.close()
            if run.checkpoints.folder and self._may_save and self.in_pass:
                self._keeper.carried.state_dict()  # What cannot be saved is refused now.
        if self.in_pass:
            self._passes.move_on()
        if self.step - 1 == run.checkpoints.saved_step and run.checkpoints.folder:
            telltale = self._keeper.telltale()
            self._logbook.flush()
            run.journal.add("state", self.step, {key: [x] for key, x in telltale.items()})
        every = run.options.cadence.log_every
        if every and self.step % every == 0:
            self._logbook.write_summary()
        has_evaluation = bool(self._logbook.evaluation)
        if self._ranks.has_peers:
            source = self._passes.current
            has_ended = self._is_cut or not source or source.between_epochs
            has_evaluation = self._compare_ranks(has_ended=has_ended)
        if has_evaluation:
            self._write_evaluation()
        if self.step == run.stages.target.steps:
            self._logbook.flush()

    def _compare_ranks(self, *, has_ended: bool) -> bool:
        """The one message of a plain step. Returns whether any rank has an evaluation."""
        ends, goes_on, has_evaluation, needs_a_look = self._ranks.highest(
            has_ended, not has_ended, bool(self._logbook.evaluation), self._needs_a_look()
        )
        if ends and goes_on:
            raise TrainingError(
                f"After step {self.step}, some ranks have ended the epoch and others have not.",
                "Give every rank as many batches, as a DistributedSampler does, and break on all "
                "ranks at the same step.",
            )
        self._ranks_need_a_look = bool(needs_a_look or has_evaluation)
        return bool(has_evaluation)

    def _on_any_rank(self, condition: object) -> bool:
        return bool(self._ranks.highest(bool(condition))[0])

    def _check_data(self, reason: str | None) -> None:
        """Data that depends on the steps can be read again only along with them."""
        self._entanglement = None
        if reason and self._has_no_end:
            raise TrainingError(
                f"The data is an iterator that {reason}, so a restart could not find its place.",
                "Give it a generator of its own, or make the batch in the loop, under run.steps.",
            )
        self._may_save &= not reason

    def _needs_a_look(self) -> bool:
        run, every = self._run, self._run.options.cadence.save_every
        is_due = bool(every and self.step % every == 0) or (
            run.progress.step == self.step and run.progress.eval is not None
        )
        return is_due or bool(run.signals.received) or time.monotonic() >= self._flush_at

    def _show_step(self, step: int) -> None:
        self.step = step
        for writer in self._writers:
            writer.global_step = step

    def _reseed(self, purpose: str, number: int, *, host: bool = True) -> None:
        seed = derive_seed(self._passes.seed, "loop", purpose, number)
        if host and not self._passes.runs_python:
            seed_generators(seed, self._generators)
        for side in self._sides_that_seed:
            side.reseed(purpose, number, seed)

    # Results.

    def log(self, values: Mapping[str, Any]) -> bool:
        """Returns False if the values belong to no step."""
        if self._is_cut:
            if self._ranks.has_peers:
                return False
            self.settle()
        if takes := self._in_step or (self._in_epoch and not self._passes_in_epoch):
            self._logbook.log(values)
        return takes

    def log_eval(self, values: dict[str, float]) -> None:
        if is_alone := not self._ranks.has_peers:
            self.settle()
        self._logbook.evaluation |= values
        if is_alone and not self._in_step and self._passes_in_epoch:
            self._write_evaluation()

    def _write_evaluation(self) -> None:
        if self._stopping or self._keeper.pending:
            self._logbook.evaluation.clear()
        is_saved = not self._is_unsaved and self._run.checkpoints.saved_step == self.step
        self._logbook.write_evaluation(
            None if self.in_pass else self._passes.epoch + 1, is_saved=is_saved
        )

    # Saving and stopping.

    def _act(self, *, is_due: bool, has_proof: bool = True) -> None:
        """Saves if that is due and possible here, and begins to stop if the run is asked to."""
        run, passes, every = self._run, self._passes, self._run.options.cadence.save_every
        self._logbook.flush()
        interruption, ranking = run.interruption(), self._logbook.ranking()
        self._flush_at = min(time.monotonic() + LOOP_SECONDS, run.clock.deadline)
        can_save = passes.between_epochs or (self._may_save and passes.taken > 0)
        since = run.checkpoints.saved_step or 0
        is_due |= bool(ranking) or bool(every and self.step // every > since // every)
        is_due |= run.is_over or interruption.ends_call or interruption.save_is_overdue
        is_within = not (passes.between_epochs or run.is_over)
        if is_due and can_save and is_within and run.checkpoints.folder:
            can_save = self._keeper.carried.live_graphs() <= self._graphs
        can_save = not self._on_any_rank(not can_save)
        if is_due and (can_save or run.is_over) and self._is_unsaved:
            run.progress.phase = Phase.CONCLUDED if run.is_over else Phase.REPORTED
            if run.checkpoints.folder:
                run.writer.global_step = run.eval_writer.global_step = self.step
                self._keeper.save((run.progress.eval or {}) | ranking)
            else:
                self._keeper.check()
            self._is_unsaved = False
            run.clock.record_save()
        if (interruption.signal or (interruption.time_is_up and can_save)) and not run.is_over:
            run.say_why_it_stops(interruption.signal)
            is_behind = self._on_any_rank(passes.current and passes.current.is_behind)
            if not has_proof or is_behind or self._is_unsaved or not run.checkpoints.folder:
                raise Abandoned
            self._stopping = True  # One more step leaves the restart something to compare.
            self._muting.enter_context(run.muted())
        self._ranks.meet()

    def _halt(self) -> None:
        run = self._run
        self._logbook.flush()
        self._keeper.go_back()
        self._show_step(run.checkpoints.saved_step or 0)
        run.progress.step, run.progress.totals = self.step, {}
        raise Abandoned
