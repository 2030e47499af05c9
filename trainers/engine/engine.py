"""Runs training steps one at a time. The engines of TensorFlow and JAX add compiled loops."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from checkpointing.internal import Inventory
from trainers.randomness import Randomness
from trainers.results import as_floats
from trainers.sources.base import Batches, Source

Block = tuple[int, dict[str, list[float]]]
"""A number of consecutive steps, and each key's value at each of them."""

Scope = Callable[[], contextlib.AbstractContextManager]


class Engine:
    """Applies a step to a source's batches.

    Args:
        randomness: Seeds each step by its number. With None, the caller looks after seeds.

    Attributes:
        is_compiled: The step's Python runs only as it is traced.
        calls_python: The step runs Python each time: it is eager, or calls back from its graph.
    """

    is_compiled, calls_python = False, True

    def __init__(self, step: Callable, randomness: Randomness | None = None) -> None:
        self._function, self.randomness = step, randomness
        self._step: Any = step
        self._watch: contextlib.AbstractContextManager | None = None

    def reset(self, tracing: Scope = contextlib.nullcontext) -> None:
        """Forgets the step's traces. New ones happen inside `tracing()`."""

    def trace(self, source: Batches) -> Any:
        """Traces a compiled step, without running it."""

    def digest(self, inventory: Inventory) -> str | None:
        """That of the latest trace, unless it runs Python, whose code no graph shows."""
        return None

    def problems(self) -> Iterable[str]:
        """A warning for whatever on this machine keeps a resume from being exact."""
        return ()

    def watch_next_step(self, context: contextlib.AbstractContextManager) -> None:
        """Has the next step run by itself, inside `context`."""
        self._watch = context

    def run_once(self, source: Batches, batch: Any, number: int) -> dict[str, float]:
        """Runs update `number` on a batch, and leaves the source where it is."""
        self._begin(number)
        with contextlib.ExitStack() as stack:
            if self.calls_python and self.randomness:
                host = not source.runs_python
                stack.enter_context(self.randomness.seeded("update", number, host=host))
            if watch := self._watch:
                self._watch = None
                stack.enter_context(watch)
            return as_floats(self._step(batch), "train_step")

    def run(self, source: Batches, first: int, count: int) -> Iterator[Block]:
        """Runs `count` updates from number `first` on, or fewer if the epoch ends."""
        for number, batch in enumerate(self._take(source, count), first):
            yield 1, {key: [value] for key, value in self.run_once(source, batch, number).items()}

    def _take(self, source: Batches, count: int) -> Iterator:
        count = int(min(count, source.room))
        return source.take_timed(count) if isinstance(source, Source) else source.take(count)

    def _goes_alone(self, source: Batches) -> bool:
        """Python's generators can be seeded only between calls, if the data leaves them be."""
        is_seeded = self.calls_python and not source.runs_python
        return bool(self._watch) or not self.is_compiled or is_seeded

    def _begin(self, number: Any) -> None:
        """Comes before each update."""
