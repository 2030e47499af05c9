"""One pass over data whose batches can be read by their number, so that a resume skips unread."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from trainers.frameworks import is_a
from trainers.run import signals
from trainers.seeding import (
    borrowing,
    derive_seed,
    get_apart,
    global_generators,
    seed_generators,
    set_apart,
)
from trainers.sources import carried, dealing, diagnosis
from trainers.sources.arrays import Arrays, Batching
from trainers.sources.base import Listener, Position, Source
from trainers.sources.batches import END
from trainers.sources.reach import Reach
from trainers.watch import digests
from trainers.watch.code import package_of
from trainers.watch.values import fingerprint

_MOST_ROWS = 50_000_000
"""The most that are listed for one pass over a torch loader."""


def open_planned(data: Any, seed: int, number: int, listener: Listener) -> Source | None:
    """A source for pass `number` over the data, or None if that can only be read in turn."""
    if isinstance(data, Arrays | list | range | np.ndarray):
        return PlannedSource(data, seed, number, listener)
    return LoaderSource(data, seed, number, listener) if _has_indices(data) else None


class PlannedSource(Source):
    """For `Arrays`, and for a sequence of batches."""

    kind = "planned batches"

    def __init__(self, data: Any, seed: int, number: int, listener: Listener) -> None:
        super().__init__(listener)
        self._data, self._seed, self.epoch = data, seed, number
        self.length, self.between_epochs = len(data), not len(data)
        self._batches: Iterator | None = None
        self._batch = END

    def peek(self) -> Any:
        if self._batch is END:
            self._batches = self._batches or self._read_from(self.taken)
            self._batch = next(self._batches)
        return self._batch

    def take(self, count: int) -> Iterator:
        while count and not self.between_epochs:
            yield self.peek()
            count, self.taken, self._batch = count - 1, self.taken + 1, END
            self.between_epochs = self.taken == self.length

    def end_epoch(self) -> None:
        self.between_epochs, self._batches = True, None

    def _read_from(self, first: int) -> Iterator:
        if isinstance(self._data, Arrays):
            return Batching(self._data, self._seed).batches(self.epoch, first)
        return map(self._data.__getitem__, itertools.count(first))

    @functools.cached_property
    def _contents(self) -> str:
        data = self._data
        if isinstance(data, Arrays):
            return digests.digest(Batching(data, 0).table.contents)
        return "" if isinstance(data, range) else digests.of_items(data, files=True)

    def _notes(self) -> dict[str, Any]:
        return {"length": self.length, "contents": self._contents}

    def _go_to(self, position: Position, notes: dict[str, Any]) -> None:
        if notes and notes["length"] != self.length:
            self._listener.data_has_changed(
                diagnosis.explain_length(notes["length"], len(self._data))
            )
        elif notes and notes["contents"] != self._contents:
            self._listener.data_has_changed("the data gives other batches than before")
        self.taken = min(position.taken, int(self.length or 0))
        self.between_epochs = self.taken == self.length


class LoaderSource(PlannedSource):
    """For a torch `DataLoader`. It lists the sampler's indices, and seeds each batch by itself."""

    _has_seen_signal = False

    @property
    def may_draw(self) -> bool:
        return _may_draw(self._data)

    def peek(self) -> Any:
        """Where peers wait for the step, workers that a signal may have ended are started anew."""
        ending = signals.current()
        if not ending.may_abandon and self._data.num_workers:
            if ending.received and not self._has_seen_signal:
                self._batches, self._has_seen_signal = None, True
            for _ in range(2):  # A launcher may send a signal of its own after the first.
                with contextlib.suppress(signals.Abandoned):
                    return super().peek()
                self._batches = None
        return super().peek()

    def take_over(self, positions: Sequence[dict[str, Any]], rank: int, ranks: int) -> bool:
        """Takes this rank's share of the rows that the ranks at some positions had yet to read.

        Returns False if those were no rows of this dataset.
        """
        notes, taken = [x["source"] for x in positions], positions[0]["position"]["taken"]
        sampler = self._data.batch_sampler
        if sampler is None or any("rows" not in x or x.get("size") != self._size for x in notes):
            return False
        plans = list(map(_batches_in, notes))
        rows = dealing.rows_left(plans, taken, are_distinct=notes[0]["are_distinct"])
        size, drop_last = max(map(len, self._plan["batches"])), getattr(sampler, "drop_last", False)
        rest = dealing.deal(rows, rank, ranks, size, drop_last=drop_last)
        self._follow(plans[0][:taken] + rest, self._plan["seed"], taken)
        return True

    def _read_from(self, first: int) -> Iterator:
        loader, torch = self._data, sys.modules["torch"]
        rows, tasks = _Rows(loader), list(enumerate(self._plan["batches"]))[first:]
        rows.seed = self._plan["seed"]
        if not (loader.num_workers or loader.pin_memory):
            return map(rows.__getitem__, tasks)
        names = [
            "num_workers",
            "pin_memory",
            "timeout",
            "multiprocessing_context",
            "prefetch_factor",
        ]
        reader = torch.utils.data.DataLoader(
            rows,
            batch_size=None,
            sampler=tasks,
            collate_fn=_as_it_is,
            worker_init_fn=rows.start_worker,
            generator=torch.Generator(),
            **{name: getattr(loader, name) for name in names},
        )
        return _from_workers(iter(reader))

    @functools.cached_property
    def _plan(self) -> dict[str, Any]:
        """A sampler may change as it is read, so a checkpoint has its indices."""
        loader, seed = self._data, derive_seed(self._seed, "epoch", self.epoch)
        with borrowing(global_generators(), seed):
            batches = list(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)
        self.length = len(batches)
        own = fingerprint(carried.get_states(_Rows(loader).generators))  # Their seeds count too.
        return {"batches": batches, "seed": derive_seed(seed, repr(own))}

    @functools.cached_property
    def _contents(self) -> str:
        return str([self._size, self._data.batch_size])

    @property
    def _size(self) -> int:
        return len(self._data.dataset) if hasattr(self._data.dataset, "__len__") else 0

    def _notes(self) -> dict[str, Any]:
        batches = self._plan["batches"]
        notes = {"length": len(self._data), "contents": self._contents, "seed": self._plan["seed"]}
        if self._data.batch_sampler is not None and isinstance(batches[0][0], int | np.integer):
            sizes = np.array([len(batch) for batch in batches])
            stock = sys.modules["torch"].utils.data.DistributedSampler.__iter__
            is_stock = getattr(type(distributed_sampler(self._data)), "__iter__", None) is stock
            notes |= {"size": self._size, "are_distinct": is_stock}
            return notes | {"rows": np.concatenate(batches), "ends": np.cumsum(sizes)[:-1]}
        return notes | {"batches": batches}

    def _go_to(self, position: Position, notes: dict[str, Any]) -> None:
        super()._go_to(position, notes)
        if notes and (notes["length"], notes["contents"]) == (self.length, self._contents):
            self._follow(_batches_in(notes), notes["seed"], position.taken)

    def _follow(self, batches: list, seed: int, taken: int) -> None:
        self._plan, self.length = {"batches": batches, "seed": seed}, len(batches)
        self.taken, self.between_epochs = taken, taken == len(batches)


def distributed_sampler(data: Any) -> Any:
    """The `DistributedSampler` of a torch loader, or None."""
    if not is_a(data, "torch.utils.data.DataLoader"):
        return None
    samplers = data.sampler, getattr(data.batch_sampler, "sampler", None)
    return next((x for x in samplers if is_a(x, "torch.utils.data.DistributedSampler")), None)


def _batches_in(notes: dict[str, Any]) -> list:
    parts = np.split(notes["rows"], notes["ends"]) if "rows" in notes else ()
    return notes.get("batches") or [part.tolist() for part in parts]


class _Rows:
    """Makes a loader's batch from its number and its indices, alike in whichever process."""

    seed = 0

    def __init__(self, loader: Any) -> None:
        self._dataset, self._collate = loader.dataset, loader.collate_fn
        self._is_batched, self._start = loader.batch_sampler is not None, loader.worker_init_fn
        self._may_draw, self._apart = _may_draw(loader), get_apart()
        self.generators = Reach(self._dataset, self._collate).generators if self._may_draw else []

    def start_worker(self, number: int) -> None:
        """The user's code in a worker must find its own dataset there."""
        info = sys.modules["torch"].utils.data.get_worker_info()
        object.__setattr__(info, "dataset", self._dataset)
        set_apart(self._apart)  # A worker that was not forked knows nothing of its rank.
        if self._start:
            self._start(number)
            self.generators = Reach(self._dataset, self._collate).generators

    def __getitem__(self, task: tuple[int, Sequence]) -> Any:
        number, indices = task
        if not self._may_draw:  # Seeding would take a tenth as long as a small batch.
            return self._collate(self._examples(indices))
        seed = derive_seed(self.seed, number)
        seed_generators(seed, global_generators())
        with borrowing(self.generators) if self.generators else contextlib.nullcontext():
            for index, generator in enumerate(self.generators):
                seed_generators(derive_seed(seed, index), [generator])
            return self._collate(self._examples(indices))

    def _examples(self, indices: Sequence) -> Any:
        if not self._is_batched:
            return self._dataset[indices]
        at_once: Callable | None = getattr(self._dataset, "__getitems__", None)
        return at_once(indices) if at_once else [self._dataset[index] for index in indices]


def _may_draw(loader: Any) -> bool:
    data, dataset = sys.modules["torch"].utils.data, loader.dataset
    while type(dataset) is data.Subset:
        dataset = dataset.dataset
    return type(dataset) is not data.TensorDataset or loader.collate_fn is not data.default_collate


def _as_it_is(batch: Any) -> Any:
    return batch


def _from_workers(batches: Iterator) -> Iterator:
    """A signal may end the workers, so it ends the wait for them too."""
    ending = signals.current()
    ending.notice_workers()
    while True:
        with ending.losing_workers(interrupt=True):
            batch = next(batches)
        yield batch


def _has_indices(data: Any) -> bool:
    if not is_a(data, "torch.utils.data.DataLoader"):
        return False
    is_stock = package_of(type(data).__iter__.__module__) in ("torch", "torchdata")
    sampler = data.sampler if data.batch_sampler is None else data.batch_sampler
    if not is_stock or is_a(data.dataset, "torch.utils.data.IterableDataset"):
        return False
    with contextlib.suppress(TypeError):  # The sampler has no length.
        return len(sampler) * (data.batch_size or 1) <= _MOST_ROWS
    return False
