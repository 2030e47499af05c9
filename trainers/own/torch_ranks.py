"""Ranks that reach each other through `torch.distributed`."""

import contextlib
import pickle
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from trainers.errors import TrainingError
from trainers.own import ddp
from trainers.own.ranks import Ranks, T

_MOST_VALUES = 5


class TorchRanks(Ranks):
    """Talks over a gloo group of its own, so it neither waits for a GPU nor disturbs the loop's.

    Each call starts with the same small reduction. So a rank that has failed can answer whichever
    call the others have come to.
    """

    has_peers = True

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.is_chief = self.rank == 0
        with self._explaining_lost_ranks():
            self._group: Any = dist.new_group(backend="gloo", timeout=ddp.timeout())
        self._error: Exception | None = None

    def highest(self, *values: int) -> tuple[int, ...]:
        if self._error:
            raise self._error
        if not self._is_open:
            return values
        has_failed, most, least, *highest = self._reduce(False, len(values), -len(values), *values)
        if has_failed:
            rank, self._error = self._first_error(None)
            self._error.add_note(f"This error was raised on rank {rank}.")
        elif most != -least:
            self._error = TrainingError(
                "The ranks are at different places in the loop.",
                "Every rank must go through the same run.epochs, run.batches and run.steps.",
            )
        if self._error:
            raise self._error
        return tuple(highest[: len(values)])

    def exchange(self, value: T) -> list[T]:
        self.meet()
        return self._all_gather(value) if self._is_open else [value]

    def from_chief(self, value: T) -> T:
        self.meet()
        values = [value]
        with self._explaining_lost_ranks():
            dist.broadcast_object_list(values, 0, self._group)
        return values[0]

    def to_chief(self, value: T) -> list[T]:
        content = pickle.dumps(value)  # If this fails, the others must hear of it at the meeting.
        self.meet()
        contents: Any = [None] * self.size if self.is_chief else None
        with self._explaining_lost_ranks():
            dist.gather_object(content, contents, 0, self._group)
        return list(map(pickle.loads, contents or []))

    @contextlib.contextmanager
    def sharing_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._is_open and not self._error:
                with contextlib.suppress(TrainingError):  # The others may be gone.
                    self._reduce(True)
                    self._first_error(_portable(error))
                self._error = error
            raise

    def leave(self) -> None:
        if self._is_open:
            dist.destroy_process_group(self._group)
        self._group = None

    @property
    def _is_open(self) -> bool:
        """A script may destroy all groups after its last loop, inside the block."""
        return self._group is not None and dist.is_initialized()

    def _reduce(self, *values: int) -> list[int]:
        padded = [*map(int, values), *[0] * (3 + _MOST_VALUES - len(values))]
        tensor = torch.tensor(padded, dtype=torch.int64, device="cpu")
        with self._explaining_lost_ranks():
            dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group)
        return tensor.tolist()

    def _all_gather(self, value: Any) -> list[Any]:
        values = [None] * self.size
        with self._explaining_lost_ranks():  # It pickles. The ranks of a job trust each other.
            dist.all_gather_object(values, value, self._group)
        return values

    def _first_error(self, own: Exception | None) -> tuple[int, Exception]:
        return next(pair for pair in enumerate(self._all_gather(own)) if pair[1] is not None)

    @contextlib.contextmanager
    def _explaining_lost_ranks(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as cause:
            self._error = TrainingError(
                f"Rank {self.rank} has lost another rank, which has ended or does not answer.",
                "Every rank must enter the block of the Run. If one has died, start all ranks "
                "again, and the run resumes.",
            )
            raise self._error from cause


def _portable(error: Exception) -> Exception:
    """The error, or else one that another process can rebuild."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return TrainingError(f"{type(error).__name__}: {error}")
