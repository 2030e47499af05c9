"""How a writer's events are addressed, and what its files say about themselves.

A *stream* is what one writer logs between two rewinds. It has a random name, and its events are
addressed by byte offset. A stream fills one file, or several after a failed write or on an object
store. Neither paths nor clocks enter an address, so a folder can be moved or copied.
"""

import dataclasses
import hashlib
import json
import operator
import re
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

import msgspec
from google.protobuf.unknown_fields import UnknownFieldSet
from tensorboard.compat.proto.event_pb2 import Event

from summaries import events, records

Size = Annotated[int, msgspec.Meta(ge=0, le=2**60)]  # a few of these still add up in an int64
Step = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]

FORMAT = 2
VERSION = "brain.Event:2"
_SIGNATURE = "stepkeeper "
_HEADER_FIELD = 1000  # a field that `Event` does not have, and that other readers pass over
_OWN_NAME = re.compile(r"(.*)\.(\d{9})\.([0-9a-f]{16})")


class MalformedHeaderError(ValueError):
    """A file's first record is signed as ours, but holds no header."""


@dataclass(frozen=True)
class Position:
    """All that a writer had logged at one moment."""

    streams: dict[str, int] = field(default_factory=dict)  # how many bytes of each
    inherited: str = ""  # files up to this name were there before, and stay as they are

    @classmethod
    def of(cls, state: Mapping[str, Any]) -> Self:
        """Returns the position in a writer's `state_dict()`."""
        try:
            streams = {name: operator.index(size) for name, size in state["streams"].items()}
            return cls(streams, str(state["inherited"]))
        except (AttributeError, KeyError, TypeError):
            raise ValueError(f"{state!r:.200} is not from SummaryWriter.state_dict().") from None

    def plus(self, stream: str, size: int) -> "Position":
        return Position({**self.streams, stream: size}, self.inherited) if size else self


@dataclass(frozen=True, eq=False)
class Stream:
    """A stream. One that restarts or reclaims begins with new limits for earlier ones.

    Attributes:
        suffix: Writers with the same `filename_suffix` continue each other's work.
        restarted: If it hides what was logged between `start` and itself, when its writer was made.
        spared_by: Given its name, returns the streams of other writers that it leaves alone.
        reclaimed: The sizes of its writer's earlier streams, if another's restart has cut them.
    """

    suffix: str
    start: Position
    restarted: float | None = None
    spared_by: Callable[[str], set[str]] = field(default=lambda name: set())
    reclaimed: dict[str, int] = field(default_factory=dict)
    name: str = field(default_factory=lambda: secrets.token_hex(8))

    @property
    def sets_limits(self) -> bool:
        return bool(self.restarted or self.reclaimed)


@dataclass(frozen=True)
class Earlier:
    """What a restart needs to know of the files before a segment, so that it need not read them."""

    listing: str  # the `digest` of those files; if it differs today, the rest is out of date
    streams: dict[str, tuple[str, Size]]  # each one's suffix, and how many of its bytes they hold
    steps: dict[str, Step]  # each tag's highest step


@dataclass(frozen=True)
class Header:
    """The first record of each of our files."""

    suffix: str
    stream: str
    offset: Size  # where in the stream this file's events begin
    limits: dict[str, Size] = field(default_factory=dict)  # earlier streams now end at these sizes
    marker: Size = 0  # bytes between header and events, which tell TensorBoard the same
    earlier: Earlier | None = None
    restarted: float | None = None  # as in `Stream`

    def record(self) -> bytes:
        # TensorBoard allows a writer's name 128 characters, too few for the fields.
        writer = {"writer": _SIGNATURE + json.dumps({"format": FORMAT})}
        event = Event(wall_time=time.time(), file_version=VERSION, source_metadata=writer)
        fields = json.dumps(dataclasses.asdict(self), separators=(",", ":")).encode()
        return records.frame(event.SerializeToString() + events.bytes_field(_HEADER_FIELD, fields))

    @classmethod
    def parse(cls, event: Event, path: str) -> "Header | None":
        """Returns the header that `event` holds, or None if another library wrote it."""
        writer = event.source_metadata.writer
        if not writer.startswith(_SIGNATURE):
            return None
        texts = [writer.removeprefix(_SIGNATURE)]  # it has all the fields, in format 1
        texts += [x.data for x in UnknownFieldSet(event) if x.field_number == _HEADER_FIELD]
        fields: dict[str, Any] = {}
        try:
            for text in texts:
                fields |= msgspec.json.decode(text, type=dict[str, Any])
            version = msgspec.convert(fields.get("format"), int)
            if version <= FORMAT and "stream" in fields:
                # A format may gain optional fields, so a file may have fewer, or more.
                return msgspec.convert(fields, cls)
        except (msgspec.DecodeError, RecursionError, TypeError, UnicodeError) as error:
            raise MalformedHeaderError(f"its header has a wrong value: {error}") from None
        raise ValueError(f"{path} is in event format {version}; upgrade stepkeeper to read it.")


def digest(sizes: Mapping[str, int]) -> str:
    """Returns a fingerprint of the names and sizes of some files."""
    return hashlib.sha256(json.dumps(sizes).encode()).hexdigest()[:16]


def stream_of(file_name: str) -> str | None:
    """Returns the stream that one of our files belongs to, and None for another library's."""
    return match[3] if (match := _OWN_NAME.match(file_name)) else None


def file_name(stream: Stream, after: str) -> str:
    """Returns a name that sorts after the name `after`, whatever the clocks say."""
    prefix, count = f"events.out.tfevents.{int(time.time()):010d}", 0
    if prefix <= after:
        own = _OWN_NAME.match(after)
        prefix, count = (own[1], int(own[2]) + 1) if own else (after, 0)
    return f"{prefix}.{count:09d}.{stream.name}{stream.suffix}"
