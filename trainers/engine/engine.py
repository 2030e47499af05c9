"""Runs training steps: in one compiled loop where the data allows it, else one at a time."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from trainers.engine.loop import Block, Loop
from trainers.engine.placement import Placement
from trainers.engine.step import compile_step
from trainers.results import as_floats
from trainers.sources import Source


class Engine:
    """Applies a step to a source's batches.

    Args:
        counters: Variables that hold N during update N. Those that a compiled step does not read
            cost nothing.
    """

    def __init__(
        self, step: Callable, mode: str, placement: Placement, counters: list[tf.Variable]
    ) -> None:
        # A step that needs no data may leave its parameter out.
        unary = step if inspect.signature(step).parameters else lambda batch: step()
        self._step: Any = compile_step(placement.for_training(unary), mode)
        self._placement = placement
        self._counters = counters
        self._loop = Loop(self._step, self._begin, xla=mode == "xla")
        self._watch: contextlib.AbstractContextManager | None = None
        self.is_compiled = mode != "eager"

    def trace(self, batch_spec: Any) -> tf.Graph:
        """Traces a compiled step, which builds its variables without running it."""
        graph = self._step.get_concrete_function(batch_spec).graph
        read = {id(variable) for variable in graph.variables}
        self._counters = [counter for counter in self._counters if id(counter) in read]
        return graph

    def watch_next_step(self, context: contextlib.AbstractContextManager) -> None:
        """Has the next call of `run_once` run the step inside `context`."""
        self._watch = context

    def run_once(self, batch: Any, number: int) -> dict[str, float]:
        """Runs update `number` on a batch."""
        self._begin(number)
        watch, self._watch = self._watch, None
        with watch or contextlib.nullcontext():
            results = self._step(batch)
        return as_floats(results, "train_step")

    def run(self, source: Source, first: int, count: int) -> Iterator[Block]:
        """Runs `count` updates from number `first` on, or fewer if the epoch ends."""
        if self._placement.is_remote:
            self._begin(first)
            fetched = self._placement.map(self._step, source.take(count))
            results = (as_floats(values, "train_step") for values in fetched)
        elif self.is_compiled and (cursor := source.cursor(count)):
            yield self._loop.run(source, cursor, first, count)
            return
        else:
            results = (self.run_once(b, n) for n, b in enumerate(source.take(count), first))
        for values in results:
            yield 1, {key: [value] for key, value in values.items()}

    def _begin(self, number: Any) -> None:
        for counter in self._counters:
            counter.assign(number, read_value=False)
