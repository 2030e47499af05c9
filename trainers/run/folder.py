"""The small files of a run folder, on a local disk or in object storage."""

import dataclasses
import io
import json
import os
import posixpath
from typing import Any, BinaryIO

import msgspec

from summaries import mask_urls, open_folder
from trainers.errors import TrainingError
from trainers.run import hparams

CONFIG = "config.json"
ORIGIN = "fork.json"
MOST_JSON_BYTES = 64 << 20
MOST_LOG_BYTES = 1 << 30  # of the files that grow line by line


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a fork comes from.

    Attributes:
        parent: The parent's absolute path, or its URL with any password masked.
        given: The same as the program gave it, which still holds after the project has moved.
        step: That of the checkpoint.
        complete: Whether everything has been copied.
    """

    parent: str
    given: str
    step: int
    complete: bool


class RunFolder:
    """A folder or an fsspec URL. Making one touches nothing. Its `str` has any password masked.

    The folder may be a link, but no write follows a link out of it: a run may be someone else's.

    Attributes:
        location: The path or URL to open it by, with any password.
        absolute: Its real path or its masked URL, by which it can be compared and recorded.
    """

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.location = os.path.expanduser(location)
        self._files = open_folder(location)
        self.is_remote = self._files.is_remote
        self.absolute = self._files.real_name

    def __str__(self) -> str:
        return mask_urls(self.location)

    def __truediv__(self, name: str) -> str:
        """The address of something to write, with any password. Refuses a link that leads out."""
        return self._files.address_to_write(name)

    def address_to_read(self, name: str) -> str:
        """Like `/`, for what is only read, and so may be a link."""
        return posixpath.join(self._files.address, name)

    def read(self, name: str) -> bytes | None:
        """A file's content, or None if there is no such file."""
        most = MOST_JSON_BYTES if name.endswith(".json") else MOST_LOG_BYTES
        try:
            content = self._files.read_at_most(name, most)
        except FileNotFoundError:
            return None
        if content is None:
            raise ValueError(f"{self}/{name} is over the limit of {most >> 20} MiB. Move it away.")
        return content

    def write(self, name: str, content: bytes) -> None:
        """Replaces a file in one step."""
        self._files.publish(name, [content])

    def append(self, name: str, content: bytes) -> None:
        """Adds to a file. In object storage, that means reading it and writing it again."""
        if self.is_remote:
            self.write(name, (self.read(name) or b"") + content)
        else:
            with io.BufferedWriter(self._files.open_for_append(name)) as file:
                file.write(content)

    def open_for_append(self, name: str) -> BinaryIO:
        """Opens a file on a disk, unbuffered. A link in its place is replaced by a new file."""
        return self._files.open_for_append(name)

    def holds_a_run(self) -> bool:
        has_events = any(self._files.below(name).event_files() for name in (".", "train", "eval"))
        return has_events or any(map(self._files.exists, (CONFIG, "checkpoints")))

    def is_inside(self, other: "RunFolder") -> bool:
        return f"{self.absolute}/".startswith(f"{other.absolute}/")

    def origin(self) -> Origin | None:
        """Where this run was forked from, if it is a fork."""
        if (content := self.read(ORIGIN)) is None:
            return None
        try:
            origin = msgspec.convert(json.loads(content), Origin)  # A path need not be UTF-8.
        except (RecursionError, ValueError) as error:
            raise ValueError(
                f"{self}/{ORIGIN} is damaged. It only names the run's parent, so you can delete "
                f"it. ({error})"
            ) from None
        return dataclasses.replace(
            origin, parent=mask_urls(origin.parent), given=mask_urls(origin.given)
        )

    def record_origin(self, origin: Origin) -> None:
        self.write(ORIGIN, _as_json(dataclasses.asdict(origin)))

    def record_config(self, config: dict[str, Any], *, evaluates: bool = False) -> None:
        """Records the config that is about to train here. Refuses a fork that is not all there."""
        if (origin := self.origin()) and not origin.complete:
            raise TrainingError(
                f"Forking {origin.parent} into {self} was interrupted. Fork again to finish it."
            )
        self.write_config(config, evaluates=evaluates)

    def write_config(self, config: dict[str, Any], *, evaluates: bool = False) -> None:
        """Makes `config.json` and the hparams show `config`, unless they do already."""
        content, before = _as_json(config), self.read(CONFIG)
        hparams.show(self._files, config, evaluates=evaluates)
        if content != before:
            self.write(CONFIG, content)


def _as_json(value: Any) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"
