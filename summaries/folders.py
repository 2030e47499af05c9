"""The few file operations that a run needs, on a local disk or at an fsspec URL."""

import contextlib
import os
import re
import time
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

Location: TypeAlias = str | os.PathLike[str]
Folder: TypeAlias = "LocalFolder | RemoteFolder"
_T = TypeVar("_T")

RETRY_DELAYS = (0.5, 2.0)
_RETRY_SECS = 30.0
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}


def open_folder(location: Location) -> Folder:
    """Returns the folder at a path or URL. Nothing is created."""
    text = os.fspath(location)
    if text.startswith("file://"):
        return LocalFolder(text.removeprefix("file://"))
    if re.match(r"[A-Za-z][\w+.:-]+://", text):
        return RemoteFolder(text)
    if re.match(r"(s3a?|gs|gcs|az|abfs|hdfs|https?|memory):/", text):
        raise ValueError(
            f"{text!r} looks like a URL that lost a slash, as happens in pathlib.Path; "
            f"pass the string {text.replace(':/', '://', 1)!r}."
        )
    return LocalFolder(text)


def is_event_file(name: str) -> bool:
    return "tfevents" in name and not name.endswith(".profile-empty")


class LocalFolder:
    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser().absolute()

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

    def publish(self, name: str, parts: Iterable[bytes], *, durable: bool = True) -> None:
        """Writes a file that appears whole or not at all."""
        target = self.path / name
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".draft-{uuid.uuid4().hex}")
        try:
            with draft.open("wb") as file:
                file.writelines(parts)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)

    def remove_old_drafts(self) -> None:
        """Removes what a killed `publish` left behind, once no writer can still be at it."""
        for draft in self.path.glob(".draft-" + "[0-9a-f]" * 32):
            with contextlib.suppress(OSError):
                if time.time() - draft.stat().st_mtime > 3600:
                    draft.unlink()

    def sync(self) -> None:
        """Makes the names of the folder's files durable, where the file system can."""
        with contextlib.suppress(OSError):
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


class RemoteFolder:
    """Has the methods of `LocalFolder`, each retried within a bound."""

    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")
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

    def publish(self, name: str, parts: Iterable[bytes]) -> None:
        path, data = f"{self._root}/{name}", b"".join(parts)

        def upload(fs: Any) -> None:
            try:
                fs.pipe_file(path, data)
            except FileNotFoundError:
                if self._url.partition("://")[0] in _EXTRAS:
                    raise  # `makedirs` would create a bucket
                fs.makedirs(path.rpartition("/")[0], exist_ok=True)
                fs.pipe_file(path, data)

        self._retry(upload)

    def _connect(self) -> tuple[Any, str]:
        # Asked for anew each time: fsspec keeps one client a process, and none survives a fork.
        try:
            import fsspec

            return fsspec.core.url_to_fs(self._url)
        except ImportError as error:
            extra = _EXTRAS.get(self._url.partition("://")[0])
            remedy = f"install Stepkeeper's `{extra}` extra" if extra else "install fsspec's driver"
            raise ImportError(f"{self._url} needs a missing package: {remedy}. {error}") from error
        except ValueError as error:
            raise ValueError(f"{self._url} is no URL that fsspec can open: {error}") from error

    def _retry(self, operation: Callable[[Any], _T]) -> _T:
        delays, deadline = list(RETRY_DELAYS), time.monotonic() + _RETRY_SECS
        while True:
            fs = self._connect()[0]
            fs.invalidate_cache(self._root)
            try:
                return operation(fs)
            except (FileNotFoundError, PermissionError) as error:
                raise type(error)(f"Cannot use {self._url}: {error}") from error
            except Exception as error:  # each driver has errors of its own
                if not delays or time.monotonic() > deadline:
                    raise OSError(f"Cannot reach {self._url}: {error}") from error
            time.sleep(delays.pop(0))
