"""What tracing needs besides under TensorFlow: the audit of ops, and a way out for `tf.summary`."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from trainers import tf_internals
from trainers.changes.tracing import Tracer
from trainers.checks.op_audit import OpAudit
from trainers.engine.tensorflow import TensorFlowEngine
from trainers.op_seeds import STEP
from trainers.watch.places import find


class TensorFlowTracer(Tracer):
    _engine: TensorFlowEngine
    _audit: OpAudit
    _relays = _has_forgotten = _drops_summaries = False

    def running(self) -> contextlib.AbstractContextManager:
        """An eager step's `tf.summary` calls go to the writer."""
        relays = not (self._engine.is_compiled or tf_internals.has_summary_writer())
        return self._writer.as_default() if relays else contextlib.nullcontext()

    def invalidate(self) -> None:
        if called := [name for name in self._audit.called if STEP not in name]:
            places = find(self._step, *self._audit.observers)
            tf_internals.forget_traces(called, [*(x.get() for x in places), *self._holders])
        super().invalidate()

    def _trace_step(self, state: Mapping[str, Any]) -> None:
        graph, ops = self._engine.trace(self._source)
        if self._audit.has_old_draws(ops) and not self._has_forgotten:
            self._has_forgotten = True  # Traced again, they can be seeded.
            self._audit.called |= ops.called
            self.invalidate()
            graph, ops = self._engine.trace(self._source)
        self._audit.read_graph(state, graph, ops)
        self._drops_summaries = ops.drops_summaries

    def _needs_other_trace(self) -> bool:
        return self._drops_summaries and not self._relays and self._start_relay()

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        relay = self._writer.as_default() if self._relays else contextlib.nullcontext()
        with relay, super()._tracing():
            yield

    @contextlib.contextmanager
    def _first_call(self, state: Mapping[str, Any]) -> Iterator[None]:
        ops = contextlib.nullcontext() if self.is_compiled else self._audit.eager_step(state)
        with ops, super()._first_call(state):
            yield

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

    def _start_relay(self) -> bool:
        self._relays = self._engine.can_reach_host
        if not self._relays:
            self._console.warn(
                "train_step calls tf.summary, which logs nothing under XLA or parameter servers. "
                "Return the values from the step instead.",
                UserWarning,
            )
        return self._relays
