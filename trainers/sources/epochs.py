"""Opens any epoch of a user's data, as it comes in a run that reads them all in turn."""

import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from trainers.frameworks import is_a
from trainers.run import signals
from trainers.seeding import borrowing, derive_seed, global_generators, seed_generators
from trainers.sources import batches, carried
from trainers.sources.arrays import Arrays, Batching
from trainers.sources.batches import ALL
from trainers.sources.loaders import LoaderReader, PyDatasetReader, has_state_dict
from trainers.sources.reach import Reach
from trainers.sources.readers import Mark, Reader

if TYPE_CHECKING:
    from trainers.sources.pipeline import Pipeline


class Epochs:
    """Sets what it can of the data's state, and opens earlier epochs again for the rest.

    Args:
        data: A dataset, another iterable of batches, or a function from the epoch to either.
        in_turn: Read a dataset that runs Python without threads.
        convert: Makes a batch that Python has made into what the step is to get.
        first: The number of the data's first epoch. Other data has had those before it.

    Attributes:
        current: The data of the epoch that was opened last.
        pipeline: Describes `current`, if that is a `tf.data.Dataset`.
        start: The states of the `generators` as that epoch began.
        drawing: Those generators, and the global ones, that its first batch drew from.
        is_mended: `current` is a copy of the user's dataset, with seeds or without threads.
        has_workers: The data reads its batches in processes that it has started.
        own_noise: Each epoch after the first gets other seeds for its `tf.random` ops.
        seeds_globals: Each epoch begins by seeding the generators of Python, NumPy and PyTorch.
    """

    def __init__(
        self,
        data: Any,
        seed: int,
        in_turn: bool = False,
        convert: Callable = batches.as_tensors,
        first: int = 0,
    ) -> None:
        self._convert, self.first = convert, first
        self._seed, self._in_turn, self.is_mended = seed, in_turn, False
        self.pipeline = self._pipeline_of(data)
        self.data = self.current = data = self.pipeline.dataset if self.pipeline else data
        self.is_function = batches.is_function(data)
        self.reach = Reach(data)
        self.shuffles = carried.Shuffles(
            self.reach.datasets, self.pipeline, self.is_function or first > 0
        )
        self.start: list = []
        self.drawing: list = []
        self.has_workers = bool(getattr(data, "num_workers", 0))
        self.own_noise = self.seeds_globals = True
        self._in_reach = [*self.reach.generators] if self.runs_python else []
        if is_a(data, "keras.utils.PyDataset") and (counters := carried.Counters(data)):
            self._in_reach.append(counters)
        self._memory = carried.LoaderMemory(data if self.has_memory else None)
        self._known: dict[int, tuple[list, list[Mark]]] = {0: (self.states(), [])}
        self._next = 0  # The epoch that the data would give if it were iterated now.
        self._has_finished_one = False
        self._locks: list = []

    @property
    def generators(self) -> list[Any]:
        """The generators that the data can reach, and the variables that its maps change."""
        return [*self._in_reach, *(self.pipeline.variables if self.pipeline else ())]

    @property
    def runs_python(self) -> bool:
        return self.is_function or self.pipeline is None or self.pipeline.runs_python

    @property
    def has_memory(self) -> bool:
        """Whether reading an epoch may change the next one in ways that cannot be set."""
        return not self.is_function and self.is_opaque

    @property
    def is_opaque(self) -> bool:
        """Whether the user's own Python loop makes the batches of the current epoch."""
        data = self.current
        if self.pipeline:
            return self.pipeline.has_generator
        if is_a(data, "torch.utils.data.DataLoader"):
            return data.persistent_workers or is_a(data.dataset, "torch.utils.data.IterableDataset")
        is_listed = isinstance(data, list | tuple | range | np.ndarray | Arrays)
        return not (is_listed or is_a(data, "tensorflow.Tensor"))

    def drew_from(self, generators: Sequence) -> list[Any]:
        """Those of the generators that the latest epoch's first batch drew from."""
        return [x for x in generators if any(x is drawn for drawn in self.drawing)]

    def states(self) -> list[Any]:
        return carried.get_states(self.generators)

    def with_variables(self, values: list) -> list | None:
        """A `start` of which only the values of the maps' variables are known."""
        return [None] * len(self._in_reach) + values if values else None

    def open(
        self,
        epoch: int,
        start: Sequence | None = None,
        *,
        has_marks: bool = False,
        progress: Callable[[int], None] = lambda done: None,
    ) -> Reader:
        """A reader at the first batch of an epoch.

        Args:
            start: The `start` of that epoch in an earlier run. Without it, earlier epochs that
                draw from the generators are read whole.
            has_marks: The reader is going to jump, so a loader's earlier epochs do not matter.
            progress: Takes the number of each earlier epoch that is opened on the way.
        """
        marks: list[Mark] = []
        was_reset = epoch < self._next and self._memory.reset()
        if epoch < self._next:
            known, marks = self._known.get(epoch, (None, []))
            start = known if start is None else start
            self._next = 0 if was_reset or start is None else epoch
            carried.set_states(self.generators, self._known[0][0])
        if (has_marks or marks) and not is_a(self.data, "keras.utils.PyDataset"):
            self._next = epoch
        if not epoch == self.first > 0:
            self._catch_up(epoch, start is not None and not was_reset, progress)
        reader = self._begin(epoch, start)
        if marks and not has_marks and isinstance(reader, LoaderReader):
            reader.jump(marks[-1])
            reader.adopt(marks)
        self._known = {0: self._known[0], epoch: (self.start, reader.marks())}
        return reader

    def finish(self) -> None:
        """To be called when the epoch that was opened last has been read to its end."""
        self._has_finished_one = True
        self._memory.compare(last=True)
        if self._next == 1 and not self.shuffles.are_counted:
            self.shuffles.count()

    def _catch_up(self, epoch: int, has_start: bool, progress: Callable[[int], None]) -> None:
        """Opens the epochs before `epoch`, if they change it, and reads as little as it can."""
        fills_cache = self.pipeline and self.pipeline.caches_chance and not self._has_finished_one
        needs_first = not self.shuffles.are_counted or (fills_cache and not self.is_function)
        draws = bool(self.generators) and not has_start and not self.is_function
        has_memory = self.has_memory and not isinstance(self.data, Iterator)
        whole = draws or (has_memory and not has_start)
        for done in range(0 if needs_first else self._next, epoch):
            if not (draws or has_memory or (needs_first and not done)):
                break
            progress(done)
            reader = self._begin(done, None if done else self._known[0][0])
            by_index = isinstance(reader, PyDatasetReader)
            drew = any(not isinstance(x, carried.Counters) for x in self.drew_from(self.generators))
            if whole or (needs_first and not done) or (by_index and drew):
                # Later epochs need to be read as far as this one turns out to change anything.
                before, attributes = self.states(), self._memory.read()
                reader.go_to(ALL)
                self.finish()
                moved = carried.changed(self.generators, before) or (drew and reader.has_threads)
                whole &= bool(moved) or (not by_index and bool(self._memory.moved(attributes)))
                draws &= drew or whole  # A sampler may draw its whole order with the first batch.
            elif isinstance(reader, PyDatasetReader):
                reader.end_epoch()
                self._memory.compare(last=True)
            reader.close()

    def _begin(self, epoch: int, start: Sequence | None) -> Reader:
        seed = derive_seed(self._seed, "epoch", epoch)
        if epoch == 0:
            self._memory.remember()
        self.shuffles.set_epoch(epoch)
        carried.set_states(self._in_reach, start or ())
        states = carried.get_states(self._in_reach)
        if self.seeds_globals:
            seed_generators(seed, global_generators())
        everything = [*self._in_reach, *global_generators()]
        before, children = carried.get_states(everything), {*multiprocessing.active_children()}
        if self.is_function:
            self._call(epoch, seed)
        variables = self.generators[len(states) :]
        carried.set_states(variables, (start or ())[len(states) :])
        self.start = states + carried.get_states(variables)
        if self.is_function:  # What the call itself has drawn says nothing about threads.
            before = carried.get_states(everything)
        self._next = epoch + 1
        reader = self._make_reader(epoch, seed)
        signals.current().notice_workers()
        reader.step(may_mark=True)
        signals.current().notice_workers()  # Some loaders start theirs only for the first batch.
        self.has_workers |= not children.issuperset(multiprocessing.active_children())
        self.drawing = [*carried.changed(everything, before), *variables]
        self._memory.compare(last=epoch > 0)
        return reader

    def _call(self, epoch: int, seed: int) -> None:
        with borrowing((), seed if self.seeds_globals else None):
            data = self.data(epoch)
        batches.check_batches(data, f"data({epoch})")
        self.pipeline = self._pipeline_of(data, epoch)
        self.current = self.pipeline.dataset if self.pipeline else data

    def _pipeline_of(self, data: Any, *number: int) -> "Pipeline | None":
        if not is_a(data, "tensorflow.data.Dataset"):
            return None
        from trainers.sources import repairs
        from trainers.sources.pipeline import Pipeline

        pipeline = Pipeline(data)
        in_turn = self._in_turn and pipeline.runs_python
        mended = repairs.rebuilt(pipeline, derive_seed(self._seed, *number), in_turn=in_turn)
        self.is_mended = mended is not data
        return pipeline if mended is data and not in_turn else Pipeline(mended, in_turn)

    def _make_reader(self, epoch: int, seed: int) -> Reader:
        data, pipeline = self.current, self.pipeline
        if pipeline:
            from trainers.sources import repairs
            from trainers.sources.dataset_reader import DatasetReader

            self._locks = repairs.claim_cache_files(pipeline)
            is_repeat = epoch and self.own_noise and self.repeats_noise
            if (is_repeat or pipeline.has_unseeded_noise) and self.can_renew_noise:
                data = repairs.with_own_noise(data, self._seed, epoch * self.own_noise)
            return DatasetReader(repairs.without_autotuning(data, pipeline), pipeline)
        if isinstance(data, Arrays):
            return Reader(Batching(data, self._seed).batches(epoch), self._convert)
        if is_a(data, "keras.utils.PyDataset"):
            return PyDatasetReader(data, self._in_reach, self._convert, seed)
        return LoaderReader(data, self._in_reach, self._convert)

    @property
    def repeats_noise(self) -> bool:
        return bool(not self.is_function and self.pipeline and self.pipeline.repeats_noise)

    @property
    def can_renew_noise(self) -> bool:
        return bool(self.pipeline and not self.pipeline.has_resources and self.pipeline.can_copy)

    def shared(self, has_threads: bool) -> list[Any]:
        """See `Source.shared`."""
        drawn = self.drew_from(self._in_reach) if has_threads else []
        loaders = [self.current] if has_state_dict(self.current) else []
        return [*drawn, *self.generators[len(self._in_reach) :], *loaders]
