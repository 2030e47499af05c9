"""An index of the points in a folder's event files."""

import functools
import itertools
import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import SummaryMetadata

from summaries import bulk, decoders, records
from summaries.folders import Folder
from summaries.history import Header, MalformedHeaderError

# One value of one event. Scalars are held here; anything else is read when it is asked for.
POINT = np.dtype(
    [
        ("tag", "i4"),  # an index into `Index.tags`
        ("step", "i8"),
        ("wall_time", "f8"),
        ("value", "f8"),
        ("file", "i4"),  # an index into `Index.files`
        ("offset", "i8"),  # of the record in the file
        ("size", "i8"),  # of the record
        ("item", "i4"),  # which of the event's values
    ],
    align=True,
)
_SPAN = 1 << 20
_FILES_AT_ONCE = 32


class DamageWarning(UserWarning):
    """Part of an event file is unreadable or missing, and the curves lack its points."""


class Tag(NamedTuple):
    name: str
    kind: str


@dataclass
class File:
    name: str
    number: int
    size: int = 0  # when it was last read
    end: int = 0  # of the last sound record
    header: Header | None = None  # None for the files of other libraries
    body: int = 0  # where our file's own events begin
    rows: bytearray = field(default_factory=bytearray)  # of its points; it grows in place
    times: tuple[float, float] = (math.inf, -math.inf)  # of its earliest and its latest point
    restarts: dict[int, int] = field(default_factory=dict)  # another library's STARTs, by offset

    @property
    def points(self) -> np.ndarray:
        return np.frombuffer(self.rows, POINT)

    def extend(self, points: np.ndarray) -> None:
        try:
            self.rows += points.view(np.uint8).data
        except BufferError:  # somebody still holds the points so far
            self.rows = self.rows + points.view(np.uint8).data


class Index:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.files: list[File] = []  # in the order of their names
        self.tags: list[Tag] = []
        self.metadata: dict[str, SummaryMetadata] = {}  # the first that each tag came with
        self._numbers: dict[Tag, int] = {}
        self._damage: set[tuple[str, int]] = set()

    def update(self, sizes: Mapping[str, int] | None = None) -> bool:
        """Reads what was added to the files, or to those in `sizes`. Returns whether any was."""
        sizes = self.folder.event_files() if sizes is None else sizes
        before = {file.name: file.size for file in self.files}
        # Files are numbered in order, so one that left, shrank or came in between starts it over.
        grew = all(sizes.get(name, -1) >= size for name, size in before.items())
        if not grew or list(sizes)[: len(before)] != list(before):
            self.files = []
        self.files += [File(name, i) for i, name in enumerate(sizes) if i >= len(self.files)]
        grown = (file for file in self.files if sizes[file.name] > file.size)
        while batch := list(itertools.islice(grown, _FILES_AT_ONCE)):
            ranges = [(f.name, f.end, min(f.end + records.BLOCK, sizes[f.name])) for f in batch]
            for file, first in zip(batch, self.folder.read_each(ranges), strict=True):
                for points in self.scan(file, file.end, sizes[file.name], first):
                    file.extend(points)
                file.size = sizes[file.name]
        return sizes != before

    def scan(self, file: File, start: int, size: int, first: bytes = b"") -> Iterator[np.ndarray]:
        """Yields a file's points, a block at a time. `first` has the bytes at `start`, if any."""

        def read(begin: int, end: int) -> bytes:
            is_first = (begin, end) == (start, start + len(first))
            return first if is_first else self.folder.read(file.name, begin, end)

        for block in records.read_blocks(read, start, size, functools.partial(self.report, file)):
            points = self._points(file, block)
            if len(times := points["wall_time"]):
                file.times = min(file.times[0], times.min()), max(file.times[1], times.max())
            yield points
            file.end = max(file.end, block.offset + int(block.bounds[-1]))

    def limits(self) -> dict[str, int]:
        """Returns the size to which rewinds have cut each stream."""
        headers = [file.header for file in self.files if file.header]
        return {stream: size for header in headers for stream, size in header.limits.items()}

    def of_kind(self, kind: str, points: np.ndarray) -> np.ndarray:
        tags = [number for number, tag in enumerate(self.tags) if tag.kind == kind]
        return points[np.isin(points["tag"], tags)]

    def select(self, masks: list[np.ndarray]) -> np.ndarray:
        pairs = zip((file.points for file in self.files), masks, strict=True)
        return join([points if mask.all() else np.compress(mask, points) for points, mask in pairs])

    def events(self, points: np.ndarray) -> Iterator[Event]:
        """Yields the event of each point, fetching neighbours in one read."""
        held: dict[int, tuple[int, bytes]] = {}  # the last span of each of a few files
        for number, offset, size in points[["file", "offset", "size"]].tolist():
            start, data = held.pop(number, (0, b""))
            if not start <= offset <= start + len(data) - size:
                start, file = offset, self.files[number]
                data = self.folder.read(file.name, start, min(start + max(size, _SPAN), file.end))
            if len(held) >= _FILES_AT_ONCE:
                del held[next(iter(held))]
            held[number] = start, data
            at = offset - start
            yield Event.FromString(data[at + records.HEAD : at + size - 4])

    def copies(self, points: np.ndarray) -> Iterator[bytes]:
        """Yields a record for each point, without the other values of its event."""
        described: set[str] = set()
        for event, item in zip(self.events(points), points["item"].tolist(), strict=True):
            if values := event.summary.value:
                del values[item + 1 :], values[:item]
                # Some writers give a tag's metadata only with its first value.
                if (name := values[0].tag) in self.metadata and name not in described:
                    described.add(name)
                    if not values[0].HasField("metadata"):
                        values[0].metadata.CopyFrom(self.metadata[name])
            yield records.frame(event.SerializeToString())

    def _points(self, file: File, block: records.Block) -> np.ndarray:
        points = np.zeros(len(block.bounds) - 1, POINT)
        points["file"], points["size"] = file.number, np.diff(block.bounds)
        points["offset"] = block.offset + block.bounds[:-1]
        done = np.zeros(len(points), bool)
        for batch in bulk.find_scalars(block):
            numbers = np.array([self._number(Tag(name, "scalar")) for name in batch.names], int)
            points["tag"][batch.records] = numbers[batch.tags]
            points["step"][batch.records] = batch.steps
            points["wall_time"][batch.records] = batch.wall_times
            points["value"][batch.records] = batch.values
            done[batch.records] = True
        if done.all():
            return points
        others = [p for i in np.flatnonzero(~done).tolist() for p in self._parse(file, block, i)]
        points = join([np.compress(done, points), np.array(others, POINT)])
        return points.take(np.argsort(points["offset"], kind="stable"))

    def _parse(self, file: File, block: records.Block, i: int) -> Iterator[tuple]:
        start, end = block.bounds[i : i + 2].tolist()
        offset, size = block.offset + start, end - start
        try:
            event = Event.FromString(block.payload(i))
        except DecodeError:
            self.report(file, offset)
            return
        try:
            header = None if offset else Header.parse(event, f"{self.folder}/{file.name}")
        except MalformedHeaderError as error:
            self.report(file, offset, str(error))
            return
        if header:
            file.header, file.body = header, size + header.marker
        if event.session_log.status == SessionLog.START and not file.header:
            file.restarts[offset] = event.step
        for item, value in enumerate(decoders.values_of(event)):
            name = value.tag or value.node_name
            if value.HasField("metadata") and name not in self.metadata:
                # A copy, since a part of a message keeps the whole of it alive.
                self.metadata[name] = SummaryMetadata.FromString(value.metadata.SerializeToString())
            if kind := decoders.kind_of(value, self.metadata.get(name)):
                try:
                    number = decoders.scalar(value) if kind == "scalar" else 0.0
                except ValueError as error:
                    self.report(file, offset, f"the tensor of {name!r} is malformed: {error}")
                    continue
                tag = self._number(Tag(name, kind))
                yield tag, event.step, event.wall_time, number, file.number, offset, size, item

    def _number(self, tag: Tag) -> int:
        if tag not in self._numbers:
            self._numbers[tag] = len(self.tags)
            self.tags.append(tag)
        return self._numbers[tag]

    def report(self, file: File, offset: int, cause: str = "") -> None:
        """Warns of a damaged record, once."""
        if (file.name, offset) not in self._damage:
            self._damage.add((file.name, offset))
            _warn_of_damage(f"{self.folder}/{file.name}", offset, cause)


def parse_events(folder: Folder, name: str, start: int, size: int) -> Iterator[tuple[Event, int]]:
    """Yields each event of a file from the byte `start` on, with the byte at which it ends."""
    report = functools.partial(_warn_of_damage, f"{folder}/{name}")
    for block in records.read_blocks(functools.partial(folder.read, name), start, size, report):
        for i, (begin, end) in enumerate(itertools.pairwise(block.bounds.tolist())):
            try:
                yield Event.FromString(block.payload(i)), block.offset + end
            except DecodeError:
                report(block.offset + begin)


def _warn_of_damage(path: str, offset: int, cause: str = "") -> None:
    why = f" ({cause:.200})" if cause else ""
    message = f"{path} is damaged at byte {offset}{why}; reading on from the next sound record."
    warnings.warn(message, DamageWarning, stacklevel=2)


def join(parts: list[np.ndarray]) -> np.ndarray:
    """Concatenates points as plain bytes, which NumPy copies much faster than fields."""
    if len(parts) == 1:
        return parts[0]
    return np.concatenate([np.empty(0, np.uint8), *(p.view(np.uint8) for p in parts)]).view(POINT)
