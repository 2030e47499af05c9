"""What every store offers, and the names inside one."""

import abc
import itertools
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from checkpointing.format.manifest import BUNDLE
from checkpointing.stores.locks import Claim

Item = TypeVar("Item")
Result = TypeVar("Result")

POINTER = "checkpoint"  # the file that tf.train.latest_checkpoint reads


def folder_name(step: int) -> str:
    return f"step-{step}"


def step_of(name: str) -> int | None:
    """The step of the checkpoint folder with this name, if it is one."""
    match = re.fullmatch(r"step-(0|[1-9][0-9]*)", name)
    return int(match[1]) if match else None


def pointer(steps: Sequence[int]) -> bytes:
    """The `checkpoint` file for `steps`. Its paths are relative, so that folders can be moved."""
    fields = [("model_checkpoint_path", step) for step in steps[-1:]]
    fields += [("all_model_checkpoint_paths", step) for step in steps]
    return "".join(f'{name}: "{folder_name(step)}/{BUNDLE}"\n' for name, step in fields).encode()


class Draft(NamedTuple):
    """A checkpoint that is not committed yet.

    Attributes:
        folder: An empty local folder for its files.
        share: `share(source, name)` adds a committed file of the store under `name`, without
            writing its bytes. It returns False where that cannot be done.
    """

    folder: Path
    share: Callable[[str, str], bool]


class Store(abc.ABC):
    """A folder of checkpoints. Its `str` is its path or URL. Failures are OSErrors.

    Attributes:
        address: Its URL or real path, which is the same however it was spelled.
    """

    address: str
    is_local: bool
    _threads: int = 4
    _claim: Claim | None = None

    @abc.abstractmethod
    def below(self, name: str) -> "Store":
        """The store in one of this one's folders."""

    @abc.abstractmethod
    def names(self) -> list[str]:
        """The files and folders at the top; none if the store does not exist."""

    @abc.abstractmethod
    def steps(self) -> list[int]:
        """The committed steps, in ascending order."""

    @abc.abstractmethod
    def read(self, name: str) -> bytes:
        """A small file's contents."""

    @abc.abstractmethod
    def read_into(self, name: str, offset: int, buffer: np.ndarray) -> None:
        """Fills `buffer` from a file. Where the file ends too soon, the rest is zero."""

    @abc.abstractmethod
    def fetch(self, name: str, target: Path) -> None:
        """Makes a file readable at the local path `target`."""

    @abc.abstractmethod
    def size(self, name: str) -> int:
        """A file's size in bytes."""

    @abc.abstractmethod
    def stamp(self, name: str) -> Hashable:
        """Changes when the file is written to. Names of one and the same file share it."""

    def each(self, work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Maps `work` over `items`, with as many at once as suits this store."""
        items = list(items)
        if len(items) < 2:
            return list(map(work, items))
        with ThreadPoolExecutor(self._threads) as pool:
            return list(pool.map(work, items))

    def each_request(self, ask: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Like `each`, for calls that move no data. A disk answers sooner than a thread starts."""
        return list(map(ask, items)) if self.is_local else self.each(ask, items)

    # Only the owner calls the rest.

    @abc.abstractmethod
    def acquire(self) -> None:
        """Becomes the one saver, and clears what a killed one left."""

    @abc.abstractmethod
    def release(self) -> None:
        """Lets another saver in."""

    @abc.abstractmethod
    def committing(self, step: int) -> AbstractContextManager[Draft]:
        """Lends a draft, whose files become checkpoint `step`, all of them or none."""

    @abc.abstractmethod
    def delete(self, step: int) -> None:
        """Removes a checkpoint, but no file that others have put into its folder."""

    @abc.abstractmethod
    def move(self, step: int, name: str) -> None:
        """Gives a checkpoint's folder a name under which it no longer counts."""

    @abc.abstractmethod
    def write(self, name: str, data: bytes, *, durable: bool) -> None:
        """Replaces a small file in one step."""

    def publish(self, name: str, data: bytes) -> None:
        """Writes a file of the user's, and makes the folder if need be. It needs no lock."""
        self._make_folder("")
        self.write(name, data, durable=True)

    @abc.abstractmethod
    def _make_folder(self, name: str) -> None: ...

    def is_owner(self) -> bool:
        """False once another job has taken the store over."""
        return self._claim is None or self._claim.holds()

    def _check_owner(self) -> None:
        if self._claim:
            self._claim.check()

    def point_at(self, steps: Sequence[int]) -> None:
        """Rewrites the `checkpoint` file."""
        self.write(POINTER, pointer(steps), durable=False)

    def unused_name(self, step: int, reason: str) -> str:
        """A name such as `step-400.damaged` or `step-400.damaged-2`."""
        name, taken = f"{folder_name(step)}.{reason}", self.names()
        candidates = itertools.chain([name], (f"{name}-{n}" for n in itertools.count(2)))
        return next(candidate for candidate in candidates if candidate not in taken)
