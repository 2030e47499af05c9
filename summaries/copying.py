"""Copies what a writer had logged at one moment, so that another run can go on from there."""

from collections.abc import Iterator, Mapping
from typing import Any

from summaries import projector
from summaries.folders import Location, open_folder
from summaries.history import Header, Position
from summaries.index import File, Index
from summaries.visibility import NO_END, Visibility

_CHUNK = 8 << 20


def copy_run(source: Location, destination: Location, state: Mapping[str, Any]) -> None:
    """Copies the events that a writer had logged when its `state_dict()` was `state`.

    A writer on `destination` can load that state and go on. `source` is only read, and may be
    written to meanwhile.

    Example:
        >>> from summaries import SummaryWriter, read_run
        >>> with SummaryWriter("parent") as writer:
        ...     writer.scalar("loss", 3, step=1)
        ...     state = writer.state_dict()
        ...     writer.scalar("loss", 2, step=2)
        >>> copy_run("parent", "child", state)
        >>> read_run("child").scalars("loss").steps.tolist()
        [1]
    """
    position, target = Position.of(state), open_folder(destination)
    index = Index(open_folder(source))
    index.update()
    current, limits = index.limits(), {}
    for file in reversed(index.files):  # so that a stream's first file decides
        if header := file.header:
            inherited = file.name <= position.inherited
            limits[header.stream] = current.get(header.stream, NO_END) if inherited else 0
    limits |= position.streams

    for file in index.files:
        if header := file.header:
            end = min(file.end, file.body + limits[header.stream] - header.offset)
            # Nothing abandoned is copied, so there is nothing for limits or a marker to hide.
            plain = Header(header.suffix, header.stream, header.offset).record()
            if end > file.body:
                target.publish(file.name, _parts(index, file, plain, end))
        elif file.name <= position.inherited:
            target.publish(file.name, _parts(index, file, b"", file.end))
    projector.copy(index, index.select(Visibility(index, limits).masks()), target)


def _parts(index: Index, file: File, header: bytes, end: int) -> Iterator[bytes]:
    yield header
    for start in range(file.body, end, _CHUNK):
        yield index.folder.read(file.name, start, min(start + _CHUNK, end))
