"""Keeps a step's trace true to the Python values that it was traced with."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from checkpointing.internal import Inventory, Snapshot
from summaries import SummaryWriter
from trainers import tf_internals
from trainers.changes import optimizers
from trainers.changes.hyperparameters import PLAIN, Values, attributes
from trainers.checks.audit import Audit, is_saved
from trainers.engine.engine import Engine
from trainers.engine.step import NAME
from trainers.results import as_array
from trainers.run.console import Console
from trainers.sources import Source
from trainers.watch.generators import drawing, global_generators, own_generators
from trainers.watch.places import Place, find
from trainers.watch.values import differences, fingerprint

_ARRAYS = (np.ndarray, tf.Tensor)
_BY_IDENTITY = (keras.Layer, keras.Optimizer, keras.Variable, tf.Module, tf.Variable)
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
        self._seen: Values = {}  # Fingerprints, by a key of the state or a label of a place.
        self._holders: list[Any] = []  # The state's layers and modules.
        self._draws: list[list[str]] = []  # The generators that each trace has drawn from.
        self._scratch: set[str] = set()  # What tracing itself changes.
        self._relays = self.is_ready = False
        self._retraced_for_hooks = 0
        self.revision = 0
        self.is_compiled = engine.is_compiled
        engine.reset(self._tracing)

    def prepare(self, state: Mapping[str, Any]) -> None:
        """Makes the step ready to run. An eager one is audited at its next call."""
        self._places = find(self._step)
        if self._engine.is_compiled:
            self._trace(state)
        if self._engine.calls_python:
            self._engine.watch_next_step(self._first_call(state))
        self._seen, self.is_ready = _fingerprints(self._read(Inventory(state))), True

    def running(self) -> contextlib.AbstractContextManager:
        """Where steps run: an eager one's `tf.summary` calls go to the writer."""
        relays = not (self._engine.is_compiled or tf_internals.has_summary_writer())
        return self._writer.as_default() if relays else contextlib.nullcontext()

    def run_unlogged(self, number: int) -> None:
        """Runs the step on some batch. An eager one makes its variables only in that way."""
        with self._writer.muted():
            self._engine.run_once(self._source, self._source.example(), number)

    def run_watched(
        self, state: Mapping[str, Any], batch: Any, number: int, see: Callable
    ) -> dict[str, float]:
        """Runs one update, without XLA, and shows each of its ops to `see`."""
        watching = functools.partial(tf_internals.intercepting_ops, see)
        self.prepare(state)
        self.invalidate()
        try:
            self._engine.reset(watching, "graph" if self.is_compiled else "eager")
            self._engine.watch_next_step(
                contextlib.nullcontext() if self.is_compiled else watching()
            )
            return self._engine.run_once(self._source, batch, number)
        finally:
            self.invalidate()

    def invalidate(self) -> None:
        """Has the step, and the evaluation, traced again before they next run."""
        if called := [name for name in self._audit.called if NAME not in name]:
            places = find(self._step, *self._audit.observers)
            tf_internals.forget_traces(called, [*(x.get() for x in places), *self._holders])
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
            changed = [key for key in self._update(inventory) if "/" in key]
            self.warn_if_unsaved("train_step", changed, inventory)

    def notice_observer(self, who: str, state: Mapping[str, Any], inventory: Inventory) -> None:
        """Acts on what an evaluation or the hooks have changed."""
        if changed := self.notice(state, inventory):
            self.warn_if_unsaved(who, changed, inventory)
            self.trace_again(who, changed[0])

    def trace_again(self, who: str, name: str) -> None:
        """For a value that code between steps has changed. Warns once that has become a habit."""
        self.invalidate()
        self._retraced_for_hooks += self._engine.is_compiled
        if self._retraced_for_hooks == _MANY_TRACES:
            self._console.warn(
                f"{who} keeps changing {name}, and each time the step is traced again, which is "
                "slow. Keep that value in a tf.Variable in the state, or a keras.Variable.",
                UserWarning,
            )

    def warn_if_unsaved(
        self, who: str, changed: list[str], inventory: Inventory, own: Sequence[Place] = ()
    ) -> None:
        """`changed` are keys of the state, or labels of the step's places or of `own`."""
        places = {place.label: place for place in (*self._places, *own)}
        plain = attributes(inventory)
        kept = {
            (id(inventory.parts[key.rpartition("/")[0]]), key.rpartition("/")[2]) for key in plain
        }
        for key in changed:
            if place := places.get(key):
                is_plain = place.owners and (id(place.owners[-1]), place.name) in kept
                is_kept = is_plain or is_saved(place, inventory)
            else:
                is_kept = key in plain or key.rpartition("/")[0] in inventory.objects
            if not is_kept:
                self._console.warn(
                    f"{who} changes {key}, which no checkpoint holds, so a restart loses that. "
                    "Keep it in the state, as a tf.Variable or as a field of a dataclass."
                )

    def describe_step(self) -> list[Any]:
        """The step's own code and the floats that it names, to tell a program that was edited."""
        function = inspect.unwrap(getattr(self._step, "python_function", self._step))
        floats = [(x.label, x.get()) for x in self._places if isinstance(x.get(), float)]
        return [_code(function.__code__) if hasattr(function, "__code__") else None, sorted(floats)]

    def _trace(self, state: Mapping[str, Any]) -> None:
        """Setting up, as in building a layer, draws or changes a value in the first trace alone.

        So where a trace does that, a second one tells whether the step means to do it every time.
        """
        suspects: set[str] = set()
        for is_repeat in (False, True):
            before = self._read_saved(state)
            graph, ops = self._engine.trace(self._source.batch_spec())
            self._audit.read_graph(state, graph, ops)
            changed = set(differences(before, self._read_saved(state)))
            self._scratch |= changed
            drawn_from = self._draws[-1] if self._draws else []
            if is_repeat or len(self._draws) > 1:  # TensorFlow repeats a trace that made variables.
                self._warn_of_python(sorted(suspects & changed), drawn_from)
                drawn_from = []
            suspects = {key for key in changed if not isinstance(before[key], bool | str | None)}
            wants_writer = ops.drops_summaries and not self._relays and self._start_relay()
            if is_repeat or not (suspects or drawn_from or wants_writer):
                break
            self.invalidate()

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        """Goes around each run of a compiled step's Python."""
        in_doubt = self._places if self._source.runs_python else None
        generators = global_generators(used_in=in_doubt) | own_generators(self._places)
        relay = self._writer.as_default() if self._relays else contextlib.nullcontext()
        with relay, drawing(generators) as drawn_from:
            yield
        self._draws.append(drawn_from)

    def _warn_of_python(self, changed: list[str], drawn_from: list[str]) -> None:
        for label in drawn_from:
            self._console.warn(
                f"train_step draws from {label} only while it is traced, so the number is fixed "
                "until a restart. Draw with tf.random or, in eager mode, from np.random or an "
                "np.random.default_rng(seed) that is in the state."
            )
        for key in changed:
            self._console.warn(
                f"train_step changes {key} in Python, which runs only while the step is traced, "
                "so it does not change with each step. Keep it in a tf.Variable, or use "
                'mode="eager".'
            )

    def _start_relay(self) -> bool:
        self._relays = self._engine.can_reach_host
        if not self._relays:
            self._console.warn(
                "train_step calls tf.summary, which logs nothing under XLA or parameter servers. "
                "Return the values from the step instead.",
                UserWarning,
            )
        return self._relays

    @contextlib.contextmanager
    def _first_call(self, state: Mapping[str, Any]) -> Iterator[None]:
        ops = contextlib.nullcontext() if self.is_compiled else self._audit.eager_step(state)
        with ops, self._audit.python_in_step(state, self._places):
            yield

    def _update(self, inventory: Inventory) -> list[str]:
        before, values = self._seen, self._read(inventory)
        # What was None and is now an array is scratch space, such as weights kept for a plot.
        arrays = (key for key, value in values.items() if isinstance(value, _ARRAYS))
        self._scratch |= {key for key in arrays if before and before.get(key) is None}
        self._seen = _fingerprints(values)
        return [key for key in differences(before, self._seen) if key not in self._scratch]

    def _read(self, inventory: Inventory) -> Values:
        self._holders = [
            x for x in inventory.parts.values() if isinstance(x, keras.Layer | tf.Module)
        ]
        named = {place.label: place.get() for place in self._places}
        return attributes(inventory, PLAIN + _ARRAYS) | {
            label: value
            for label, value in named.items()
            if isinstance(value, PLAIN + _BY_IDENTITY) or _is_small_array(value)
        }

    def _read_saved(self, state: Mapping[str, Any]) -> Values:
        """The Python values of the state: attributes, and what objects would save."""
        snapshot = Snapshot(state)
        inventory = snapshot.inventory
        values = _fingerprints(attributes(inventory, PLAIN + _ARRAYS))
        others = inventory.writers | inventory.random
        return values | {k: v for k, v in snapshot.documents.items() if k not in others}


def _is_small_array(value: Any) -> bool:
    """A large one that a step names is its data."""
    return isinstance(value, np.ndarray) and value.size <= 4096


def _fingerprints(values: Values) -> Values:
    """A trace holds a tensor's numbers, so another tensor with the same ones is no change."""
    return {
        key: fingerprint(as_array(value) if isinstance(value, tf.Tensor) else value)
        for key, value in values.items()
        if not tf.is_symbolic_tensor(value)
    }


def _code(code: Any) -> list[Any]:
    constants = [_code(c) if inspect.iscode(c) else c for c in code.co_consts]
    return [code.co_code, code.co_names, [c for c in constants if not isinstance(c, frozenset)]]
