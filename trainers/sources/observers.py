"""The data that evaluations and hooks read. It must not depend on the run's past, or change it."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from trainers.graphs import written_variables
from trainers.seeding import borrowing, current_seed, data_threads_draw, global_generators
from trainers.sources import batches, carried, tf_internals
from trainers.sources.base import Listener, Source
from trainers.sources.batches import END
from trainers.sources.epochs import Epochs
from trainers.sources.pipeline import Stage
from trainers.sources.reach import Reach
from trainers.sources.readers import Reader


class Passes:
    """An Evaluator's data. Pass number n depends on n alone, in whatever order they are read."""

    def __init__(self, data: Any) -> None:
        data = tf_internals.undistributed(data)
        self.data, self._is_function = data, batches.is_function(data)
        if isinstance(data, Iterator) and not self._is_function:
            raise ValueError(
                "The Evaluator's data is an iterator, which can be read only once. "
                "Pass a list, or a function that makes a new iterator."
            )
        given = (lambda number: _checked(data())) if self._is_function else _checked(data)
        self._epochs = Epochs(given, current_seed())
        self._epochs.own_noise = False  # Results are best compared under the same noise.
        self._states = self._epochs.states()
        self._spec = data.element_spec if isinstance(data, tf.data.Dataset) else None

    @contextlib.contextmanager
    def reading(self, number: int) -> Iterator["Pass"]:
        """Gives the batches of a pass. Afterwards every generator is as it was before."""
        epochs = self._epochs
        # A function is called under the seeds that the Trainer gives the whole evaluation.
        epochs.seeds_globals = not (self._is_function or data_threads_draw())
        seeded = global_generators() if epochs.seeds_globals else []
        with borrowing([*epochs.generators, *seeded]):
            start = epochs.states() if self._is_function else None
            carried.set_states(epochs.generators, start or self._states)
            with contextlib.closing(epochs.open(number, start)) as reader:
                yield Pass(reader, self._spec)
            epochs.finish()
            self._states = epochs.states()


class Pass:
    """The batches of one pass, as an engine takes them.

    Args:
        spec: The specs of a batch, if the data is a `tf.data.Dataset`.
    """

    room, runs_python = 2**62, False

    def __init__(self, reader: Reader, spec: Any) -> None:
        self._reader, self._spec = reader, spec

    @property
    def taken(self) -> int:
        return self._reader.index

    @property
    def between_epochs(self) -> bool:
        return self._reader.batch is END

    def peek(self) -> Any:
        return self._reader.batch

    def batch_spec(self) -> Any:
        return self._reader.batch if self._spec is None else self._spec

    def take(self, count: int) -> Iterator:
        while count and not self.between_epochs:
            yield self._reader.batch
            count -= 1
            self._reader.step()

    def cursor(self, count: int) -> None:
        """A pass is read in Python."""


class Bystanders:
    """Any callables that run between steps, and that may iterate data of their own or the run's.

    Args:
        keep_generators: The generators that they can reach go on from one call to the next.
    """

    def __init__(
        self,
        callables: Sequence,
        source: Source,
        listener: Listener,
        *,
        keep_generators: bool = False,
    ) -> None:
        self._source, self._listener = source, listener
        reach = Reach(*callables)
        self._reachable = {*map(id, reach.generators)}
        own = [x for x in reach.generators if not isinstance(x, tf.Variable)]
        # A layer that the data shares need not draw here: it may be called with training=False.
        graphs = [g for stage in reach.datasets for g in tf_internals.stage_graphs(stage)]
        written = [variable for graph in graphs for variable in written_variables(graph)]
        self._used = {id(thing) for thing in (*reach.datasets, *own, *written)}
        self._generators = [] if keep_generators else reach.generators
        self._shuffles = [stage for stage in reach.datasets if tf_internals.reshuffles(stage)]
        self._unchecked = self._shuffles
        self._counter_of = functools.cache(tf_internals.ShuffleCounter)
        self._has_warned = False

    @contextlib.contextmanager
    def called(self, number: int, saved: Iterable[tf.Variable]) -> Iterator[None]:
        """Gives their shuffles order `number` inside, and keeps the run's data out of it.

        The caller looks after the generators among the `saved` variables.
        """
        generators, in_use = self._source.generators, {*map(id, self._source.in_use)}
        if in_use & self._used and not self._has_warned:
            self._has_warned = True
            self._source.disturb()
            self._listener.warn(
                "An evaluation or a hook uses part of the training data in the middle of an "
                "epoch: a shuffle that is repeated, or a generator that is drawn from ahead of "
                "the step. That changes the batches to come, and a resume cannot repeat it. Make "
                "it a dataset of its own, or evaluate only where an epoch ends."
            )
        if not all(Stage(stage, ()).is_seeded for stage in self._unchecked):
            self._listener.warn(
                "An evaluation or a hook reads a dataset that shuffles without a seed, so its "
                "results depend on chance. Call set_seed before making it, or use an Evaluator."
            )
        self._unchecked = []
        for stage in self._shuffles:
            if id(stage) not in in_use:
                self._counter_of(stage).set(2 * number)
        known = {*map(id, saved)}
        generators = [x for x in generators if id(x) in self._reachable]
        generators += [x for x in self._generators if id(x) not in known]
        with borrowing(x for x in generators if id(x) not in in_use):
            yield


def _checked(data: Any) -> Any:
    batches.check_batches(data, "The Evaluator's data")
    if batches.length(data) == float("inf"):
        raise ValueError("The Evaluator's data never ends; drop its repeat(), or add take(n).")
    return data
