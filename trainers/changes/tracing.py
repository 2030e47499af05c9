"""Keeps a step's trace true to the Python values that it was traced with."""

import contextlib
import functools
import hashlib
import inspect
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from checkpointing import Inventory, Snapshot
from summaries import SummaryWriter
from trainers import closures, tf_internals
from trainers.changes import optimizers
from trainers.changes.hyperparameters import PLAIN, Values, attributes, same
from trainers.checks.audit import Audit, is_saved
from trainers.console import Console
from trainers.engine.engine import Engine
from trainers.engine.step import NAME
from trainers.results import as_array
from trainers.sources import Source

_ARRAYS = (np.ndarray, tf.Tensor)
_BY_IDENTITY = (keras.Layer, keras.Optimizer, keras.Variable, tf.Module, tf.Variable)
_MANY_TRACES = 10


class _Fingerprint(int):
    """Stands for an array's content."""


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
        self._references: list[closures.Reference] = []
        self._seen: Values = {}
        self._scratch: set[str] = set()  # What tracing itself changes.
        self._relays = self.is_ready = False
        self._retraced_for_hooks = 0
        self.revision = 0
        self.is_compiled = engine.is_compiled

    def prepare(self, state: Mapping[str, Any]) -> None:
        """Makes the step ready to run. An eager one is audited at its next call."""
        self._references = closures.references(self._step)
        callbacks = self._trace(state) if self._engine.is_compiled else set()
        if self._engine.calls_python:
            self._engine.watch_next_step(self._first_call(state, callbacks))
        self._seen, self.is_ready = self._read(Inventory(state)), True

    def running(self) -> contextlib.AbstractContextManager:
        """Where steps run: an eager one's `tf.summary` calls go to the writer."""
        relays = not (self._engine.is_compiled or tf_internals.has_summary_writer())
        return self._writer.as_default() if relays else contextlib.nullcontext()

    def run_unlogged(self, number: int) -> None:
        """Runs the step on some batch. An eager one makes its variables only in that way."""
        with self._writer.record_every(2**62):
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
        tf_internals.forget_traces([name for name in self._audit.called if NAME not in name])
        self._engine.reset(self._writer.as_default if self._relays else contextlib.nullcontext)
        self.is_ready = False
        self.revision += 1

    def notice(self, state: Mapping[str, Any], found: Inventory) -> list[str]:
        """Acts on what has changed since it last looked, and returns the names of that."""
        before, changed = self._seen, self._update(found)
        thawed = [key for key in changed if key.endswith("/trainable") and not before[key]]
        parts = [found.parts.get(key.removesuffix("/trainable")) for key in thawed]
        if variables := [part for part in parts if isinstance(part, keras.Variable)]:
            optimizers.adopt(state, variables)
        if changed:
            self.invalidate()
        return changed

    def notice_steps(self, found: Inventory) -> None:
        """Takes in what the step's Python has changed, which needs no new trace."""
        if self._engine.calls_python and self.is_ready:
            changed = [key for key in self._update(found) if "/" in key]
            self.warn_if_unsaved("train_step", changed, found)

    def notice_observer(self, who: str, state: Mapping[str, Any], found: Inventory) -> None:
        """Acts on what an evaluation or the hooks have changed."""
        if changed := self.notice(state, found):
            self.warn_if_unsaved(who, changed, found)
            self._retraced_for_hooks += self._engine.is_compiled
            if self._retraced_for_hooks == _MANY_TRACES:
                self._console.warn(
                    f"{who} keeps changing {changed[0]}, and each time the step is traced again, "
                    "which is slow. Keep that value in a tf.Variable in the state.",
                    UserWarning,
                )

    def warn_if_unsaved(
        self, who: str, changed: list[str], found: Inventory, own: Sequence[closures.Reference] = ()
    ) -> None:
        """`changed` are keys of the state, or labels of the step's references or of `own`."""
        named = {reference.label: reference for reference in (*self._references, *own)}
        plain = attributes(found)
        kept = {(id(found.parts[key.rpartition("/")[0]]), key.rpartition("/")[2]) for key in plain}
        for key in changed:
            if reference := named.get(key):
                place = id(reference.owners[-1]) if reference.owners else None, key.split(".")[-1]
                is_kept = place in kept or is_saved(reference, found)
            else:
                is_kept = key in plain or key.rpartition("/")[0] in found.objects
            if not is_kept:
                self._console.warn(
                    f"{who} changes {key}, which no checkpoint holds, so a restart loses that. "
                    "Keep it in the state, as a tf.Variable or as a field of a dataclass."
                )

    def describe_step(self) -> list[Any]:
        """The step's own code and the floats that it names, to tell a program that was edited."""
        function = inspect.unwrap(getattr(self._step, "python_function", self._step))
        floats = [(r.label, r.get()) for r in self._references if isinstance(r.get(), float)]
        return [_code(function.__code__) if hasattr(function, "__code__") else None, sorted(floats)]

    def _trace(self, state: Mapping[str, Any]) -> set[str]:
        """Returns the tokens of the step's callbacks."""
        suspects: set[str] = set()
        for is_repeat in (False, True):
            before = self._read_saved(state)
            with self._audit.tracing(self._references):
                graph, ops = self._engine.trace(self._source.batch_spec())
            self._audit.read_graph(state, graph, ops)
            after = self._read_saved(state)
            changed = {key for key in before if not same(before[key], after.get(key, before[key]))}
            self._scratch |= changed
            for key in sorted(suspects & changed):
                self._console.warn(
                    f"train_step changes {key} in Python, which runs only while the step is "
                    "traced, so it does not change with each step. Keep it in a tf.Variable, or "
                    'use mode="eager".'
                )
            # Something that is only set up changes once. A count changes again in a second trace.
            suspects = {key for key in changed if not isinstance(before[key], bool | str | None)}
            wants_writer = ops.drops_summaries and not self._relays and self._start_relay()
            if is_repeat or not (suspects or wants_writer):
                break
            self.invalidate()
        return ops.callbacks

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
    def _first_call(self, state: Mapping[str, Any], callbacks: set[str]) -> Iterator[None]:
        audit, is_eager = self._audit, not self._engine.is_compiled
        with (
            audit.eager_step(state) if is_eager else contextlib.nullcontext(),
            audit.python_in_step(state, self._references, callbacks, self._source.runs_python),
        ):
            yield

    def _update(self, found: Inventory) -> list[str]:
        before, now = self._seen, self._read(found)
        # What was None and is now an array is scratch space, such as weights kept for a plot.
        arrays = (key for key, value in now.items() if isinstance(value, _Fingerprint))
        self._scratch |= {key for key in arrays if before and before.get(key) is None}
        self._seen = now
        changed = [key for key in before if not same(before[key], now.get(key, before[key]))]
        return [key for key in changed if key not in self._scratch]

    def _read(self, found: Inventory) -> Values:
        named = {reference.label: reference.get() for reference in self._references}
        values = attributes(found, PLAIN + _ARRAYS) | {
            label: value
            for label, value in named.items()
            if isinstance(value, PLAIN + _BY_IDENTITY) or _is_small_array(value)
        }
        return _comparable(values)

    def _read_saved(self, state: Mapping[str, Any]) -> Values:
        """The Python values of the state: attributes, and what objects would save."""
        snapshot = Snapshot(state)
        found = snapshot.inventory
        values = _comparable(attributes(found, PLAIN + _ARRAYS))
        others = found.writers | found.random
        return values | {k: v for k, v in snapshot.documents.items() if k not in others}


def _is_small_array(value: Any) -> bool:
    """A large one that a step names is its data."""
    return isinstance(value, np.ndarray) and value.size <= 4096


def _comparable(values: Values) -> Values:
    return {key: _stand_in(v) for key, v in values.items() if not tf.is_symbolic_tensor(v)}


def _stand_in(value: Any) -> Any:
    if isinstance(value, numbers.Number | str | np.generic | None):
        return value
    if isinstance(value, _BY_IDENTITY):
        return id(value)
    array = as_array(value)
    content = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
    return _Fingerprint.from_bytes(hashlib.blake2b(content, digest_size=8).digest())


def _code(code: Any) -> list[Any]:
    constants = [_code(c) if inspect.iscode(c) else c for c in code.co_consts]
    return [code.co_code, code.co_names, [c for c in constants if not isinstance(c, frozenset)]]
