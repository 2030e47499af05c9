"""Keeps a step's trace true to the Python values that it was traced with."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from checkpointing.internal import Inventory, Snapshot
from summaries import SummaryWriter
from trainers.changes import optimizers
from trainers.changes.hyperparameters import PLAIN, Values, attributes
from trainers.changes.identify import step_places
from trainers.checks.audit import Audit
from trainers.engine.engine import Engine
from trainers.errors import TrainingError
from trainers.frameworks import TENSORS, classes, is_a, is_symbolic
from trainers.run.console import Console
from trainers.seeding import borrowing, current_seed, derive_seed, remember, seed_generators
from trainers.sources import Source
from trainers.watch.digests import as_numpy
from trainers.watch.generators import drawing, global_generators, own_generators
from trainers.watch.places import Place
from trainers.watch.values import differences, fingerprint

_ARRAYS = ("numpy.ndarray", *TENSORS)
_MODULES = ("keras.Layer", "tensorflow.Module")
_BY_IDENTITY = (*_MODULES, "keras.Optimizer", "keras.Variable", "tensorflow.Variable")
_MANY_TRACES = 10


class Tracer:
    """Traces and audits a step, and does so again when something changes that a trace fixes.

    It sees the plain attributes of the state's layers, modules and optimizers, `trainable` among
    them, and the Python values that the step's own code names.

    Attributes:
        is_ready: `prepare` has been called since the last change.
        revision: Counts the changes.
    """

    def __init__(
        self,
        step: Callable,
        engine: Engine,
        source: Source,
        audit: Audit,
        writer: SummaryWriter,
        console: Console,
    ) -> None:
        self._step, self._engine, self._source, self._audit = step, engine, source, audit
        self._writer, self._console = writer, console
        self._places: list[Place] = []
        self._plain_places: list[Place] = []
        self._fixed_draws: Callable[[], None] | None = None
        self._seen: Values = {}  # Fingerprints, by a key of the state or a label of a place.
        self._holders: list[Any] = []  # The state's layers and modules.
        self._draws: list[list[str]] = []  # The generators that each trace has drawn from.
        self._scratch: set[str] = set()  # What tracing itself changes.
        self.is_ready = False
        self._retraced_for_hooks = 0
        self.revision = 0
        self.is_compiled = engine.is_compiled
        engine.reset(self._tracing)

    def prepare(self, state: Mapping[str, Any]) -> None:
        """Makes the step ready to run. An eager one is audited at its next call."""
        inventory = Inventory(state)
        self._places = [
            x for x in step_places(self._step, inventory) if not _is_keyed(x, inventory)
        ]
        self._plain_places = [x for x in self._places if isinstance(x.get(), PLAIN)]
        if self._engine.is_compiled:
            self._trace(state)
        if self._engine.calls_python:
            self._engine.watch_next_step(self._first_call(state))
        self._seen, self.is_ready = _fingerprints(self._read(Inventory(state))), True

    def running(self) -> contextlib.AbstractContextManager:
        """Where steps run."""
        return contextlib.nullcontext()

    def run_unlogged(self, number: int) -> None:
        """Runs the step on some batch. An eager one makes its variables only in that way."""
        with self._writer.muted():
            self._engine.run_once(self._source, self._source.example(), number)

    def invalidate(self) -> None:
        """Has the step, and the evaluation, traced again before they next run."""
        self._engine.reset(self._tracing)
        self.is_ready, self._draws = False, []
        self.revision += 1

    def notice(self, state: Mapping[str, Any], inventory: Inventory) -> list[str]:
        """Acts on what has changed since it last looked, and returns the names of that."""
        before, changed = self._seen, self._update(inventory)
        thawed = [key for key in changed if key.endswith("/trainable") and not before[key]]
        parts = [inventory.parts.get(key.removesuffix("/trainable")) for key in thawed]
        if variables := [part for part in parts if isinstance(part, keras.Variable)]:
            optimizers.adopt(state, variables)
        if changed:
            self.invalidate()
        return changed

    def notice_steps(self, inventory: Inventory) -> None:
        """Takes in what the step's Python has changed, which needs no new trace."""
        if self._engine.calls_python and self.is_ready:
            self._update(inventory)

    def notice_observer(self, who: str, state: Mapping[str, Any], inventory: Inventory) -> None:
        """Acts on what an evaluation or the hooks have changed."""
        if changed := self.notice(state, inventory):
            self._retraced_for_hooks += self._engine.is_compiled
        if changed and self._retraced_for_hooks == _MANY_TRACES:
            self._console.warn(
                f"{who} keeps changing {changed[0]}, and each time the step is traced again, "
                "which is slow. Keep it in a tf.Variable in the state, or a keras.Variable.",
                UserWarning,
            )

    def values_at_a_glance(self) -> list[Any]:
        """The numbers and texts outside the state that the step reads."""
        return [place.get() for place in self._plain_places]

    def _trace(self, state: Mapping[str, Any]) -> None:
        """Setting up, as in building a layer, draws or changes a value in the first trace alone.

        So where a trace does that, a second one tells whether the step means to do it every time.
        """
        changed = self._trace_once(state)
        # TensorFlow itself repeats a trace that has made variables.
        has_drawn = len(self._draws) == 1 and self._draws[-1] and not self._fixed_draws
        if self._needs_other_trace() or changed or has_drawn:
            self.invalidate()
            changed &= self._trace_once(state)
        if self._draws and self._draws[-1] and not self._fixed_draws:
            self._fix_draws(self._draws[-1])
            self.invalidate()
            self._trace_once(state)
        if changed:
            self._refuse_if_traces_differ(state, min(changed))

    def _trace_once(self, state: Mapping[str, Any]) -> set[str]:
        """Returns the keys of the numbers and arrays in the state that tracing has changed."""
        before = self._read_saved(state)
        self._trace_step(state)
        changed = set(differences(before, self._read_saved(state)))
        self._scratch |= changed
        return {key for key in changed if not isinstance(before[key], bool | str | None)}

    def _trace_step(self, state: Mapping[str, Any]) -> None:
        self._engine.trace(self._source)

    def _needs_other_trace(self) -> bool:
        """Whether the first trace has shown that it must be made in another way."""
        return False

    def _refuse_if_traces_differ(self, state: Mapping[str, Any], key: str) -> None:
        before = self._engine.digest(Inventory(state))
        self.invalidate()
        self._trace_once(state)
        if self._engine.digest(Inventory(state)) != before:
            raise TrainingError(
                f"train_step changes {key} in Python, which runs only while the step is traced, "
                "so the value does not change with each step, and a restart would get another.",
                'Keep it in a variable, or use mode="eager" (run_eagerly=True under fit).',
            )

    def _fix_draws(self, labels: list[str]) -> None:
        """Has every trace draw the same numbers, whenever it happens."""
        self._fixed_draws = remember(own_generators(self._places).values())
        self._console.warn(
            f"train_step draws from {labels[0]} only while it is traced, so every step gets the "
            "same number. Draw with tf.random or keras.random, or run the step eagerly.",
            UserWarning,
        )

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        """Goes around each run of a compiled step's Python."""
        in_doubt = self._places if self._source.runs_python else None
        shared, own = global_generators(used_in=in_doubt), own_generators(self._places)
        with contextlib.ExitStack() as stack:
            if self._fixed_draws:
                stack.enter_context(borrowing([*shared.values(), *own.values()]))
                seed_generators(derive_seed(current_seed(), "trace"), shared.values())
                self._fixed_draws()
            drawn_from = stack.enter_context(drawing(shared | own))
            yield
        self._draws.append(drawn_from)

    def _first_call(self, state: Mapping[str, Any]) -> contextlib.AbstractContextManager:
        return self._audit.python_in_step(state, self._places)

    def _update(self, inventory: Inventory) -> list[str]:
        before, values = self._seen, self._read(inventory)
        # What was None and is now an array is scratch space, such as weights kept for a plot.
        arrays = (key for key, value in values.items() if is_a(value, *_ARRAYS))
        self._scratch |= {key for key in arrays if before and before.get(key) is None}
        self._seen = _fingerprints(values)
        return [key for key in differences(before, self._seen) if key not in self._scratch]

    def _read(self, inventory: Inventory) -> Values:
        self._holders = [x for x in inventory.parts.values() if is_a(x, *_MODULES)]
        named = {place.label: place.get() for place in self._places}
        return attributes(inventory, _kinds()) | {
            label: value
            for label, value in named.items()
            if isinstance(value, PLAIN) or is_a(value, *_BY_IDENTITY) or _is_small_array(value)
        }

    def _read_saved(self, state: Mapping[str, Any]) -> Values:
        """The Python values of the state: attributes, and what objects would save."""
        snapshot = Snapshot(state, only_objects=True)
        inventory = snapshot.inventory
        values = _fingerprints(attributes(inventory, _kinds()))
        others = inventory.writers | inventory.random
        return values | {k: v for k, v in snapshot.documents.items() if k not in others}


def _kinds() -> tuple[type, ...]:
    """Those of the attributes that a trace fixes."""
    return PLAIN + classes(*_ARRAYS)


def _is_keyed(place: Place, inventory: Inventory) -> bool:
    """Whether it is a layer's plain attribute, which is followed under its key in the state."""
    is_held = place.owners and isinstance(place.owners[-1], keras.Layer | keras.Optimizer)
    is_plain = is_held and isinstance(place.get(), _kinds())
    return bool(is_plain) and any(part is place.owners[-1] for part in inventory.parts.values())


def _is_small_array(value: Any) -> bool:
    """A large one that a step names is its data."""
    return isinstance(value, np.ndarray) and value.size <= 4096


def _fingerprints(values: Values) -> Values:
    """A trace holds a tensor's numbers, so another tensor with the same ones is no change."""
    return {
        key: fingerprint(as_numpy(value) if is_a(value, *TENSORS) else value)
        for key, value in values.items()
        if not is_symbolic(value)
    }
