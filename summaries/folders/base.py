"""What a folder offers, whether it is on a disk or at a URL."""

import abc
import io
import os
import posixpath
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path

from summaries.folders.locks import Lock

DRAFT = ".draft-"  # starts the name of a file that is still being written
_FIRST_BYTES = 1 << 20


class Folder(abc.ABC):
    """A folder, as `open_folder` returns it. Its `str` is its address, with any password masked.

    Names are relative to it. Failures are `OSError`s, and requests to a URL are retried first.

    Attributes:
        address: The absolute path, or the URL as it was given.
        is_remote: Whether it is at a URL.
        threads: How many transfers are worth running side by side.
    """

    address: str
    is_remote: bool
    threads: int

    @abc.abstractmethod
    def __init__(self, address: str) -> None: ...

    @property
    def real_name(self) -> str:
        """The real path or the masked URL, which is the same however the folder was reached."""
        return str(self) if self.is_remote else os.path.realpath(self.address)

    def below(self, name: str) -> "Folder":
        """Returns a folder inside this one."""
        return self if name == "." else type(self)(posixpath.join(self.address, name))

    @abc.abstractmethod
    def event_files(self) -> dict[str, int]:
        """Returns the size of each event file, in the order in which TensorBoard reads them."""

    @abc.abstractmethod
    def walk(self) -> Iterable[str]:
        """Returns the names of the files at any depth; none if the folder does not exist."""

    def runs(self) -> list[str]:
        """Returns the names of the folders with event files, at any depth."""
        paths = map(posixpath.split, self.walk())
        return sorted({parent or "." for parent, name in paths if is_event_file(name)})

    def exists(self, name: str = "") -> bool:
        """Returns whether there is such a file or folder. Raises if that cannot be found out."""
        try:
            self.size(name)
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    @abc.abstractmethod
    def size(self, name: str) -> int:
        """Returns a file's size in bytes."""

    @abc.abstractmethod
    def stamp(self, name: str) -> Hashable:
        """Returns what changes when a file is written to. Hard links to one file share it."""

    @abc.abstractmethod
    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        """Returns a file's bytes, or those from `start` to `end`."""

    def read_at_most(self, name: str, most: int) -> bytes | None:
        """Returns a file's bytes, or None if it has more than `most`."""
        if not self.is_remote:
            return self.read(name) if self.size(name) <= most else None
        data = self.read(name, 0, min(most, _FIRST_BYTES) + 1)  # most files take one request
        if len(data) > _FIRST_BYTES:
            return self.read(name) if self.size(name) <= most else None
        return data if len(data) <= most else None

    def read_each(self, ranges: Sequence[tuple[str, int, int]]) -> Iterable[bytes]:
        """Does `read(name, start, end)` for each of `ranges`, side by side where that helps."""
        return (self.read(*each) for each in ranges)

    @abc.abstractmethod
    def fetch(self, name: str, target: Path) -> None:
        """Makes a file readable at the local path `target`."""

    def address_to_write(self, name: str) -> str:
        """Returns the address of `name`. Raises if a link would lead a write out of the folder."""
        return posixpath.join(self.address, name)

    def open_for_append(self, name: str) -> io.FileIO:
        """Opens a file, unbuffered. A link there is replaced, and what it leads to stays."""
        raise io.UnsupportedOperation(f"Only a file on a disk can be appended to, not {self}.")

    @abc.abstractmethod
    def publish(self, name: str, parts: Iterable[bytes], *, durable: bool = True) -> None:
        """Writes or replaces a file, whole or not at all, and makes the folders above it."""

    def version(self, name: str) -> str | None:
        """Returns a file's version for `publish_if`, or None if there is no such file."""
        return "" if self.exists(name) else None

    def publish_if(self, name: str, data: bytes, version: str | None) -> bool:
        """Writes a small file, unless another job has changed it since it had `version`.

        Returns whether it did. Where there are no conditional writes, it always does.
        """
        self.publish(name, [data])
        return True

    def upload(self, name: str, source: Path) -> None:
        """Copies a local file into the folder. Readers may see a part of it meanwhile."""
        self.publish(name, [source.read_bytes()])

    @abc.abstractmethod
    def link(self, source: str, name: str) -> None:
        """Gives a file a second name without sending its bytes. Raises where that cannot be."""

    @abc.abstractmethod
    def move(self, names: Mapping[str, str]) -> None:
        """Renames files, in order. A bucket copies them all, then removes the last one first."""

    @abc.abstractmethod
    def remove(self, name: str) -> None:
        """Removes a file, if it is there."""

    @abc.abstractmethod
    def tidy(self, name: str = "") -> None:
        """Removes what killed writes left in a folder. Nobody may be writing there."""

    def abort_uploads(self, is_unwanted: Callable[[str], bool]) -> None:  # noqa: B027
        """Frees the parts of multipart uploads that a kill left. S3 bills them, but hides them."""

    def make(self, name: str = "") -> None:  # noqa: B027 (at a URL, writing a file does that)
        """Makes the folder, or one inside it, durably."""

    def sync(self, *names: str | Path) -> None:  # noqa: B027 (what is uploaded is durable)
        """Makes the contents of these files, and the names in these folders, durable."""

    def lock(self) -> Lock:
        """Makes this job the folder's one writer. Raises BlockingIOError if it is in use."""
        return Lock(self)


def is_event_file(name: str) -> bool:
    return "tfevents" in name and not name.endswith(".profile-empty")
