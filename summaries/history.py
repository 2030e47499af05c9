"""How a writer's events are addressed, and what its files say about themselves.

A *stream* is what one writer logs between two rewinds. It has a random name, and its events are
addressed by byte offset. A stream fills one file, or several after a failed write or on an object
store. Neither paths nor clocks enter an address, so a folder can be moved or copied.
"""

import dataclasses
import json
import re
import secrets
import time
from dataclasses import dataclass, field
from typing import Any, Self

from tensorboard.compat.proto.event_pb2 import Event

from summaries import events

_FORMAT = 1
_SIGNATURE = "stepkeeper "
_OWN_NAME = re.compile(r"(.*)\.(\d{9})\.[0-9a-f]{16}")


@dataclass(frozen=True)
class Position:
    """All that a writer had logged at one moment."""

    streams: dict[str, int] = field(default_factory=dict)  # how many bytes of each
    inherited: str = ""  # files up to this name were there before, and stay as they are

    def plus(self, stream: str, size: int) -> "Position":
        return Position({**self.streams, stream: size}, self.inherited) if size else self


@dataclass(frozen=True)
class Stream:
    suffix: str  # writers with the same `filename_suffix` continue each other's work
    start: Position
    rewinds: bool = False  # whether it hides what was logged between `start` and itself
    name: str = field(default_factory=lambda: secrets.token_hex(8))


@dataclass(frozen=True)
class Header:
    """The first record of each of our files."""

    suffix: str
    stream: str
    offset: int  # where in the stream this file's events begin
    limits: dict[str, int] = field(default_factory=dict)  # earlier streams now end at these sizes
    marker: int = 0  # bytes between header and events, which tell TensorBoard the same

    def record(self) -> bytes:
        fields = json.dumps({"format": _FORMAT, **dataclasses.asdict(self)})
        return events.record(
            file_version="brain.Event:2", source_metadata={"writer": _SIGNATURE + fields}
        )

    @classmethod
    def parse(cls, event: Event, path: str) -> Self | None:
        """Returns the header that `event` holds, or None if another library wrote it."""
        writer = event.source_metadata.writer
        if not writer.startswith(_SIGNATURE):
            return None
        fields: dict[str, Any] = json.loads(writer.removeprefix(_SIGNATURE))
        if (version := fields.pop("format")) != _FORMAT:
            raise ValueError(f"{path} is in event format {version}; upgrade stepkeeper to read it.")
        return cls(**fields)


def file_name(stream: Stream, after: str) -> str:
    """Returns a name that sorts after the name `after`, whatever the clocks say."""
    prefix, count = f"events.out.tfevents.{int(time.time()):010d}", 0
    if prefix <= after:
        own = _OWN_NAME.match(after)
        prefix, count = (own[1], int(own[2]) + 1) if own else (after, 0)
    return f"{prefix}.{count:09d}.{stream.name}{stream.suffix}"
