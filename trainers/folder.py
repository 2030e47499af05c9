"""The small files of a run folder, on a local disk or in object storage."""

import os
import posixpath

from summaries.folders import RemoteFolder, open_folder


class RunFolder:
    """A folder or an fsspec URL. Making one touches nothing."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.location = os.path.expanduser(location)
        self._files = open_folder(location)
        self.is_remote = isinstance(self._files, RemoteFolder)

    def __str__(self) -> str:
        return self.location

    def __truediv__(self, name: str) -> str:
        return posixpath.join(str(self._files), name)

    def read(self, name: str) -> bytes | None:
        """A file's content, or None if there is no such file."""
        try:
            return self._files.read(name)
        except FileNotFoundError:
            return None

    def write(self, name: str, content: bytes) -> None:
        """Replaces a file in one step."""
        self._files.publish(name, [content])

    def append(self, name: str, content: bytes) -> None:
        """Adds to a file. In object storage, that means reading it and writing it again."""
        if self.is_remote:
            self.write(name, (self.read(name) or b"") + content)
        else:
            with open(self / name, "ab") as file:
                file.write(content)
