"""What every store offers, and the names inside one."""

import abc
import itertools
import posixpath
import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from checkpointing.errors import DamagedError, LockedError
from checkpointing.format.manifest import BUNDLE, MOST_BYTES, NAME, Manifest
from summaries import Folder

Item = TypeVar("Item")
Result = TypeVar("Result")

POINTER = "checkpoint"  # the file that tf.train.latest_checkpoint reads


def folder_name(step: int) -> str:
    return f"step-{step}"


def step_of(name: str) -> int | None:
    """The step of the checkpoint folder with this name, if it is one."""
    match = re.fullmatch(r"step-(0|[1-9][0-9]*)", name)
    return int(match[1]) if match else None


class Draft(NamedTuple):
    """A checkpoint that is not committed yet.

    Attributes:
        folder: An empty local folder for its files.
        share: `share(source, name)` adds a committed file of the store under `name`, without
            writing its bytes. It returns False where that cannot be done.
        sync: Makes one of its files durable ahead of the commit.
    """

    folder: Path
    share: Callable[[str, str], bool]
    sync: Callable[[Path], None]


class Store(abc.ABC):
    """A folder of checkpoints. Its `str` is its path or masked URL. Failures are OSErrors.

    Attributes:
        address: Its URL, with any password, or its real path.
        read, size, stamp, fetch: Those of its `Folder`.
    """

    def __init__(self, folder: Folder, shown_as: str) -> None:
        self._folder, self._shown_as = folder, shown_as
        self.is_local = not folder.is_remote
        self.address = folder.real_name if self.is_local else folder.address
        self.read, self.size = folder.read, folder.size
        self.stamp, self.fetch = folder.stamp, folder.fetch

    def __str__(self) -> str:
        return self._shown_as

    def below(self, name: str) -> "Store":
        """The store in one of this one's folders."""
        return type(self)(self._folder.below(name), posixpath.join(str(self), name))

    @abc.abstractmethod
    def names(self) -> list[str]:
        """The files and folders at the top; none if the store does not exist."""

    @abc.abstractmethod
    def steps(self) -> list[int]:
        """The committed steps, in ascending order."""

    @abc.abstractmethod
    def read_into(self, name: str, offset: int, buffer: np.ndarray) -> None:
        """Fills `buffer` from a file. Where the file ends too soon, the rest is zero."""

    def each(self, work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Maps `work` over `items`, with as many at once as suits this store."""
        items = list(items)
        if min(len(items), self._folder.threads) < 2:
            return list(map(work, items))
        with ThreadPoolExecutor(self._folder.threads) as pool:
            return list(pool.map(work, items))

    def each_request(self, ask: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Like `each`, for calls that move no data. A disk answers sooner than a thread starts."""
        return list(map(ask, items)) if self.is_local else self.each(ask, items)

    def read_manifest(self, folder: str, where: str) -> Manifest:
        """The manifest in one of its folders, or in "" itself. `where` names that in errors."""
        data = self._folder.read_at_most(posixpath.join(folder, NAME), MOST_BYTES)
        if data is None:
            raise DamagedError(
                f"{where} is damaged: {NAME} is over the limit of {MOST_BYTES >> 20} MiB."
            )
        return Manifest.parse(data, where)

    def publish(self, name: str, parts: Iterable[bytes]) -> None:
        """Writes a file durably and in one step, and makes the folder if need be."""
        self._folder.publish(name, parts)

    # Only the owner calls the rest.

    def acquire(self) -> None:
        """Becomes the one saver, and clears what a killed one left."""
        try:
            self._lock = self._folder.lock()
        except BlockingIOError as error:
            remedy = "Stop that process, or use another folder."
            in_python = "In Python, close its manager, or pass read_only=True to read."
            raise LockedError(str(error), f"{remedy} {in_python}") from None
        try:
            self._check_owner()
            self._clear_leftovers()
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        """Lets another saver in."""
        self._lock.release()

    def is_owner(self) -> bool:
        """False once another job has taken the store, be it after `release`."""
        return self._lock.successor() is None

    @abc.abstractmethod
    def committing(self, step: int) -> AbstractContextManager[Draft]:
        """Lends a draft, whose files become checkpoint `step`, all of them or none."""

    @abc.abstractmethod
    def delete(self, step: int, suffix: str = "") -> None:
        """Removes a checkpoint, but no file that others have put into its folder."""

    @abc.abstractmethod
    def move(self, folder: str, name: str) -> None:
        """Renames a checkpoint's folder. Only under the name of a step does it count."""

    def write(self, name: str, data: bytes, *, durable: bool) -> None:
        """Replaces a small file in one step."""
        self._check_owner()
        self._folder.publish(name, [data], durable=durable)

    def point_at(self, steps: Sequence[int]) -> None:
        """Rewrites the `checkpoint` file. Its paths are relative, so that folders can be moved."""
        fields = [("model_checkpoint_path", step) for step in steps[-1:]]
        fields += [("all_model_checkpoint_paths", step) for step in steps]
        lines = (f'{name}: "{folder_name(step)}/{BUNDLE}"\n' for name, step in fields)
        self.write(POINTER, "".join(lines).encode(), durable=False)

    def unused_name(self, step: int, reason: str) -> str:
        """A name such as `step-400.damaged` or `step-400.damaged-2`."""
        name, taken = f"{folder_name(step)}.{reason}", self.names()
        candidates = itertools.chain([name], (f"{name}-{n}" for n in itertools.count(2)))
        return next(candidate for candidate in candidates if candidate not in taken)

    @abc.abstractmethod
    def _clear_leftovers(self) -> None: ...

    def _share(self, source: str, name: str) -> bool:
        self._check_owner()
        try:
            self._folder.link(source, name)
        except OSError:
            return False
        return True

    def _check_owner(self) -> None:
        if successor := self._lock.successor():
            raise LockedError(
                f"{self} was taken over by {successor}, so this job may no longer save there.",
                "Give each job a folder of its own.",
            )
