"""Runs training steps: in one compiled loop where the data allows it, else one at a time."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from trainers.engine.loop import Block, Loop
from trainers.engine.placement import Placement
from trainers.engine.randomness import Randomness
from trainers.engine.step import Scope, compile_step
from trainers.graphs import Ops
from trainers.results import as_floats
from trainers.sources import Source


class Engine:
    """Applies a step to a source's batches.

    Args:
        counters: Variables that hold N during update N. Those that a compiled step does not read
            cost nothing.

    Attributes:
        calls_python: The step runs Python each time: it is eager, or has a `tf.numpy_function`.
        can_reach_host: Ops in the step can write this process's files.
    """

    def __init__(
        self,
        step: Callable,
        mode: str,
        placement: Placement,
        randomness: Randomness,
        counters: list[tf.Variable],
    ) -> None:
        # A step that needs no data may leave its parameter out.
        unary = step if inspect.signature(step).parameters else lambda batch: step()
        self._function, self._mode = placement.for_training(unary), mode
        self._placement = placement
        self._randomness = randomness
        self._counters = counters
        self._watch: contextlib.AbstractContextManager | None = None
        self.is_compiled = mode != "eager"
        self.calls_python = not self.is_compiled
        self.can_reach_host = mode != "xla" and not placement.is_remote
        self.reset()

    def reset(self, tracing: Scope = contextlib.nullcontext, mode: str | None = None) -> None:
        """Forgets the step's traces. New ones happen inside `tracing()`."""

        @contextlib.contextmanager
        def scope() -> Iterator[None]:
            with self._randomness.tracing(), tracing():
                yield

        self._step: Any = compile_step(self._function, mode := mode or self._mode, scope)
        self._loop = Loop(self._step, self._begin, xla=mode == "xla")
        self._read, self._draws = self._counters, self.is_compiled

    def trace(self, batch_spec: Any) -> tuple[tf.Graph, Ops]:
        """Traces a compiled step, which builds its variables without running it."""
        graph = self._step.get_concrete_function(batch_spec).graph
        read, ops = {id(variable) for variable in graph.variables}, Ops(graph)
        self._read = [counter for counter in self._counters if id(counter) in read]
        self._draws = id(self._randomness.variable) in read
        self.calls_python = bool(ops.callbacks)
        return graph, ops

    def watch_next_step(self, context: contextlib.AbstractContextManager) -> None:
        """Has the next step run by itself, inside `context`."""
        self._watch = context

    def run_once(self, source: Source, batch: Any, number: int) -> dict[str, float]:
        """Runs update `number` on a batch, and leaves the source where it is."""
        self._begin(number)
        with contextlib.ExitStack() as stack:
            if self.calls_python:
                host = not source.runs_python
                stack.enter_context(self._randomness.seeded("update", number, host=host))
            if watch := self._watch:
                self._watch = None
                stack.enter_context(watch)
            return as_floats(self._step(batch), "train_step")

    def run(self, source: Source, first: int, count: int) -> Iterator[Block]:
        """Runs `count` updates from number `first` on, or fewer if the epoch ends."""
        # Python's generators can be seeded only between calls, and only if the data leaves them be.
        alone = (
            self._watch or not self.is_compiled or (self.calls_python and not source.runs_python)
        )
        if self._placement.is_remote:
            self._begin(first)
            fetched = self._placement.map(self._step, source.take(count))
            results = (as_floats(values, "train_step") for values in fetched)
        elif not alone and (cursor := source.cursor(count)):
            yield self._loop.run(source, cursor, first, count)
            return
        else:
            results = (self.run_once(source, b, n) for n, b in enumerate(source.take(count), first))
        for values in results:
            yield 1, {key: [value] for key, value in values.items()}

    def _begin(self, number: Any) -> None:
        for counter in self._read:
            counter.assign(number, read_value=False)
        if self._draws:
            self._randomness.start("update", number)
