"""An index of the points in a folder's event files, and which of them a restart abandoned."""

import functools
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
from summaries.history import Header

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
_NO_END = np.iinfo(np.int64).max
_SPAN = 1 << 20


class DamageWarning(UserWarning):
    """Part of an event file is unreadable and was passed over."""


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
    restarts: list[tuple[int, int]] = field(default_factory=list)  # offset and step of each START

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

    def update(self) -> bool:
        """Reads what was added to the folder, and returns whether there was anything."""
        sizes = self.folder.event_files()
        before = {file.name: file.size for file in self.files}
        # Files are numbered in order, so one that left, shrank or came in between starts it over.
        grew = all(sizes.get(name, -1) >= size for name, size in before.items())
        if not grew or list(sizes)[: len(before)] != list(before):
            self.files = []
        self.files += [File(name, i) for i, name in enumerate(sizes) if i >= len(self.files)]
        for file in self.files:
            if sizes[file.name] > file.size:
                self._read(file, sizes[file.name])
        return sizes != before

    def limits(self) -> dict[str, int]:
        """Returns the size to which rewinds have cut each stream."""
        headers = [file.header for file in self.files if file.header]
        return {stream: size for header in headers for stream, size in header.limits.items()}

    def visible(self, limits: Mapping[str, int]) -> list[np.ndarray]:
        """Returns, for each file, a mask of the points that no restart abandoned."""
        masks = []
        restart = math.inf  # the lowest START in later files of other libraries
        again = np.full(len(self.tags), _NO_END)  # the lowest step at which those begin each tag
        first = next((file for file in self.files if file.restarts), None)
        for file in reversed(self.files):
            points = file.points
            mask = np.ones(len(points), bool) if restart == math.inf else points["step"] < restart
            if file.header:
                inside = points["offset"] - file.body
                size = limits.get(file.header.stream, _NO_END) - file.header.offset
                mask &= (inside >= 0) & (inside < size)
            else:
                ends = again[points["tag"]]
                mask &= (points["step"] < ends) | (ends == _NO_END)
                # A run's first START may follow points of the very session that it announces.
                for offset, step in file.restarts[file is first :]:
                    mask &= (points["offset"] > offset) | (points["step"] < step)
                restart = min([restart, *(step for _, step in file.restarts)])
                tags, firsts = np.unique(points["tag"], return_index=True)
                again[tags] = np.minimum(again[tags], points["step"][firsts])
            masks.append(mask)
        return masks[::-1]

    def select(self, masks: list[np.ndarray]) -> np.ndarray:
        pairs = zip((file.points for file in self.files), masks, strict=True)
        return join([points if mask.all() else np.compress(mask, points) for points, mask in pairs])

    def fetch(self, points: np.ndarray) -> Iterator[bytes]:
        """Yields the record of each point, fetching neighbours in one read."""
        held, start, data = -1, 0, b""
        for number, offset, size in points[["file", "offset", "size"]].tolist():
            if number != held or not start <= offset <= start + len(data) - size:
                held, start, file = number, offset, self.files[number]
                data = self.folder.read(file.name, start, min(start + max(size, _SPAN), file.end))
            yield data[offset - start : offset - start + size]

    def events(self, points: np.ndarray) -> Iterator[Event]:
        return (Event.FromString(record[records.HEAD : -4]) for record in self.fetch(points))

    def _read(self, file: File, size: int) -> None:
        read = functools.partial(self.folder.read, file.name)
        for block in records.read_blocks(read, file.end, size, lambda at: self._report(file, at)):
            file.extend(self._points(file, block))
            file.end = block.offset + int(block.bounds[-1])
        file.size = size

    def _points(self, file: File, block: records.Block) -> np.ndarray:
        points = np.zeros(len(block.bounds) - 1, POINT)
        points["file"], points["size"] = file.number, np.diff(block.bounds)
        points["offset"] = block.offset + block.bounds[:-1]
        done = np.zeros(len(points), bool)
        for found in bulk.find_scalars(block):
            numbers = np.array([self._number(Tag(name, "scalar")) for name in found.names], int)
            points["tag"][found.records] = numbers[found.tags]
            points["step"][found.records] = found.steps
            points["wall_time"][found.records] = found.wall_times
            points["value"][found.records] = found.values
            done[found.records] = True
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
            self._report(file, offset)
            return
        if offset == 0 and (header := Header.parse(event, f"{self.folder}/{file.name}")):
            file.header, file.body = header, size + header.marker
        if event.session_log.status == SessionLog.START and not file.header:
            file.restarts.append((offset, event.step))
        for item, value in enumerate(decoders.values_of(event)):
            name = value.tag or value.node_name
            if value.HasField("metadata") and name not in self.metadata:
                # A copy, since a part of a message keeps the whole of it alive.
                self.metadata[name] = SummaryMetadata.FromString(value.metadata.SerializeToString())
            if kind := decoders.kind_of(value, self.metadata.get(name)):
                number = decoders.scalar(value) if kind == "scalar" else 0.0
                tag = self._number(Tag(name, kind))
                yield tag, event.step, event.wall_time, number, file.number, offset, size, item

    def _number(self, tag: Tag) -> int:
        if tag not in self._numbers:
            self._numbers[tag] = len(self.tags)
            self.tags.append(tag)
        return self._numbers[tag]

    def _report(self, file: File, offset: int) -> None:
        if (file.name, offset) not in self._damage:
            self._damage.add((file.name, offset))
            warn_of_damage(f"{self.folder}/{file.name}", offset)


def warn_of_damage(path: str, offset: int) -> None:
    message = f"{path} is damaged at byte {offset}; reading on from the next sound record."
    warnings.warn(message, DamageWarning, stacklevel=2)


def join(parts: list[np.ndarray]) -> np.ndarray:
    """Concatenates points as plain bytes, which NumPy copies much faster than fields."""
    if len(parts) == 1:
        return parts[0]
    return np.concatenate([np.empty(0, np.uint8), *(p.view(np.uint8) for p in parts)]).view(POINT)
