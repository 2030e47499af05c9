"""Hides what a writer logged after some position, without changing any file.

Our reader needs only the `limits` in the next file's header. TensorBoard knows no such thing: all
it can do is forget a tag from some step on. So the *marker* that follows the header makes it forget
each tag from its lowest abandoned step, and repeats the tag's points from there on that survive.
"""

import collections
import itertools
import math
import warnings
from collections.abc import Iterator, Mapping

import numpy as np
from tensorboard.compat.proto.event_pb2 import SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary

from summaries import decoders, events, projector
from summaries.folders import Folder
from summaries.history import VERSION, Earlier, Header, Stream, digest
from summaries.index import DamageWarning, Index, join
from summaries.visibility import NO_END, Visibility


def opening(folder: Folder, sizes: Mapping[str, int], stream: Stream, offset: int) -> bytes:
    """Returns the records that start a file whose events begin at `offset` of `stream`.

    `sizes` lists the files before it. Of those at a URL, only the last few are read.
    """
    if not stream.sets_limits or (offset and not folder.is_remote):
        return Header(stream.suffix, stream.name, offset).record()
    count = 1 if folder.is_remote else len(sizes)
    while not (rewind := _Rewind(folder, sizes, count, stream, offset)).knows_enough():
        count = count * 2 if rewind.has_earlier else len(sizes)
    marker = b""
    if not offset:
        if stream.restarted:
            rewind.warn_of_gaps()
        projector.keep_only(rewind.index, rewind.survivors)
        marker = b"".join(rewind.marker())
    earlier = rewind.as_earlier() if folder.is_remote else None
    # Whoever skips the earlier files needs their limits too.
    limits = (rewind.index.limits() if earlier else {}) | rewind.limits
    header = Header(
        stream.suffix, stream.name, offset, limits, len(marker), earlier, stream.restarted
    )
    return header.record() + marker


class _Rewind:
    """What a new stream hides, as far as the last `count` files tell.

    Attributes:
        limits: The new sizes of earlier streams.
        survivors: The points that count under them.
    """

    def __init__(
        self, folder: Folder, sizes: Mapping[str, int], count: int, stream: Stream, offset: int
    ) -> None:
        self._sizes, self._stream = sizes, stream
        listing = list(sizes.items())
        self._unread = dict(listing[:-count])
        index = self.index = Index(folder)
        index.update(dict(listing[-count:]))
        self._own = [(file, file.header) for file in index.files if file.header]
        earlier = self._unread and index.files[0].header and index.files[0].header.earlier
        self.has_earlier = bool(earlier)
        self._earlier = earlier or Earlier(digest({}), {}, {})

        self.limits = {} if offset else self._new_limits()
        now = Visibility(index).masks()
        then = Visibility(index, self.limits).masks()
        changed = index.select([a != b for a, b in zip(now, then, strict=True)])
        self.survivors = index.select(then)
        self._cuts = _cuts(changed, self.survivors, len(index.tags))
        self._changed = np.unique(changed["tag"]).tolist()

    def knows_enough(self) -> bool:
        """Returns whether the files that were not read have no part in this rewind."""
        if self._earlier.listing != digest(self._unread):
            return False
        current = self.index.limits()
        for name in self.limits.keys() & self._earlier.streams.keys():
            read_from = min((h.offset for _, h in self._own if h.stream == name), default=NO_END)
            if min(self.limits[name], current.get(name, NO_END)) < read_from:
                return False
        highest, tags = self._earlier.steps, self.index.tags
        return all(highest.get(tags[t].name, -math.inf) < self._cuts[t] for t in self._changed)

    def warn_of_gaps(self) -> None:
        wanted = self._stream.start.streams
        stored = self._stored(wanted)
        if missing := sum(max(size - stored[name], 0) for name, size in wanted.items()):
            warnings.warn(
                f"The curves in {self.index.folder} have a gap: {missing} of the "
                f"{sum(wanted.values())} bytes that were logged before the checkpoint are missing. "
                "An event file was cut short or deleted, or the checkpoint was made with another "
                "logdir. Logging goes on.",
                DamageWarning,
                stacklevel=2,
            )

    def marker(self) -> Iterator[bytes]:
        """Yields the records that make both of TensorBoard's loaders show the survivors."""
        if not self._changed:
            return
        lowest, steps = int(self._cuts.min()), self.survivors["step"]
        if (steps < lowest).all() and all(step < lowest for step in self._earlier.steps.values()):
            # The Python loader forgets all tags at a START, but ignores a run's first.
            yield events.record(lowest, session_log={"status": SessionLog.START}) * 2
            yield from self._blanks()
            return
        # A START would take other tags' points with it. In files of version 1, the Python loader
        # forgets one tag at a time, whenever an event's step is below that of the one before.
        yield events.record(file_version="brain.Event:1") + events.summary_record([], NO_END)
        yield from self._blanks()
        yield events.record(file_version=VERSION)
        is_changed = np.isin(self.survivors["tag"], self._changed)
        is_forgotten = is_changed & (steps >= self._cuts[self.survivors["tag"]])
        yield from self.index.copies(self.survivors[is_forgotten])

    def as_earlier(self) -> Earlier:
        """Sums up all the files, read or not, for the header of the next."""
        suffixes = self._suffixes()
        stored = self._stored({})
        points = join([file.points for file in self.index.files])
        highest = np.full(len(self.index.tags), -NO_END)
        np.maximum.at(highest, points["tag"], points["step"])
        steps = dict(self._earlier.steps)
        for tag, step in zip(self.index.tags, highest.tolist(), strict=True):
            steps[tag.name] = max(step, steps.get(tag.name, step))
        streams = {name: (suffix, stored[name]) for name, suffix in suffixes.items()}
        return Earlier(digest(self._sizes), streams, steps)

    def _new_limits(self) -> dict[str, int]:
        """Returns the sizes that this writer's streams had at its start, where they are news."""
        stream, start = self._stream, self._stream.start
        own = {name for name, suffix in self._suffixes().items() if suffix == stream.suffix}
        before = " ".join(name for name in self._sizes if name <= start.inherited)
        inherited = {name for name in own if name in before}  # a file's name has its stream's
        inherited |= {header.stream for file, header in self._own if file.name <= start.inherited}
        spared = inherited | {stream.name} | stream.spared_by(stream.name)
        wanted = stream.reclaimed or dict.fromkeys(sorted(own - spared), 0) | start.streams
        current = self.index.limits()
        return {name: size for name, size in wanted.items() if current.get(name) != size}

    def _suffixes(self) -> dict[str, str]:
        unread = {name: suffix for name, (suffix, _) in self._earlier.streams.items()}
        return unread | {header.stream: header.suffix for _, header in self._own}

    def _stored(self, limits: Mapping[str, int]) -> collections.Counter[str]:
        """Returns how many bytes of each stream the folder holds, up to its limit."""
        stored = collections.Counter({name: n for name, (_, n) in self._earlier.streams.items()})
        for file, header in self._own:
            wanted = limits.get(header.stream, NO_END) - header.offset
            stored[header.stream] += max(min(file.end - file.body, wanted), 0)
        return stored

    def _blanks(self) -> Iterator[bytes]:
        """Yields values that neither loader shows, from the highest step to the lowest.

        In the Rust loader, which ignores START, any value evicts its tag's points from its step on.
        """
        falling = sorted(self._changed, key=self._cuts.__getitem__, reverse=True)
        for step, tags in itertools.groupby(falling, self._cuts.__getitem__):
            blanks = [
                Summary.Value(
                    tag=name,
                    metadata=self.index.metadata.get(name) or decoders.implied_metadata(kind),
                    obsolete_old_style_histogram=b"",
                )
                for name, kind in (self.index.tags[tag] for tag in tags)
            ]
            yield events.summary_record(blanks, int(step))


def _cuts(changed: np.ndarray, survivors: np.ndarray, tag_count: int) -> np.ndarray:
    """Returns the step from which to forget each tag.

    That is its lowest changed step, or lower where repeating from there would reorder its points.
    """
    cuts = np.full(tag_count, NO_END)
    np.minimum.at(cuts, changed["tag"], changed["step"])
    by_tag = survivors.take(np.argsort(survivors["tag"], kind="stable"))
    tags, steps = by_tag["tag"], by_tag["step"]
    back = np.flatnonzero((tags[1:] == tags[:-1]) & (steps[1:] < steps[:-1]))
    falls = zip(steps[back], steps[back + 1], tags[back], strict=True)
    for high, low, tag in sorted(falls, reverse=True):
        if low < cuts[tag] <= high:
            cuts[tag] = low
    return cuts
