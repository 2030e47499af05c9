"""The user's step and its state: all that the Trainer and `fit` have in common."""

import collections
import contextlib
import functools
import operator
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import keras

from checkpointing import Checkpoint
from checkpointing.internal import Inventory, Snapshot
from trainers.changes import hyperparameters, identify, loading
from trainers.changes.hyperparameters import Hyperparameters
from trainers.changes.tracing import Tracer
from trainers.checks import finite
from trainers.engine.engine import Block, Engine
from trainers.engine.placement import Placement
from trainers.frameworks import is_a
from trainers.run.identity import measure
from trainers.run.outside import is_log
from trainers.run.record import OWN, STEP, Record
from trainers.run.run import Options, Run
from trainers.run.settings import as_json
from trainers.run.stages import Change, History
from trainers.seeding import current_seed, keeping_generators
from trainers.sources import Listener, Source
from trainers.sources.batches import fingerprint
from trainers.variables import Variable, count_of, value_of
from trainers.watch.places import Place, find

_TRIAL_BYTES = 1 << 30


def new_run(
    options: Options,
    mode: str,
    placement: Placement,
    open_source: Callable[[Listener], Source],
    environment: Callable[[int], dict[str, Any]],
) -> Run:
    """A run under the seed that is set now. `environment` takes the number of replicas."""
    return Run(
        options,
        settings={"config": as_json(options.config), "mode": mode, "seed": current_seed()},
        environment=lambda: environment(placement.replicas),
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
        engine: Engine,
        tracer: Tracer,
        exempt: Collection[str] = (),
    ) -> None:
        self._user_state, self._own_state, self._run = state, own_state, run
        self.placement, self.engine, self.tracer, self._exempt = placement, engine, tracer, exempt
        self._written: list[Variable] = []
        self.hyperparameters = Hyperparameters()
        self.is_untouched, self.steps_begun = True, 0
        self._holders: list[dict[str, Any]] = []
        self._step = step
        self._telltale: tuple[str, Variable] | None = None
        run.outside.is_scratch = identify.is_scratch

    @property
    def state(self) -> dict[str, Any]:
        """All that a checkpoint holds, but for the record."""
        own = {"writer": self._run.writer, "eval_writer": self._run.eval_writer}
        return {**self._user_state, OWN: own | self._own_state()}

    @property
    def written(self) -> list[Variable]:
        """The variables that the step may change."""
        return self._written

    def inventory(self) -> Inventory:
        return Inventory(self.state)

    def objects(self) -> list[Any]:
        """Some of the user's variables, by which a later call knows the same state again."""
        return list(Inventory(self._user_state).variables.values())[:64]

    def snapshot(self, *, only_random: bool = False) -> Snapshot:
        """Leaves out what the data's threads own, since they go on meanwhile."""
        return Snapshot(self.state, only_random, skip=self._run.source.shared)

    # Steps, and the user's code between them.

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds all training."""
        with keeping_generators(self._user_state, self._run.source), self.placement.running():
            yield

    def catch_up(self) -> None:
        """Reads the data up to the saved position, where a resume has put that off."""
        if self._run.source.is_behind:
            outside = self._run.outside  # The data may repeat its own changes to those values.
            saved = self.save_outside() if outside.steers_data else None
            with self._run.signals.abandoning():
                self._run.source.catch_up()
            if saved is not None:
                outside.load_state_dict(saved)

    @contextlib.contextmanager
    def blocks(self, count: int) -> Iterator[Iterator[Block]]:
        """Gives the results of up to `count` steps as they run. The caller adds them to the run."""
        run, before, started = self._run, self._run.progress.step, time.perf_counter()
        self.is_untouched, self.steps_begun = False, self.steps_begun + 1
        randomness = self.engine.randomness
        is_row = self.engine.calls_python and count > 1 and not run.source.may_draw
        row = randomness.in_a_row() if randomness and is_row else contextlib.nullcontext()
        with self.tracer.running(), row:
            yield self.engine.run(run.source, before + 1, count)
        run.clock.record_loop(run.progress.step - before, time.perf_counter() - started)
        if self.steps_begun == 1:  # What cannot be saved is refused now, not at the first save.
            self.save_outside()

    def publish_step(self) -> None:
        """Shows the number of finished steps to the user's code."""
        run = self._run
        run.writer.global_step = run.eval_writer.global_step = run.progress.step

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
                The state is walked only if a value that the step reads was assigned.
        """
        if self.engine.calls_python and not quick:
            self.tracer.notice_steps(inventory or self.inventory())
        before = self._attributes() if quick else []
        if not quick:
            self.note_weights()
        assert self.engine.randomness
        with self.engine.randomness.seeded(purpose, number, host=not self._run.source.runs_python):
            yield
        if not quick or any(map(operator.is_not, before, self._attributes())):
            self.note_weights()
            inventory = inventory or self.inventory()
            self.tracer.notice_observer(who, self.state, inventory)
            kinds = "keras.Layer", "keras.Optimizer", "tensorflow.Module"
            self._holders = [vars(x) for x in inventory.parts.values() if is_a(x, *kinds)]

    def _attributes(self) -> list[Any]:
        held = [value for holder in self._holders for value in holder.values()]
        return held + self.tracer.values_at_a_glance()

    def note_weights(self) -> None:
        """For each moment at which the user's code may save the weights, to load them later."""
        if self._run.folder and not self.is_untouched and not self.placement.is_remote:
            self._telltale = self._telltale or identify.telltale(self.inventory())
            if self._telltale:
                self._run.waypoints.add(self._telltale[0], measure(value_of(self._telltale[1])))

    @contextlib.contextmanager
    def undoing(self, *, writers: bool = True) -> Iterator[None]:
        """Afterwards, the state, the writers and what lies outside are as they were before."""
        before, outside = self.snapshot(), self._run.outside
        values, saved = hyperparameters.attributes(before.inventory), self.save_outside()
        yield
        before.restore(writers=writers)
        outside.load_state_dict(saved)
        hyperparameters.assign(before.inventory, values)
        self.tracer.notice(self.state, before.inventory)

    @property
    def can_try(self) -> bool:
        """Whether a trial step is possible. It needs a second copy of the state."""
        is_alone = not (self.placement.has_peers or self.placement.is_remote)
        return is_alone and size_of(self.inventory()) <= _TRIAL_BYTES

    def try_step(self) -> tuple[dict[str, Any], dict[str, float]]:
        """Runs the step on some batch, and undoes it. Returns its conditions and its results."""
        run, batch = self._run, self._run.source.example()
        conditions = hyperparameters.read(self.inventory()) | {"batch": [fingerprint(batch)]}
        logs = [(x.get(), len(x.get())) for x in find(self._step) if is_log(x)]
        with self.undoing(writers=False), run.muted(), self.tracer.running():
            results = self.engine.run_once(run.source, batch, run.progress.step + 1)
            self.tracer.notice_steps(inventory := self.inventory())
            if telltale := identify.telltale(inventory):
                results[telltale[0]] = measure(value_of(telltale[1]))
        for log, length in logs:
            while isinstance(log, list | collections.deque) and len(log) > length:
                log.pop()
        return conditions, results

    # What lies outside the state.

    def follow(self, name: str, places: list[Place], *, matters: bool = True) -> None:
        """Has the run save what the code of these places changes there."""
        run = self._run
        if run.checkpoints.folder and name not in run.outside:
            inventory = self.inventory()
            whole = [inventory.parts.get(key) for key in inventory.objects]
            known = {
                *map(id, [*whole, self._user_state, *run.source.generators, *run.source.shared])
            }
            places = list(filter(identify.is_outside, places))
            run.outside.follow(name, places, known, run.source.places, matters=matters)

    def follow_step(self) -> None:
        self._run.outside.rebase()
        self._telltale = None
        if STEP not in self._run.outside:
            self.follow(STEP, identify.step_places(self._step, self.inventory()))

    def save_outside(self, inventory: Inventory | None = None) -> dict[str, Any]:
        if not self._run.checkpoints.folder:
            return {}
        inventory = inventory or self.inventory()
        saved = [*inventory.parts.values(), *inventory.variables.values()]
        return self._run.outside.state_dict(set(map(id, saved)))

    def prepare(self) -> None:
        """Traces and audits the step."""
        with self._run.outside.ignoring():
            self.tracer.prepare(self.state)
        self._written = self._guess_written()

    def _guess_written(self) -> list[Variable]:
        """All but settings, and constants such as a mask of infinities."""
        inventory = self.inventory()
        fixed = hyperparameters.settings(inventory)
        return [x for k, x in inventory.variables.items() if k not in fixed and finite.is_finite(x)]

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
        return finite.first_non_finite(inventory, self.written, self._exempt)

    def check(self, inventory: Inventory) -> None:
        """Refuses to save a state that has gone bad."""
        if key := self.first_non_finite(inventory):
            step = self._run.progress.step
            problem = f"{key} is not finite after step {step}, which was therefore not saved."
            raise self._run.non_finite(problem, step, key)
        self.tracer.notice_steps(inventory)

    def record(self, inventory: Inventory) -> dict[str, Any]:
        """Its own fields of the `Record`. Every peer must call this."""
        written = self.written
        self.note_weights()
        return {
            "hyperparameters": self.hyperparameters.record(
                inventory, {inventory.key_of(variable) for variable in written}
            ),
            "optimizers": loading.optimizer_classes(inventory),
            "outside": self.save_outside(inventory),
            "copies": self.placement.gather_copies(self.state, written),
        }

    def restore(self, checkpoint: Checkpoint, record: Record, *, may_differ: bool) -> list[str]:
        """Loads a checkpoint. Names the optimizers and hooks that stay as the script made them."""
        self.is_untouched = False
        loader = loading.Loader(
            self._run.checkpoints, checkpoint, self.state, record.optimizers, bool(record.identity)
        )
        run_step = functools.partial(self.tracer.run_unlogged, record.progress.step)
        if not self.engine.is_compiled and loader.build_model(run_step):
            self._run.outside.load_state_dict(record.outside)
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
        now, before = (
            keras.tree.flatten(s["config"]) for s in (self._run.settings, record.settings)
        )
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


def size_of(inventory: Inventory) -> int:
    """In bytes."""
    variables = inventory.variables.values()
    arrays = sum(getattr(part, "nbytes", 0) for part in inventory.parts.values())
    return arrays + sum(count_of(v) * _item_size(v) for v in variables)


def _item_size(variable: Variable) -> int:
    return getattr(variable.dtype, "size", None) or value_of(variable).dtype.itemsize
