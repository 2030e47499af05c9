"""One `with` block of a `Run`: its folder, its signals, and the outer loops in it."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from checkpointing.internal import Inventory
from summaries import SummaryWriter
from trainers import draws, frameworks
from trainers.errors import TrainingError
from trainers.own import identify, joining
from trainers.own.driver import Driver
from trainers.own.logbook import Remarks
from trainers.own.passes import Passes
from trainers.own.script import Script, refuse_unless_plain
from trainers.own.side import framework_of, sides_for
from trainers.own.state import State
from trainers.run import lineage, naming
from trainers.run.environment import of_host
from trainers.run.identity import Identity
from trainers.run.record import Record
from trainers.run.run import Options, Run
from trainers.run.schedule import Clock, Target, finished_epochs
from trainers.run.signals import Abandoned
from trainers.seeding import borrowing, derive_seed, get_apart, global_generators, set_apart
from trainers.watch import frames

_ENDLESS = range(2**62)


class Block:
    """Opens the run, and gives each outer loop a `Driver`.

    To stop, it raises `Abandoned` through the user's loop, and takes that in at the block's end.

    Attributes:
        logdir: The run's folder, also on a rank that does not write it.
        driver: That of the latest outer loop.
        finished: That loop has reached its target, or has been left by `break`.
        error: One that the loop has not seen yet, or has caught. Each later call raises it.
    """

    def __init__(self, options: Options, state: State, frame: FrameType) -> None:
        self._state, self._framework = state, framework_of(Inventory(state))
        self._sides, self._host = sides_for(self._framework), of_host()
        given = next((seed for side in self._sides if (seed := side.seed()) is not None), None)
        settings = {"config": options.config, "mode": "own loop", "seed": given}
        self._ranks = ranks = joining.join(options)
        if ranks.is_chief and naming.has_id(options.logdir):
            options = dataclasses.replace(options, logdir=self._folder(options, settings, frame))
        logdir, family = ranks.from_chief((options.logdir, options.family))
        options = dataclasses.replace(options, logdir=logdir, family=family)
        environment = self._environment
        if ranks.has_peers:
            environment = joining.environment_of_all(ranks, environment()).copy
        self.run = run = Run(
            options,
            settings=settings,
            environment=environment,
            peers=ranks,
            open_source=Passes,
        )
        self.logdir = run.checkpoints.folder.location if run.checkpoints.folder else None
        self.remarks = Remarks(run, ranks)
        assert isinstance(run.source, Passes)
        self._passes = run.source
        # A script that seeds only NumPy or Python must still get other draws for another seed.
        moved = draws.moved_since_import()
        seed = derive_seed(*moved[:1]) if given is None else given
        self._passes.seed, self._passes.apart = (
            ranks.from_chief(seed),
            joining.generators_apart(ranks),
        )
        self._passes.scripts_seed = seed if given is None and draws.numpy_is_seeded() else None
        run.is_seeded = given is not None or bool(moved) or self._framework == "jax"
        state.own |= {"writer": run.writer, "eval_writer": run.eval_writer}
        self._writers = {run.writer} if any(side.logs for side in self._sides) else set()
        self.driver: Driver | None = None
        self.finished = False
        self.error: BaseException | None = None
        self._loop: contextlib.ExitStack | None = None  # Open while an outer loop runs.
        self._idle = contextlib.ExitStack()  # Open while none does.

    @property
    def running(self) -> Driver | None:
        """The driver, while its loop runs."""
        return self.driver if self._loop else None

    @property
    def step(self) -> int:
        return self.driver.step if self.driver else 0

    def hand_out(self, writer: SummaryWriter) -> SummaryWriter:
        """From now on, the writer is at the run's step."""
        if writer not in self._writers:
            self._writers.add(writer)
            writer.global_step = self.step
        return writer

    @contextlib.contextmanager
    def opened(self, max_seconds: float | None) -> Iterator[None]:
        run, ranks = self.run, self._ranks
        run.clock = Clock(max_seconds)
        with contextlib.ExitStack() as stack:
            stack.enter_context(run.signals.held_back())
            stack.enter_context(self._ending_together())
            stack.enter_context(contextlib.suppress(Abandoned))
            stack.enter_context(borrowing(global_generators()))
            stack.enter_context(draws.on_a_copy_of_numpy())
            stack.enter_context(frameworks.using(self._framework))
            with ranks.sharing_errors():
                self._open(stack)
                ranks.meet()
            with self._failing():
                yield
                self._leave_loop(by_break=True)
                if self.error:
                    raise self.error
            self.remarks.flush()
            if self.finished and run.progress.totals and not run.is_past:
                position = run.writer.state_dict()  # A longer run hides this last summary.
                run.write_summary(run.progress.summary())
                run.writer.load_state_dict(position)

    def _open(self, stack: contextlib.ExitStack) -> None:
        run, passes = self.run, self._passes
        stack.enter_context(run.opened(self._state, Target(0, None), reopen=False))
        if newest := run.checkpoints.look_at_newest():
            own = Record.read(newest).own or {}
            passes.seed, passes.apart = own.get("seed", 0), own.get("apart") or passes.apart
        else:
            run.start_afresh()
        stack.callback(set_apart, get_apart())
        set_apart(self._ranks.rank * is_apart for is_apart in passes.apart)
        for side in self._sides:
            stack.enter_context(side.running(run, passes.seed))
        stack.enter_context(self._idle)
        self._wait_for_loop(has_been_here=bool(newest))
        # Before the first loop there is nothing to save, so a signal ends the block at once.
        if run.signals.may_abandon:
            self._idle.enter_context(run.signals.losing_workers(interrupt=True))

    @contextlib.contextmanager
    def _ending_together(self) -> Iterator[None]:
        """No rank leaves before the last save is durable, or goes on after another's signal."""
        try:
            yield
            self.run.signals.adopt(*self._ranks.highest(self.run.signals.received))
        finally:
            self._ranks.leave()

    def _wait_for_loop(self, *, has_been_here: bool) -> None:
        if has_been_here:  # What the script logs here, an earlier attempt has logged.
            self._idle.enter_context(self.run.muted())

    def _environment(self) -> dict[str, Any]:
        return self._host | {k: x for side in self._sides for k, x in side.environment().items()}

    def _folder(self, options: Options, settings: dict[str, Any], frame: FrameType) -> str:
        """Fills in `{id}`. A later block with the same weights gets the folder of the first."""
        state, sides, inventory = self._state, self._sides, Inventory(self._state)
        if earlier := lineage.earlier_call(options.family, state.holders(), every=True):
            return earlier.folder.location
        entries = identify.describe_loop(script := Script(frame), state, sides)
        identity = Identity(entries, identify.start_of(inventory, sides, script.scope.values()))
        choices = [
            settings,
            draws.moved_since_import()[:1] * draws.numpy_is_seeded() * (settings["seed"] is None),
            [side.settings(inventory) for side in sides],
            *[self._ranks.size] * self._ranks.has_peers,
        ]
        return naming.fill_in(options.logdir or "", identity, choices)

    # The loops.

    def epochs(self, target: Target) -> Iterator[int]:
        def each(driver: Driver) -> Iterator[int]:
            while not self.run.is_over:
                yield driver.begin_epoch()
                if self.error:
                    raise self.error
                driver.end_epoch()

        return self._outer("run.epochs", target, each)

    def batches(self, target: Target, data: Any) -> Iterator:
        return self._outer("run.batches", target, lambda driver: self._each_batch(driver, data))

    def steps(self, target: Target) -> Iterator[int]:
        def each(driver: Driver) -> Iterator[int]:
            return (driver.step for _ in self._each_batch(driver, _ENDLESS))

        return self._outer("run.steps", target, each)

    def inner_batches(self, driver: Driver, data: Any) -> Iterator:
        try:
            with self._ranks.sharing_errors():
                driver.settle()
                if driver.in_pass:
                    raise TrainingError(
                        "run.batches is inside another run.batches or run.steps. Only the training "
                        "data goes through the run; iterate other data, as for validation, by "
                        "itself."
                    )
                yield from driver.batches(data, is_outer=False)
        except Abandoned as error:
            self.error = error
            raise

    def _each_batch(self, driver: Driver, data: Any) -> Iterator:
        while not self.run.is_over:
            driver.begin_epoch()
            before = driver.step
            yield from driver.batches(data, is_outer=True)
            if driver.step == before:
                raise ValueError("The data has no batches. Is the batch larger than the data?")
            if not driver.in_pass:
                driver.end_epoch()

    def _outer(self, call: str, target: Target, each: Callable[[Driver], Iterator]) -> Iterator:
        run, frame = self.run, next(frames.callers(sys._getframe()))
        if self._loop:
            raise TrainingError(
                f"{call} is inside another loop of this run. The inner loop takes "
                "run.batches(data) without steps=, or run.batches(range(n)) if it has no data."
            )
        refuse_unless_plain(frame, call)
        follows, self.finished = self.finished and not run.is_past, False
        self.remarks.flush()
        self._idle.close()
        run.stages.begin(target, reopen=False)
        self._passes.is_empty = call == "run.steps"
        self.driver = driver = Driver(
            run,
            self._passes,
            self._state,
            self._sides,
            frame,
            self._writers,
            self._ranks,
            self.remarks,
        )
        self._loop = loop = contextlib.ExitStack()
        try:
            with self._failing(), self._ranks.sharing_errors():
                loop.enter_context(driver.running(follows=follows))
                self._ranks.meet()
                done = finished_epochs(self._passes) if call == "run.epochs" else run.progress.step
                line = driver.line_of_exit()
                if done and (line or not run.is_over):
                    frames.advance_enumerates(done - bool(line), frame)
                if line:  # A finished run leaves its loop where it did the first time.
                    frames.jump(frame, line)
                    yield done - (call == "run.epochs")
                yield from each(driver)
                self._leave_loop(by_break=False)
        except GeneratorExit:
            if self._loop is loop:
                self._let_go(by_break=frames.is_breaking(frame))
            raise
        except Abandoned as error:
            self.error = error
            raise

    def _let_go(self, *, by_break: bool) -> None:
        """For a loop that has dropped its iterator. An error raised here would only be printed."""
        try:
            with self._failing():
                if by_break:
                    self._leave_loop(by_break=True)
            self._close_loop(GeneratorExit())
        except BaseException as error:
            self.error = error

    def _leave_loop(self, *, by_break: bool) -> None:
        if (driver := self.running) and not self.error:
            with self._ranks.sharing_errors():
                if by_break and not self.run.progress.stopped_by:
                    driver.end_epoch(ends_run=True)
                self._close_loop(None)
                self._ranks.meet()
            self.finished = True
            self._wait_for_loop(has_been_here=self.run.is_past)

    @contextlib.contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except GeneratorExit:
            raise
        except BaseException as error:
            self._close_loop(error)
            raise

    def _close_loop(self, error: BaseException | None) -> None:
        loop, self._loop = self._loop, None
        if loop:
            loop.__exit__(type(error) if error else None, error, None)
