"""Readers of loaders that know their position: grain's, torchdata's and Keras's `PyDataset`."""

import collections
import copy
import itertools
import json
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

from trainers.seeding import derive_seed, global_generators, seed_generators
from trainers.sources import carried
from trainers.sources.batches import END, fingerprint, length
from trainers.sources.readers import Mark, Reader

_CHEAP_SECONDS = 0.002


def has_state_dict(data: Any) -> bool:
    return hasattr(data, "state_dict") and hasattr(data, "load_state_dict")


class LoaderReader(Reader):
    """Reads a loader that may have `state_dict`, or an iterator that may have `get_state`.

    A mark is the state from just before a batch was read, with that of the generators in reach.
    """

    def __init__(self, loader: Any, generators: Sequence, convert: Callable) -> None:
        self._loader, self._generators = loader, [*generators, *global_generators()]
        self._at_opening = carried.get_states(self._generators)
        super().__init__(loader, convert)
        self._on_iterator = all(hasattr(self.iterator, name) for name in ("get_state", "set_state"))
        self.has_position = self._on_iterator or has_state_dict(loader)
        self._is_cheap = True
        self._ahead: tuple[Any, Mark] = END, {}

    def look_ahead(self, may_mark: bool = False) -> None:
        if self.is_ahead:
            return
        mark: Mark = {}
        if self.has_position and may_mark and (self._is_cheap or self._budget.allows):
            started = time.monotonic()
            mark = {"state": self._get_state(), "generators": carried.get_states(self._generators)}
            self._is_cheap = time.monotonic() - started < _CHEAP_SECONDS
            self._budget.spend(started)
        batch = next(self.iterator, END)
        self._ahead, self.is_ahead = (END if batch is END else self._convert(batch), mark), True

    def step(self, may_mark: bool = False) -> None:
        self.look_ahead(may_mark)
        (self.batch, mark), self.index, self.is_ahead = self._ahead, self.index + 1, False
        if mark and self.batch is not END:
            mark |= {"index": self.index, "fingerprint": fingerprint(self.batch)}
            # The first stays, for a loader whose state turns out to say only which epoch it is in.
            self._marks = [mark, *self._marks[-1:]]

    def go_to(self, index: int) -> None:
        if self.is_ahead and index > self.index:
            self.step()
        super().go_to(index)

    def jump(self, mark: Mark) -> bool:
        if not self.has_position or "fingerprint" not in mark:
            return False
        # A loader may get to its state by reading the epoch from its start.
        carried.set_states(self._generators, self._at_opening)
        self._set_state(mark["state"])
        carried.set_states(self._generators, mark["generators"])
        self.index, self.is_ahead = mark["index"] - 1, False
        self.step()
        return self.batch is not END and fingerprint(self.batch) == mark["fingerprint"]

    def adopt(self, marks: list[Mark]) -> None:
        """Takes over the marks that were made in this epoch before a restart."""
        self._marks = [mark for mark in marks if mark["index"] <= self.index]

    def _get_state(self) -> Any:
        return _pack(self.iterator.get_state() if self._on_iterator else self._loader.state_dict())

    def _set_state(self, state: Any) -> None:
        if self._on_iterator:
            self.iterator.set_state(_with_todays_names(_unpack(state), self.iterator))
        else:
            self.iterator = None  # Its workers end before the new ones start.
            self._loader.load_state_dict(_unpack(state))
            self.iterator = iter(self._loader)


class PyDatasetReader(LoaderReader):
    """Reads a `keras.utils.PyDataset` by index, with its workers, and tells it of the epoch.

    Threads share their generators, so a dataset whose first batch draws from one is read in turn.

    Attributes:
        is_in_turn: That is so, although the dataset has asked for threads.
    """

    def __init__(self, dataset: Any, generators: Sequence, convert: Callable, seed: int) -> None:
        self._dataset, self._seed, self._is_over = dataset, seed, False
        dataset.on_epoch_begin()
        self._threads: Executor | None = None
        self.is_in_turn = False
        super().__init__(self._batches_from(0), generators, convert)
        self.has_position = True

    def step(self, may_mark: bool = False) -> None:
        super().step(may_mark)
        if self.batch is END:
            self.end_epoch()

    def end_epoch(self) -> None:
        """Calls `on_epoch_end`, once, with seeds that do not depend on how much was read."""
        if not self._is_over:
            self._is_over = True
            self.close()
            seed_generators(derive_seed(self._seed, "end"), global_generators())
            self._dataset.on_epoch_end()

    def _get_state(self) -> int:
        return self.index + 1

    def _set_state(self, state: Any) -> None:
        self.close()
        self.iterator = self._batches_from(state)

    def close(self) -> None:
        super().close()
        if self._threads:
            self._threads.shutdown()  # They share this process's generators.

    def _batches_from(self, start: int) -> Iterator:
        dataset, count = self._dataset, length(self._dataset) or 0
        indices = itertools.takewhile(lambda index: index < count, itertools.count(start))
        if dataset.workers <= 1:
            return map(dataset.__getitem__, indices)
        ahead = max(dataset.max_queue_size, dataset.workers)
        if dataset.use_multiprocessing:
            pool = ProcessPoolExecutor(dataset.workers, None, _start_worker, (dataset, self._seed))
            return _map_ahead(pool, _read_in_worker, indices, ahead)
        return self._with_threads(indices, ahead)

    def _with_threads(self, indices: Iterator, ahead: int) -> Iterator:
        before, read = carried.get_states(self._generators), self._dataset.__getitem__
        self._threads = ThreadPoolExecutor(self._dataset.workers)
        first = list(self._threads.map(read, itertools.islice(indices, 1)))
        self.is_in_turn |= bool(carried.changed(self._generators, before))
        self.has_threads = not self.is_in_turn
        yield from first
        if self.is_in_turn:
            yield from map(read, indices)
        else:
            yield from _map_ahead(self._threads, read, indices, ahead)


def _map_ahead(pool: Executor, read: Callable, indices: Iterator, ahead: int) -> Iterator:
    futures = (pool.submit(read, index) for index in indices)
    try:
        pending = collections.deque(itertools.islice(futures, ahead))
        while pending:
            yield pending.popleft().result()
            pending.extend(itertools.islice(futures, 1))
    finally:
        # The garbage collector may run this on any thread, so waiting could deadlock.
        pool.shutdown(wait=False, cancel_futures=True)


_worker: dict[str, Any] = {}


def _start_worker(dataset: Any, seed: int) -> None:
    _worker.update(dataset=dataset, seed=seed)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C, the run saves before its workers end.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Not the program's handler, which a fork keeps.
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """A forked worker holds the run's lock, so it must not outlive a run that was killed."""
    # The second test is for a parent that died while this worker was still starting.
    pid, parent = os.getppid(), multiprocessing.parent_process()
    while os.getppid() == pid and parent and parent.is_alive():
        time.sleep(0.1)
    os._exit(1)


def _read_in_worker(index: int) -> Any:
    # By the batch, since chance decides which worker gets it.
    seed_generators(derive_seed(_worker["seed"], index), global_generators())
    return _worker["dataset"][index]


def _with_todays_names(state: Any, iterator: Any) -> Any:
    """A grain loader refuses a state that has another `repr` of its source or its sampler.

    By default that is an address, which no two processes share. The fingerprints check the data.
    """
    if type(iterator) is not getattr(sys.modules.get("grain"), "DataLoaderIterator", None):
        return state
    today = json.loads(iterator.get_state())
    names = {key: today[key] for key in ("data_source", "sampler")}
    return json.dumps(json.loads(state) | names).encode()


def _pack(state: Any) -> Any:
    """A copy of a loader's state. A checkpoint would give its torch tensors back as arrays."""
    if (torch := sys.modules.get("torch")) and isinstance(state, torch.Tensor):
        return {"torch.Tensor": state.numpy(force=True).copy()}
    return _each(_pack, state)


def _unpack(state: Any) -> Any:
    if isinstance(state, Mapping) and "torch.Tensor" in state:
        return sys.modules["torch"].tensor(state["torch.Tensor"])
    return _each(_unpack, state)


def _each(convert: Any, state: Any) -> Any:
    if isinstance(state, Mapping):
        return {key: convert(value) for key, value in state.items()}
    if isinstance(state, list | tuple):
        return (list if isinstance(state, list) else tuple)(map(convert, state))
    return copy.copy(state)
