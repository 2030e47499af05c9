"""Hides what a writer logged after some position, without changing any file.

Our reader needs only the `limits` in the next file's header. TensorBoard knows no such thing: all
it can do is forget the steps from some step on. So the *marker* that follows the header makes it
forget from the lowest abandoned step, and then repeats the points from there on that survive.
"""

from collections.abc import Iterator

import numpy as np
from tensorboard.compat.proto.event_pb2 import SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary

from summaries import decoders, events, projector
from summaries.folders import Folder
from summaries.history import Header, Stream
from summaries.index import Index


def opening(folder: Folder, stream: Stream, offset: int) -> Iterator[bytes]:
    """Yields the records that start a file whose events begin at `offset` of `stream`."""
    if offset or not stream.rewinds:
        yield Header(stream.suffix, stream.name, offset).record()
        return
    index = Index(folder)
    index.update()
    limits = _new_limits(index, stream)
    now, then = index.visible(index.limits()), index.visible(index.limits() | limits)
    changed = index.select([a != b for a, b in zip(now, then, strict=True)])
    survivors = index.select(then)
    projector.keep_only(index, survivors)

    marker, repeats = b"", survivors[:0]
    if len(changed):
        step = _cut(survivors, int(changed["step"].min()))
        marker = b"".join(_forget(index, np.unique(changed["tag"]).tolist(), step))
        repeats = _one_a_record(survivors[survivors["step"] >= step])
    size = len(marker) + int(repeats["size"].sum())
    yield Header(stream.suffix, stream.name, 0, limits, size).record()
    yield marker
    yield from index.fetch(repeats)


def _new_limits(index: Index, stream: Stream) -> dict[str, int]:
    """Returns the sizes that this writer's streams had at `stream.start`, where they are news."""
    headers = {f.name: f.header for f in index.files if f.header}
    inherited = {h.stream for name, h in headers.items() if name <= stream.start.inherited}
    own = {h.stream for h in headers.values() if h.suffix == stream.suffix}
    wanted = dict.fromkeys(sorted(own - inherited - {stream.name}), 0) | stream.start.streams
    current = index.limits()
    return {name: size for name, size in wanted.items() if current.get(name) != size}


def _cut(survivors: np.ndarray, step: int) -> int:
    """Lowers `step` until repeating the points from it on keeps each tag's points in order."""
    by_tag = survivors.take(np.argsort(survivors["tag"], kind="stable"))
    tags, steps = by_tag["tag"], by_tag["step"]
    back = np.flatnonzero((tags[1:] == tags[:-1]) & (steps[1:] < steps[:-1]))
    for high, low in sorted(zip(steps[back], steps[back + 1], strict=True), reverse=True):
        if low < step <= high:
            step = int(low)
    return step


def _forget(index: Index, tags: list[int], step: int) -> Iterator[bytes]:
    # TensorBoard's Python loader ignores a run's first START, so write two.
    yield events.record(step, session_log={"status": SessionLog.START}) * 2
    # Its Rust loader ignores START, but a value evicts its tag's points from its step on.
    # This sort of value is itself shown by neither loader.
    for name, kind in (index.tags[tag] for tag in tags):
        metadata = index.metadata.get(name) or decoders.implied_metadata(kind)
        blank = Summary.Value(tag=name, metadata=metadata, obsolete_old_style_histogram=b"")
        yield events.summary_record([blank], step)


def _one_a_record(points: np.ndarray) -> np.ndarray:
    first = np.ones(len(points), bool)
    first[1:] = (np.diff(points["offset"]) != 0) | (np.diff(points["file"]) != 0)
    return points[first]
