"""Runs training steps: in one compiled loop where the data allows it, else one at a time."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from trainers import ordered_sums
from trainers.audit import Audit
from trainers.batches import END
from trainers.feed import Feed
from trainers.placement import Placement
from trainers.results import as_floats, as_tensors, result_keys

MODES = ("eager", "graph", "xla")

Block = tuple[int, dict[str, list[float]]]
"""A number of consecutive steps, and each key's value at each of them."""


def compile_step(step: Callable, mode: str) -> Callable:
    """`step` as the mode runs it. XLA gets one step, so loop lengths cannot change a result."""
    if mode not in MODES:
        raise ValueError(f"mode is {mode!r}; use one of {', '.join(MODES)}.")

    def traced(batch: Any) -> Any:
        with ordered_sums.while_tracing():
            return step(batch)

    return step if mode == "eager" else tf.function(traced, jit_compile=mode == "xla")


def _taking_a_batch(step: Callable) -> Callable:
    """Lets a step that needs no data leave its parameter out."""
    return step if inspect.signature(step).parameters else lambda batch: step()


class Stepper:
    """Applies a step to the feed's batches.

    Args:
        counters: Variables that hold N during update N. Those that a compiled step does not read
            cost nothing.
    """

    def __init__(
        self,
        step: Callable,
        mode: str,
        feed: Feed,
        placement: Placement,
        counters: list[tf.Variable],
        audit: Audit,
    ) -> None:
        self._step: Any = compile_step(placement.for_training(_taking_a_batch(step)), mode)
        self._feed = feed
        self._placement = placement
        self._counters = counters
        self.audit = audit
        self._audited = False
        self._loops: dict[tf.TypeSpec | None, Callable] = {}
        self.is_compiled = mode != "eager"

    def prepare(self, batch: Any) -> None:
        """Traces and audits a compiled step, which builds its variables without running it."""
        if self.is_compiled and not self._audited:
            like = getattr(self._feed.iterator, "element_spec", batch)
            graph = self.audit.read_graph(lambda: self._step.get_concrete_function(like).graph)
            read = {id(variable) for variable in graph.variables}
            self._counters = [counter for counter in self._counters if id(counter) in read]
            self._audited = True

    def run_once(self, batch: Any, number: int) -> dict[str, float]:
        """Runs update `number` on a batch, and leaves the feed where it is."""
        self._count(number)
        with contextlib.nullcontext() if self._audited else self.audit.watching():
            results = self._step(batch)
        self._audited = True
        return as_floats(results, "train_step")

    def _count(self, number: Any) -> None:
        for counter in self._counters:
            counter.assign(number, read_value=False)

    def run(self, first: int, count: int) -> Iterator[Block]:
        """Runs `count` updates from number `first` on, or fewer if the epoch ends."""
        feed = self._feed
        if self._placement.is_remote:
            self._count(first)
            fetched = self._placement.map(self._step, self._take(count))
            results = (as_floats(values, "train_step") for values in fetched)
        elif self.is_compiled and (feed.is_empty or isinstance(feed.iterator, tf.data.Iterator)):
            yield self._run_loop(first, count)
            return
        else:
            results = (self.run_once(batch, n) for n, batch in enumerate(self._take(count), first))
        for values in results:
            yield 1, {key: [value] for key, value in values.items()}

    def _take(self, count: int) -> Iterator:
        feed = self._feed
        for _ in range(count):
            if feed.between_epochs:
                return
            yield feed.batch
            feed.advance(1, next(feed.iterator, END))

    def _run_loop(self, first: int, count: int) -> Block:
        feed = self._feed
        iterator: Any = None if feed.is_empty else feed.iterator
        batch_spec = iterator and iterator.element_spec
        spec = iterator and tf.data.IteratorSpec(batch_spec)
        if spec not in self._loops:
            self._loops[spec] = self._trace_loop(spec, batch_spec)
        span = tf.constant([first, count], tf.int64)
        done, more, batch, values = self._loops[spec](iterator, feed.batch, span)
        done = int(done)
        feed.advance(done, batch if more.numpy() else END)
        return done, {key: column.numpy()[:done].tolist() for key, column in values.items()}

    def _trace_loop(self, spec: tf.data.IteratorSpec | None, batch_spec: Any) -> Callable:
        step = self._step.get_concrete_function(batch_spec)
        keys = result_keys(step.structured_outputs, "train_step")

        def loop(iterator: Any, batch: Any, span: tf.Tensor) -> tuple:
            first, count = span[0], tf.cast(span[1], tf.int32)

            def body(done: tf.Tensor, more: tf.Tensor, batch: Any, columns: list) -> tuple:
                self._count(first + tf.cast(done, tf.int64))
                results = as_tensors(step(batch if spec else None), "train_step")
                columns = [c.write(done, results[k]) for k, c in zip(keys, columns, strict=True)]
                if spec:
                    coming, last = iterator.get_next_as_optional(), batch
                    more = coming.has_value()
                    batch = tf.cond(more, coming.get_value, lambda: last)
                return done + 1, more, batch, columns

            # The host adds the values up, and so knows the very step at which one was not finite.
            columns = [tf.TensorArray(tf.float64, count, element_shape=()) for _ in keys]
            scalar, unknown = tf.TensorShape([]), tf.TensorShape(None)
            done, more, batch, columns = tf.while_loop(
                lambda done, more, *_: more & (done < count),
                body,
                (0, True, batch if spec else (), columns),
                shape_invariants=(
                    scalar,
                    scalar,
                    batch_spec if spec else (),
                    [unknown] * len(keys),
                ),
                parallel_iterations=1,
            )
            values = {key: column.stack() for key, column in zip(keys, columns, strict=True)}
            return done, more, batch if spec else None, values

        function = tf.function(loop, autograph=False)
        return function.get_concrete_function(spec, batch_spec, tf.TensorSpec([2], tf.int64))
