"""The small files of a run folder, on a local disk or in object storage."""

import os
import posixpath
from pathlib import Path
from typing import Any

_EXTRAS = {"s3": "s3", "gs": "gcs", "gcs": "gcs"}


class RunFolder:
    """A folder or an fsspec URL. Making one touches nothing."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.location = os.fspath(location)
        self.is_remote = "://" in self.location
        self._root = self.location if self.is_remote else os.path.abspath(self.location)

    def __str__(self) -> str:
        return self.location

    def __truediv__(self, name: str) -> str:
        return (posixpath if self.is_remote else os.path).join(self._root, name)

    def read(self, name: str) -> bytes | None:
        """A file's content, or None if there is no such file."""
        try:
            if not self.is_remote:
                return Path(self / name).read_bytes()
            store, path = self._store(name)
            return store.cat_file(path)
        except FileNotFoundError:
            return None

    def write(self, name: str, content: bytes) -> None:
        """Replaces a file in one step."""
        if self.is_remote:
            store, path = self._store(name)
            store.pipe_file(path, content)
            return
        os.makedirs(self._root, exist_ok=True)
        with open(aside := self / f".{name}.partial", "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(aside, self / name)

    def append(self, name: str, content: bytes) -> None:
        """Adds to a file. In object storage, that means reading it and writing it again."""
        if self.is_remote:
            self.write(name, (self.read(name) or b"") + content)
        else:
            with open(self / name, "ab") as file:
                file.write(content)

    def _store(self, name: str) -> tuple[Any, str]:
        try:
            import fsspec

            return fsspec.core.url_to_fs(self / name)
        except ImportError as error:
            extra = _EXTRAS.get(self.location.partition("://")[0])
            needs = f"Stepkeeper's `{extra}` extra" if extra else "fsspec and its driver"
            raise ImportError(f"{self.location} needs {needs}; install it ({error}).") from None
