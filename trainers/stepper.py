"""The user's step and its state under TensorFlow: all that the Trainer and `fit` have in common."""

import contextlib
import inspect
import operator
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from checkpointing import Checkpoint
from checkpointing.internal import Inventory, Snapshot
from trainers.changes import hyperparameters, loading
from trainers.changes.hyperparameters import Hyperparameters
from trainers.changes.tracing import Tracer
from trainers.checks import finite, machine
from trainers.checks.audit import Audit
from trainers.engine import ordered_sums
from trainers.engine.blocks import Block
from trainers.engine.engine import Engine
from trainers.engine.placement import Placement
from trainers.engine.randomness import Randomness
from trainers.run.console import Console
from trainers.run.record import OWN, Record
from trainers.run.run import Options, Run
from trainers.run.settings import as_json
from trainers.run.stages import Change, History
from trainers.seeding import current_seed, derive_seed, keeping_generators
from trainers.sources import Source


def new_run(
    options: Options, mode: str, placement: Placement, open_source: Callable[[Console], Source]
) -> Run:
    """A run whose steps TensorFlow will do, under the seed that is set now."""
    return Run(
        options,
        settings={"config": as_json(options.config), "mode": mode, "seed": current_seed()},
        environment=lambda: machine.environment(placement.replicas),
        peers=placement,
        open_source=open_source,
    )


class Stepper:
    """Traces a step, runs it in blocks, and checks, saves and restores the state that it changes.

    Args:
        state: The user's state.
        own_state: Gives the program's own parts of the state, such as its hooks.
        exempt: The keys of variables that may be NaN or infinite.

    Attributes:
        rng: A generator for the step, which is saved with the run.
        step_tensor: Holds N during update N.
        is_untouched: The state is as the script made it: nothing was restored, and no step ran.
        steps_begun: Counts the calls of `blocks`.
    """

    def __init__(
        self,
        step: Callable,
        state: Mapping[str, Any],
        own_state: Callable[[], dict[str, Any]],
        run: Run,
        placement: Placement,
        exempt: Collection[str] = (),
    ) -> None:
        self._user_state, self._own_state, self._run = state, own_state, run
        self.placement, self._exempt = placement, exempt
        seed, console = run.settings["seed"], run.console
        with placement.scope():
            self.rng = tf.random.Generator.from_seed(derive_seed(seed, "rng"), alg="philox")
            self.step_tensor = tf.Variable(0, dtype=tf.int64, trainable=False, name="step")
        counters = [self.step_tensor, run.writer.step_tensor]
        self.randomness = Randomness(seed, placement.strategy)
        self.own_variables = [*counters, self.randomness.variable]
        # A step that needs no data may leave its parameter out.
        unary = step if inspect.signature(step).parameters else lambda batch: step()
        placed = placement.for_training(unary)
        self.engine = Engine(placed, run.mode, placement, self.randomness, counters)
        self.audit = Audit(self.own_variables, run.source, console.warn)
        self.tracer = Tracer(step, self.engine, run.source, self.audit, run.writer, console)
        self.hyperparameters = Hyperparameters()
        self.is_untouched, self.steps_begun = True, 0
        self._holders: list[dict[str, Any]] = []

    @property
    def state(self) -> dict[str, Any]:
        """All that a checkpoint holds, but for the record."""
        own = {"rng": self.rng, "writer": self._run.writer, "eval_writer": self._run.eval_writer}
        return {**self._user_state, OWN: own | self._own_state()}

    def inventory(self) -> Inventory:
        return Inventory(self.state)

    def snapshot(self, *, only_random: bool = False) -> Snapshot:
        """Leaves out what the data's threads own, since they go on meanwhile."""
        return Snapshot(self.state, only_random, skip=self._run.source.shared)

    # Steps, and the user's code between them.

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds all training."""
        with (
            keeping_generators(self._user_state, self._run.source),
            self.placement.running(),
            ordered_sums.while_running(),
        ):
            yield

    def catch_up(self) -> None:
        """Reads the data up to the saved position, where a resume has put that off."""
        if self._run.source.is_behind:
            with self._run.signals.abandoning():
                self._run.source.catch_up()

    @contextlib.contextmanager
    def blocks(self, count: int) -> Iterator[Iterator[Block]]:
        """Gives the results of up to `count` steps as they run. The caller adds them to the run."""
        run, before, started = self._run, self._run.progress.step, time.perf_counter()
        self.is_untouched, self.steps_begun = False, self.steps_begun + 1
        with self.tracer.running():
            yield self.engine.run(run.source, before + 1, count)
        run.clock.record_loop(run.progress.step - before, time.perf_counter() - started)

    def publish_step(self) -> None:
        """Shows the number of finished steps to the user's code."""
        run = self._run
        run.writer.global_step = run.eval_writer.global_step = run.progress.step
        self.step_tensor.assign(run.progress.step, read_value=False)

    @contextlib.contextmanager
    def calling(
        self,
        who: str,
        purpose: str,
        number: int,
        inventory: Inventory | None = None,
        *,
        quick: bool = False,
    ) -> Iterator[None]:
        """Surrounds the user's code between steps. Its draws repeat, and its changes take effect.

        Args:
            who: What warnings call that code.
            purpose, number: What its seeds are made from.
            inventory: That of the state, if the caller has it at hand.
            quick: For code around each batch, where a walk of the state would outlast a small step.
                The state is walked only if an attribute of a layer or an optimizer was assigned.
        """
        if self.engine.calls_python and not quick:
            self.tracer.notice_steps(inventory or self.inventory())
        before = self._attributes() if quick else []
        with self.randomness.seeded(purpose, number, host=not self._run.source.runs_python):
            yield
        if not quick or any(map(operator.is_not, before, self._attributes())):
            inventory = inventory or self.inventory()
            self.tracer.notice_observer(who, self.state, inventory)
            kinds = keras.Layer | keras.Optimizer | tf.Module
            self._holders = [vars(x) for x in inventory.parts.values() if isinstance(x, kinds)]

    def _attributes(self) -> list[Any]:
        return [value for holder in self._holders for value in holder.values()]

    @contextlib.contextmanager
    def undoing(self) -> Iterator[None]:
        """Afterwards, the state and the writers are as they were before."""
        before = self.snapshot()
        values = hyperparameters.attributes(before.inventory)
        yield
        before.restore()
        hyperparameters.assign(before.inventory, values)
        self.tracer.notice(self.state, before.inventory)

    # The script's changes between calls.

    @contextlib.contextmanager
    def in_control(self) -> Iterator[None]:
        """Hyperparameters that change inside are changed by training, and not by the script."""
        self.hyperparameters.take_over(self.inventory())
        try:
            yield
        finally:
            self.hyperparameters.hand_back(self.inventory())

    def notice_changes(self) -> None:
        self.tracer.notice(self.state, self.inventory())

    def keep_changes(self) -> tuple[Change, list[str]]:
        """Goes on with the state as it is. Returns what the script has set, and other changes."""
        inventory = self.inventory()
        change = self.hyperparameters.keep(inventory)
        changed = self.tracer.notice(self.state, inventory)
        return change, [name for name in changed if "/" not in name]

    # Checkpoints.

    def first_non_finite(self, inventory: Inventory | None = None) -> str | None:
        inventory = inventory or self.inventory()
        return finite.first_non_finite(inventory, self.audit.written, self._exempt)

    def check(self, inventory: Inventory) -> None:
        """Refuses to save a state that has gone bad."""
        if key := self.first_non_finite(inventory):
            step = self._run.progress.step
            problem = f"{key} is not finite after step {step}, which was therefore not saved."
            raise self._run.non_finite(problem, step, key)
        self.tracer.notice_steps(inventory)

    def record(self, inventory: Inventory) -> dict[str, Any]:
        """Its own fields of the `Record`. Every peer must call this."""
        written = self.audit.written
        return {
            "hyperparameters": self.hyperparameters.record(
                inventory, {inventory.key_of(variable) for variable in written}
            ),
            "optimizers": loading.optimizer_classes(inventory),
            "copies": self.placement.gather_copies(self.state, written),
        }

    def restore(self, checkpoint: Checkpoint, record: Record, *, may_differ: bool) -> list[str]:
        """Loads a checkpoint. Names the optimizers and hooks that stay as the script made them."""
        self.is_untouched = False
        loader = loading.Loader(self._run.checkpoints, checkpoint, self.state, record.optimizers)
        if not self.engine.is_compiled:
            loader.build_model(lambda: self.tracer.run_unlogged(record.progress.step))
        afresh = loader.load(may_differ=may_differ)
        if loader.has_rebuilt:
            self.tracer.invalidate()
        if record.copies:
            self.placement.assign_copies(self.inventory().variables, record.copies)
        return afresh

    def history(self, record: Record) -> History:
        """The hyperparameters of a checkpoint that has just been restored."""
        if record.hyperparameters is not None:
            return record.hyperparameters
        now, before = (tf.nest.flatten(s["config"]) for s in (self._run.settings, record.settings))
        new_numbers = {value for value in now if isinstance(value, float) and value not in before}
        return self.hyperparameters.guess_history(self.inventory(), new_numbers)

    def set_hyperparameters(self, history: History, *, as_saved: bool) -> Change:
        """Sets each as `history` has it or, unless `as_saved`, to a new value of the script's."""
        inventory, step = self.inventory(), self._run.progress.step
        later = [edit for edit in reversed(self._run.stages.edits) if edit.step >= step]
        first = {key: given[0] for edit in later for key, given in edit.before["given"].items()}
        change = self.hyperparameters.resume(inventory, history, first, as_saved=as_saved)
        self.tracer.notice(self.state, inventory)
        return change
