"""The few file operations that a run needs, on a local disk or at an fsspec URL."""

import contextlib
import errno
import hashlib
import io
import os
import re
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

Location: TypeAlias = str | os.PathLike[str]
Folder: TypeAlias = "LocalFolder | RemoteFolder"
Range: TypeAlias = tuple[str, int, int]  # a file's name, a start and an end
_T = TypeVar("_T")

# A failed request is repeated after each of these pauses, unless it has failed for this long.
RETRY_DELAYS = (0.5, 1, 2, 4, 8)
_RETRY_SECS = 60
_LARGEST_PUT = 5 << 30
_UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM)
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}


def open_folder(location: Location) -> Folder:
    """Returns the folder at a path or fsspec URL, for the small files that go with a run.

    Nothing is created until a file is published. Requests to a URL are retried for up to a minute.

    Returns:
        An object whose `str` is the absolute path or the URL. It has `is_remote`, `exists(name)`,
        `read(name)`, `remove(name)`, `event_files()`, and `publish(name, parts)`, which writes a
        file whole or not at all.

    Example:
        >>> folder = open_folder("runs/a")
        >>> folder.publish("notes.txt", [b"a first try"])
        >>> folder.read("notes.txt")
        b'a first try'
    """
    text = os.fspath(location)
    if text.startswith("file://"):
        return LocalFolder(text.removeprefix("file://"))
    if re.match(r"[A-Za-z][\w+.:-]+://", text):
        return RemoteFolder(text)
    if re.match(r"(s3a?|gs|gcs|az|abfss?|hdfs|https?|sftp|memory):/", text):
        raise ValueError(
            f"{text!r} looks like a URL that lost a slash, as happens in pathlib.Path; "
            f"pass the string {text.replace(':/', '://', 1)!r}."
        )
    return LocalFolder(text)


def existing_folder(location: Location) -> Folder:
    folder = open_folder(location)
    if not folder.exists():
        raise FileNotFoundError(f"There is no folder {os.fspath(location)}.")
    if isinstance(folder, LocalFolder) and not folder.path.is_dir():
        raise NotADirectoryError(f"{os.fspath(location)} is a file; give the folder that holds it.")
    return folder


def is_event_file(name: str) -> bool:
    return "tfevents" in name and not name.endswith(".profile-empty")


class LocalFolder:
    is_remote = False

    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser().absolute()
        self._changed = {self.path}  # the folders in which a new name may not be durable yet

    def __str__(self) -> str:
        return str(self.path)

    def event_files(self) -> dict[str, int]:
        """Returns the size of each event file, in the order in which TensorBoard reads them."""
        try:
            entries = [e for e in os.scandir(self.path) if is_event_file(e.name) and e.is_file()]
        except FileNotFoundError:
            return {}
        return dict(sorted((entry.name, entry.stat().st_size) for entry in entries))

    def runs(self) -> list[str]:
        """Returns the relative names of the folders with event files, at any depth."""
        found, seen = [], set()
        for parent, folders, files in os.walk(self.path, followlinks=True):
            folders.sort()
            if (real := os.path.realpath(parent)) in seen:
                folders.clear()
            elif any(map(is_event_file, files)):
                found.append(Path(parent).relative_to(self.path).as_posix())
            seen.add(real)
        return sorted(found)

    def exists(self, name: str = "") -> bool:
        return (self.path / name).exists()

    def size(self, name: str) -> int:
        return (self.path / name).stat().st_size

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        with (self.path / name).open("rb") as file:
            file.seek(start)
            return file.read(-1 if end is None else end - start)

    def read_each(self, ranges: Sequence[Range]) -> Iterable[bytes]:
        return (self.read(*each) for each in ranges)

    def make(self, name: str = "") -> None:
        """Makes the folder, or one inside it, and has `sync` commit the new names."""
        path = self.path / name
        self._changed |= {new.parent for new in (path, *path.parents) if not new.exists()}
        path.mkdir(parents=True, exist_ok=True)

    def publish(self, name: str, parts: Iterable[bytes], *, durable: bool = True) -> None:
        """Writes a file that appears whole or not at all."""
        target = self.path / name
        self.make(os.path.dirname(name))
        draft = target.with_name(f".draft-{uuid.uuid4().hex}")
        try:
            with draft.open("wb") as file:
                file.writelines(parts)
                if durable:
                    file.flush()
                    _fsync(file.fileno())
            with self._as_on_a_disk():
                draft.replace(target)
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()

    def open_to_append(self, name: str) -> io.FileIO:
        with self._as_on_a_disk():
            return io.FileIO(str(self.path / name), "a")

    def remove(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    def remove_old_drafts(self) -> None:
        """Removes what a killed `publish` left behind, once no writer can still be at it."""
        for draft in self.path.glob(".draft-" + "[0-9a-f]" * 32):
            with contextlib.suppress(OSError):
                if time.time() - draft.stat().st_mtime > 3600:
                    draft.unlink()

    def sync(self, names: Iterable[str]) -> None:
        """Makes these files durable and, where the file system can, the names that lead to them."""
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                _sync(self.path / name)
        changed, self._changed = self._changed, {self.path}
        for folder in changed:
            with contextlib.suppress(OSError):
                _sync(folder)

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
        _fsync(descriptor)
    finally:
        os.close(descriptor)


def _fsync(descriptor: int) -> None:
    os.fsync(descriptor)
    # On macOS that leaves the data in the drive's cache. Not every file system there can do more.
    with contextlib.suppress(ImportError, AttributeError, OSError):
        import fcntl

        fcntl.fcntl(descriptor, getattr(fcntl, "F_FULLFSYNC"))  # noqa: B009


class RemoteFolder:
    """Lists, reads and publishes as `LocalFolder` does. Each request is retried within a bound."""

    is_remote = True

    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")
        self._extra = _EXTRAS.get(url.partition("://")[0])
        self._root = self._connect()[1].rstrip("/")

    def __str__(self) -> str:
        return self._url

    def event_files(self) -> dict[str, int]:
        try:
            entries = self._retry(lambda fs: fs.ls(self._root, detail=True))
        except FileNotFoundError:
            return {}
        sizes = {e["name"].rpartition("/")[2]: e["size"] for e in entries if e["type"] == "file"}
        return {name: sizes[name] for name in sorted(sizes) if is_event_file(name)}

    def runs(self) -> list[str]:
        paths = [path.rpartition("/") for path in self._retry(lambda fs: fs.find(self._root))]
        parents = {parent for parent, _, name in paths if is_event_file(name)}
        return sorted(parent.removeprefix(self._root).strip("/") or "." for parent in parents)

    def exists(self, name: str = "") -> bool:
        return self._retry(lambda fs: fs.exists(f"{self._root}/{name}".rstrip("/")))

    def size(self, name: str) -> int:
        return self._retry(lambda fs: fs.size(f"{self._root}/{name}"))

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        return self._retry(lambda fs: fs.cat_file(f"{self._root}/{name}", start=start, end=end))

    def read_each(self, ranges: Sequence[Range]) -> Iterable[bytes]:
        """Sends the requests side by side, where the driver can."""
        paths = [f"{self._root}/{name}" for name, _, _ in ranges]
        starts, ends = [start for _, start, _ in ranges], [end for _, _, end in ranges]
        results = self._retry(lambda fs: fs.cat_ranges(paths, starts, ends))
        pairs = zip(ranges, results, strict=True)  # a failed request gives its error
        return (data if isinstance(data, bytes) else self.read(*each) for each, data in pairs)

    def publish(self, name: str, parts: Iterable[bytes]) -> None:
        path, data = f"{self._root}/{name}", b"".join(parts)
        parent = path.rpartition("/")[0]

        def upload(fs: Any) -> None:
            if self._extra == "s3":
                # In one request. The parts of a killed multipart upload stay, and are paid for.
                fs.pipe_file(path, data, _LARGEST_PUT)
            elif fs.async_impl:  # an object store, which has no folders and would make a bucket
                fs.pipe_file(path, data)
            else:  # a file server, which would show half a file
                draft = f"{parent}/.draft-{hashlib.sha256(name.encode()).hexdigest()[:32]}"
                fs.makedirs(parent, exist_ok=True)
                fs.pipe_file(draft, data)
                fs.mv(draft, path)

        self._retry(upload)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._retry(lambda fs: fs.rm_file(f"{self._root}/{name}"))

    def _connect(self) -> tuple[Any, str]:
        # Asked for anew each time: fsspec keeps one client a process, and none survives a fork.
        try:
            import fsspec

            return fsspec.core.url_to_fs(self._url)
        except ImportError as error:
            extra = self._extra
            remedy = f"install Stepkeeper's `{extra}` extra" if extra else "install fsspec's driver"
            raise ImportError(f"{self._url} needs a missing package: {remedy}. {error}") from error
        except ValueError as error:
            raise ValueError(f"{self._url} is no URL that fsspec can open: {error}") from error

    def _retry(self, operation: Callable[[Any], _T]) -> _T:
        delays, deadline = list(RETRY_DELAYS), None
        while True:
            fs = None
            try:
                fs = self._connect()[0]
                fs.invalidate_cache(self._root)
                return operation(fs)
            except (FileNotFoundError, PermissionError) as error:
                raise type(error)(f"Cannot use {self._url}: {error}") from error
            except Exception as error:  # each driver has errors of its own
                deadline = deadline or time.monotonic() + _RETRY_SECS
                if not delays or time.monotonic() + delays[0] > deadline:
                    raise OSError(f"Cannot reach {self._url}: {error}") from error
                if fs and not fs.async_impl:
                    fs.clear_instance_cache()  # it has one connection, which may be dead
            time.sleep(delays.pop(0))
