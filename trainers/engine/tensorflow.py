"""Runs TensorFlow's steps: in one compiled loop where the data allows it, else one at a time."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from checkpointing.internal import Inventory
from trainers.engine.blocks import CompiledLoop
from trainers.engine.engine import Block, Engine, Scope
from trainers.engine.placement import Placement
from trainers.engine.step import compile_step
from trainers.graph_digest import graph_digest
from trainers.graphs import Ops, components
from trainers.results import as_floats
from trainers.sources.base import Batches, Source
from trainers.sources.description import name_of_capture
from trainers.tf_randomness import TensorFlowRandomness

# A step with more takes milliseconds, so a loop would save it little. And the time to trace and
# optimize the loop grows with the square of their number.
_MOST_VARIABLES_IN_LOOP = 400


class TensorFlowEngine(Engine):
    """Applies a step to a source's batches.

    Args:
        step: Takes a global batch, as the placement has made it do.
        counters: Variables that hold N during update N. Those that a compiled step does not read
            cost nothing.

    Attributes:
        function: The concrete function of the latest `trace`.
        can_reach_host: Ops in the step can write this process's files.
    """

    def __init__(
        self,
        step: Callable,
        mode: str,
        placement: Placement,
        randomness: TensorFlowRandomness | None = None,
        counters: Sequence[tf.Variable] = (),
    ) -> None:
        super().__init__(step, randomness)
        self._mode, self._placement = mode, placement
        self._randomness = randomness
        self._counters = counters
        self.is_compiled = mode != "eager"
        self.calls_python = not self.is_compiled
        self.can_reach_host = mode != "xla" and not placement.is_remote
        self._by_shape = False
        self.reset()

    def reset(self, tracing: Scope = contextlib.nullcontext, mode: str | None = None) -> None:
        @contextlib.contextmanager
        def scope() -> Iterator[None]:
            randomness = self._randomness
            with randomness.tracing() if randomness else contextlib.nullcontext(), tracing():
                yield

        self._options = tracing, mode
        self._step = compile_step(self._function, mode := mode or self._mode, scope)
        self._loop = CompiledLoop(self._step, self._begin, xla=mode == "xla")
        self._read, self._draws = self._counters, self.is_compiled
        self.function: Any = None
        self._is_large = False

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
        self._is_large = self._mode == "graph" and len(read) > _MOST_VARIABLES_IN_LOOP
        return graph, ops

    def digest(self, inventory: Inventory) -> str | None:
        if self.calls_python or not self.function:
            return None
        own = [*self._counters, *([self._randomness.variable] if self._randomness else [])]
        keyed = [*inventory.variables.items(), *(("own", variable) for variable in own)]
        keys = {id(copy.handle): key for key, variable in keyed for copy in components(variable)}
        return graph_digest(self.function, lambda x: keys.get(id(x)) or name_of_capture(x))

    def run(self, source: Batches, first: int, count: int) -> Iterator[Block]:
        count = int(min(count, source.room))
        if self._placement.is_remote:
            self._begin(first)
            for values in self._placement.map(self._step, source.take(count)):
                yield 1, {key: [value] for key, value in as_floats(values, "train_step").items()}
        elif not self._goes_alone(source) and (cursor := source.cursor(count)):
            assert isinstance(source, Source)
            yield self._loop.run(source, cursor, first, count)
        else:
            yield from super().run(source, first, count)

    def _goes_alone(self, source: Batches) -> bool:
        return self._by_shape or self._is_large or super()._goes_alone(source)

    def _begin(self, number: Any) -> None:
        for counter in self._read:
            counter.assign(number, read_value=False)
        if self._draws and self._randomness:
            self._randomness.start("update", number)


def _has_unknown_size(spec: Any) -> bool:
    shapes = (part.shape for part in tf.nest.flatten(spec) if isinstance(part, tf.TensorSpec))
    return not all(shape.is_fully_defined() for shape in shapes)
