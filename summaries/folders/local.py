"""A folder on a disk. It may itself be a link, but no write follows a link out of it."""

import contextlib
import errno
import io
import os
import time
import uuid
from collections.abc import Hashable, Iterable, Iterator, Mapping
from pathlib import Path

from summaries.folders.base import DRAFT, Folder, is_event_file

_UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM)


class LocalFolder(Folder):
    is_remote = False
    threads = 4

    def __init__(self, path: str) -> None:
        self.path = Path(os.path.expanduser(path)).absolute()
        self.address = str(self.path)

    def __str__(self) -> str:
        return self.address

    def event_files(self) -> dict[str, int]:
        try:
            entries = [e for e in os.scandir(self.path) if is_event_file(e.name) and e.is_file()]
        except FileNotFoundError:
            return {}
        return dict(sorted((entry.name, entry.stat().st_size) for entry in entries))

    def walk(self) -> Iterator[str]:
        visited = set()
        for parent, folders, files in os.walk(self.path, followlinks=True):
            folders.sort()
            if (real := os.path.realpath(parent)) in visited:
                folders.clear()
            else:
                prefix = os.path.join(parent, "").removeprefix(os.path.join(self.path, ""))
                yield from (prefix + name for name in files)
            visited.add(real)

    def size(self, name: str) -> int:
        return (self.path / name).stat().st_size

    def stamp(self, name: str) -> Hashable:
        status = (self.path / name).stat()
        return status.st_ino, status.st_size, status.st_mtime_ns

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        with (self.path / name).open("rb") as file:
            file.seek(start)
            return file.read(-1 if end is None else end - start)

    def fetch(self, name: str, target: Path) -> None:
        target.symlink_to((self.path / name).resolve(strict=True))

    def address_to_write(self, name: str) -> str:
        path = self.path / name
        if name and not (real := Path(os.path.realpath(path))).is_relative_to(self.path.resolve()):
            raise PermissionError(
                f"{path} leads out of {self}, to {real}, so nothing is written there. Put a folder "
                "in place of the link. To use another disk, make the whole run's folder the link."
            )
        return str(path)

    def make(self, name: str = "") -> None:
        if not (path := Path(self.address_to_write(name))).is_dir():
            parents = [new.parent for new in (path, *path.parents) if not new.exists()]
            path.mkdir(parents=True, exist_ok=True)
            self.sync(*parents)  # whoever finds the folder later takes it for durable

    def publish(self, name: str, parts: Iterable[bytes], *, durable: bool = True) -> None:
        self.make(os.path.dirname(name))
        draft = (self.path / name).with_name(DRAFT + uuid.uuid4().hex)
        try:
            with draft.open("wb") as file:
                file.writelines(parts)
            if durable:
                _sync(draft)
            with self._as_on_a_disk():
                draft.replace(self.path / name)
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()
        if durable:
            self.sync(os.path.dirname(name))

    def open_for_append(self, name: str) -> io.FileIO:
        self.make(os.path.dirname(name))
        path = self.path / name
        if path.is_symlink() or path.is_fifo():
            path.unlink()
        elif path.exists() and path.stat().st_nlink > 1:
            self.publish(name, [self.read(name)])
        with self._as_on_a_disk():
            return io.FileIO(str(path), "a")

    def link(self, source: str, name: str) -> None:
        os.link(self.path / source, self.path / name)

    def move(self, names: Mapping[str, str]) -> None:
        for old, new in names.items():
            (self.path / old).rename(self.path / new)

    def remove(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    def tidy(self, name: str = "", older_than_secs: float = 0) -> None:
        for draft in (self.path / name).glob(DRAFT + "[0-9a-f]" * 32):
            with contextlib.suppress(OSError):
                if not older_than_secs or time.time() - draft.stat().st_mtime > older_than_secs:
                    draft.unlink()

    def sync(self, *names: str | Path) -> None:
        for name in names:
            try:
                _sync(self.path / name)
            except FileNotFoundError:
                continue  # what has been deleted need not last
            except OSError as error:
                # Not every folder may be opened, and not every file system can sync one.
                is_refusal = error.errno in (*_UNSUPPORTED, errno.EINVAL, errno.EACCES)
                if not (is_refusal and (self.path / name).is_dir()):
                    raise

    @contextlib.contextmanager
    def _as_on_a_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
            raise OSError(
                f"Files in {self} cannot be renamed or appended to ({error.strerror}). If it is a "
                "mounted bucket, give the bucket's URL instead, such as s3://bucket/run."
            ) from error


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        # On macOS that leaves the data in the drive's cache. Network volumes cannot do more.
        with contextlib.suppress(ImportError, AttributeError, OSError):
            import fcntl

            fcntl.fcntl(descriptor, getattr(fcntl, "F_FULLFSYNC"))  # noqa: B009
    finally:
        os.close(descriptor)
