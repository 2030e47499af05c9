"""The loop of an evaluation, for an `Evaluator` and for the validation of `fit` alike."""

import time
from collections.abc import Callable, Iterator

from trainers.engine.engine import Block, Engine
from trainers.engine.placement import Placement
from trainers.run.schedule import Clock
from trainers.sources.base import Batches


class EvaluationLoop:
    """Runs an engine over one epoch of a source, in blocks short enough for a signal to cut in."""

    def __init__(self, engine: Engine, placement: Placement) -> None:
        self.engine, self._placement = engine, placement
        self._clock = Clock()
        self._revision: int | None = None

    def prepare(self, source: Batches, revision: int) -> bool:
        """For a new `revision` of the model, traces the step and returns True."""
        if revision == self._revision:
            return False
        if self.engine.is_compiled:
            self.engine.reset()
            self.engine.trace(source)
        self._revision = revision
        return True

    def blocks(
        self, source: Batches, poll: Callable[[], None], size: int | None = None
    ) -> Iterator[Block]:
        """Yields the results of the rest of the epoch. `poll` may raise to abandon it."""
        while not source.between_epochs:
            poll()
            yield from self.next_blocks(source, size)

    def next_blocks(self, source: Batches, size: int | None = None) -> Iterator[Block]:
        """Runs `size` batches, or as many as take about half a second."""
        clock, before, started = self._clock, source.taken, time.perf_counter()
        yield from self.engine.run(source, before + 1, size or clock.loop_length)
        clock.record_loop(source.taken - before, time.perf_counter() - started)
        clock.limit_loop(-self._placement.highest(-clock.loop_length)[0])
