"""Runs training steps: in one compiled loop where the data allows it, else one at a time."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from trainers.engine.blocks import Block, CompiledLoop
from trainers.engine.placement import Placement
from trainers.engine.step import Scope, compile_step
from trainers.graphs import Ops
from trainers.randomness import Randomness
from trainers.results import as_floats
from trainers.sources.base import Batches, Source


class Engine:
    """Applies a step to a source's batches.

    Args:
        step: Takes a global batch, as the placement has made it do.
        randomness: Seeds each step by its number. With None, the caller looks after seeds.
        counters: Variables that hold N during update N. Those that a compiled step does not read
            cost nothing.

    Attributes:
        function: The concrete function of the latest `trace`.
        calls_python: The step runs Python each time: it is eager, or has a `tf.numpy_function`.
        can_reach_host: Ops in the step can write this process's files.
    """

    def __init__(
        self,
        step: Callable,
        mode: str,
        placement: Placement,
        randomness: Randomness | None = None,
        counters: Sequence[tf.Variable] = (),
    ) -> None:
        self._function, self._mode = step, mode
        self._placement = placement
        self._randomness = randomness
        self._counters = counters
        self._watch: contextlib.AbstractContextManager | None = None
        self.is_compiled = mode != "eager"
        self.calls_python = not self.is_compiled
        self.can_reach_host = mode != "xla" and not placement.is_remote
        self._by_shape = False
        self.reset()

    def reset(self, tracing: Scope = contextlib.nullcontext, mode: str | None = None) -> None:
        """Forgets the step's traces. New ones happen inside `tracing()`."""

        @contextlib.contextmanager
        def scope() -> Iterator[None]:
            randomness = self._randomness
            with randomness.tracing() if randomness else contextlib.nullcontext(), tracing():
                yield

        self._options = tracing, mode
        self._step: Any = compile_step(self._function, mode := mode or self._mode, scope)
        self._loop = CompiledLoop(self._step, self._begin, xla=mode == "xla")
        self._read, self._draws = self._counters, self.is_compiled
        self.function: Any = None

    def trace(self, source: Batches) -> tuple[tf.Graph, Ops]:
        """Traces a compiled step, which builds its variables without running it.

        A step that needs the size of its batch is traced for each shape, as it is under Keras.
        """
        if not self._by_shape:
            try:
                self.function = self._step.get_concrete_function(source.batch_spec())
            except (TypeError, ValueError):
                if not (isinstance(source, Source) and _has_unknown_size(source.batch_spec())):
                    raise
                self._by_shape = True
                self.reset(*self._options)
        if self._by_shape:  # A mistake of another kind shows here again.
            assert isinstance(source, Source)
            self.function = self._step.get_concrete_function(source.example())
        graph = self.function.graph
        read, ops = {id(variable) for variable in graph.variables}, Ops(graph)
        self._read = [counter for counter in self._counters if id(counter) in read]
        self._draws = self._randomness is not None and id(self._randomness.variable) in read
        self.calls_python = bool(ops.callbacks)
        return graph, ops

    def watch_next_step(self, context: contextlib.AbstractContextManager) -> None:
        """Has the next step run by itself, inside `context`."""
        self._watch = context

    def run_once(self, source: Batches, batch: Any, number: int) -> dict[str, float]:
        """Runs update `number` on a batch, and leaves the source where it is."""
        self._begin(number)
        with contextlib.ExitStack() as stack:
            if self.calls_python and self._randomness:
                host = not source.runs_python
                stack.enter_context(self._randomness.seeded("update", number, host=host))
            if watch := self._watch:
                self._watch = None
                stack.enter_context(watch)
            return as_floats(self._step(batch), "train_step")

    def run(self, source: Batches, first: int, count: int) -> Iterator[Block]:
        """Runs `count` updates from number `first` on, or fewer if the epoch ends."""
        count = int(min(count, source.room))
        # Python's generators can be seeded only between calls, and only if the data leaves them be.
        alone = (
            self._watch or not self.is_compiled or (self.calls_python and not source.runs_python)
        )
        if self._placement.is_remote:
            self._begin(first)
            fetched = self._placement.map(self._step, source.take(count))
            results = (as_floats(values, "train_step") for values in fetched)
        elif not (alone or self._by_shape) and (cursor := source.cursor(count)):
            assert isinstance(source, Source)
            yield self._loop.run(source, cursor, first, count)
            return
        else:
            batches = source.take_timed(count) if isinstance(source, Source) else source.take(count)
            results = (self.run_once(source, b, n) for n, b in enumerate(batches, first))
        for values in results:
            yield 1, {key: [value] for key, value in values.items()}

    def _begin(self, number: Any) -> None:
        for counter in self._read:
            counter.assign(number, read_value=False)
        if self._draws and self._randomness:
            self._randomness.start("update", number)


def _has_unknown_size(spec: Any) -> bool:
    shapes = (part.shape for part in tf.nest.flatten(spec) if isinstance(part, tf.TensorSpec))
    return not all(shape.is_fully_defined() for shape in shapes)
