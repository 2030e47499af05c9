"""Hides what a writer logged after some position, without changing any file.

Our reader needs only the `limits` in the next file's header. TensorBoard knows no such thing: all
it can do is forget a tag from some step on. So the *marker* that follows the header makes it forget
each tag from its lowest abandoned step, and repeats the tag's points from there on that survive.
"""

import collections
import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from tensorboard.compat.proto.event_pb2 import SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary

from summaries import decoders, events, projector
from summaries.folders import Folder
from summaries.history import VERSION, Earlier, Header, Stream, digest
from summaries.index import DamageWarning, File, Index, join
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
        projector.keep_only(rewind.index, *rewind.embeddings)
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

    It looks at the files on a disk a block at a time, and keeps only a few numbers for each tag.

    Attributes:
        limits: The new sizes of earlier streams.
        embeddings: The points of all embeddings, and of those that count under the new limits.
    """

    def __init__(
        self, folder: Folder, sizes: Mapping[str, int], count: int, stream: Stream, offset: int
    ) -> None:
        self._sizes, self._stream = sizes, stream
        listing = list(sizes.items())
        self._unread = dict(listing[:-count])
        index = self.index = Index(folder)
        if folder.is_remote:  # where reading twice costs more than holding a few segments
            index.update(dict(listing[-count:]))
        else:
            index.files = [File(name, i, size) for i, (name, size) in enumerate(listing)]
        now = Visibility(index, scan=self._scan)
        self._own = [(file, file.header) for file in index.files if file.header]
        earlier = self._unread and index.files[0].header and index.files[0].header.earlier
        self.has_earlier = bool(earlier)
        self._earlier = earlier or Earlier(digest({}), {}, {})

        self.limits = {} if offset else self._new_limits()
        self._then = now.under(self.limits)
        self._cuts: dict[int, int] = {}  # for each changed tag, the step from which to forget it
        self._highest: dict[int, int] = {}  # each tag's highest step, hidden or not
        self._tops: dict[int, int] = {}  # each file's highest step that survives
        self._survey(now)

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
        return all(highest.get(tags[t].name, -math.inf) < cut for t, cut in self._cuts.items())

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
        if not self._cuts:
            return
        lowest = min(self._cuts.values())
        if all(step < lowest for step in (*self._tops.values(), *self._earlier.steps.values())):
            # The Python loader forgets all tags at a START, but ignores a run's first.
            yield events.record(lowest, session_log={"status": SessionLog.START}) * 2
            yield from self._blanks()
            return
        # A START would take other tags' points with it. In files of version 1, the Python loader
        # forgets one tag at a time, whenever an event's step is below that of the one before.
        yield events.record(file_version="brain.Event:1") + events.summary_record([], NO_END)
        yield from self._blanks()
        yield events.record(file_version=VERSION)
        yield from self.index.copies(join(list(self._forgotten(lowest))))

    def _forgotten(self, lowest: int) -> Iterator[np.ndarray]:
        """Yields the survivors that TensorBoard loses when it forgets the changed tags."""
        for file in self.index.files:
            for points in (
                self._scan(file) if self._tops.get(file.number, -NO_END) >= lowest else ()
            ):
                cuts = np.array([self._cuts.get(t, NO_END) for t in range(len(self.index.tags))])
                is_forgotten = np.isin(points["tag"], list(self._cuts))
                is_forgotten &= points["step"] >= cuts[points["tag"]]
                yield points[is_forgotten & self._then.mask(file, points)]

    def as_earlier(self) -> Earlier:
        """Sums up all the files, read or not, for the header of the next."""
        suffixes = self._suffixes()
        stored = self._stored({})
        steps = dict(self._earlier.steps)
        for tag, step in self._highest.items():
            name = self.index.tags[tag].name
            steps[name] = max(step, steps.get(name, step))
        streams = {name: (suffix, stored[name]) for name, suffix in suffixes.items()}
        return Earlier(digest(self._sizes), streams, steps)

    def _scan(self, file: File) -> Iterable[np.ndarray]:
        return [file.points] if self.index.folder.is_remote else self.index.scan(file, 0, file.size)

    def _survey(self, now: Visibility) -> None:
        """Finds each tag's cut: its lowest changed step, or lower where repeating its points from
        there would reorder them."""
        falls: set[tuple[int, int, int]] = set()  # from a step, to a lower one, in a tag
        latest, logged, kept = join([]), [], []  # `latest` has the last survivor of each tag
        for file in self.index.files:
            for points in self._scan(file):
                survives = self._then.mask(file, points)
                survivors = np.compress(survives, points)
                changed = np.compress(survives != now.mask(file, points), points)
                _note_extremes(self._cuts, changed, "tag", np.minimum)
                _note_extremes(self._highest, points, "tag", np.maximum)
                _note_extremes(self._tops, survivors, "file", np.maximum)
                logged.append(self.index.of_kind("embedding", points))
                kept.append(self.index.of_kind("embedding", survivors))

                by_tag = join([latest, survivors])
                by_tag = by_tag.take(np.argsort(by_tag["tag"], kind="stable"))
                tags, steps = by_tag["tag"], by_tag["step"]
                back = np.flatnonzero((tags[1:] == tags[:-1]) & (steps[1:] < steps[:-1]))
                columns = (steps[back].tolist(), steps[back + 1].tolist(), tags[back].tolist())
                falls.update(zip(*columns, strict=True))
                latest = np.compress(np.diff(tags, append=-1) != 0, by_tag)
        self.embeddings = join(logged), join(kept)
        for high, low, tag in sorted(falls, reverse=True):
            if tag in self._cuts and low < self._cuts[tag] <= high:
                self._cuts[tag] = low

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
        falling = sorted(sorted(self._cuts), key=self._cuts.__getitem__, reverse=True)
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


def _note_extremes(extremes: dict[int, int], points: np.ndarray, by: str, pick: np.ufunc) -> None:
    """Updates the lowest or the highest step of each tag or file with those among `points`."""
    order = np.argsort(points[by], kind="stable")
    keys = points[by][order]
    starts = np.flatnonzero(np.diff(keys, prepend=-1))
    steps = pick.reduceat(points["step"][order], starts)
    for key, step in zip(keys[starts].tolist(), steps.tolist(), strict=True):
        extremes[key] = int(pick(extremes.get(key, step), step))
