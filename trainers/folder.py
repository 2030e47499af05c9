"""The small files of a run folder, on a local disk or in object storage."""

import itertools
import json
import os
import posixpath
from typing import Any

from summaries import SummaryWriter, open_folder, read_events

CONFIG = "config.json"


class RunFolder:
    """A folder or an fsspec URL. Making one touches nothing."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.location = os.path.expanduser(location)
        self._files = open_folder(location)
        self.is_remote = self._files.is_remote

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

    def record_config(self, config: dict[str, Any]) -> None:
        """Makes `config.json` and the hparams show `config`, unless they do already."""
        content = json.dumps(config, indent=2).encode() + b"\n"
        if self.read(CONFIG) == content:
            return
        # TensorBoard shows the first hparams that it finds in a folder, so the old ones must go.
        for name in self._files.event_files():
            if _holds_only_hparams(self / name):
                self._files.remove(name)
        if config:
            # The dashboard lists the metrics of the folders below that of the hparams.
            with SummaryWriter(self.location) as writer:
                writer.hparams(config)
        self.write(CONFIG, content)  # Last, so that all is done again after a kill.


def _holds_only_hparams(path: str) -> bool:
    events = (event for event in read_events(path) if not event.file_version)
    first = [[value.tag for value in event.summary.value] for event in itertools.islice(events, 2)]
    return first == [["_hparams_/session_start_info"]]
