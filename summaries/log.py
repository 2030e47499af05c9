"""The queue between a writer and its files: order, timing, position, forks and exit."""

import atexit
import collections
import contextlib
import functools
import itertools
import math
import os
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable
from typing import NamedTuple

from summaries.folders import Folder
from summaries.history import Position, Stream, stream_of
from summaries.rivals import Standing
from summaries.sinks import SEGMENT_BYTES, open_sink

TICK_SECS = 1.0

_logs: "weakref.WeakSet[EventLog]" = weakref.WeakSet()


class _Batch(NamedTuple):
    """Records that have their place in a stream, and wait to be stored."""

    stream: Stream
    offset: int
    data: bytes = b""
    job: Callable[[Folder], None] | None = None  # writes the files that go with the records so far


class EventLog:
    """Takes records from any thread and stores each once, in order.

    On a disk the caller writes a full queue itself: that is cheaper than waking a thread, and
    errors are raised where they belong. A timer writes what lingers, and does the uploads.
    """

    def __init__(self, folder: Folder, suffix: str, max_queue: int, flush_secs: float) -> None:
        self.folder = folder
        self.closed = False
        self.muted = False
        self._source: Callable[[], None] | None = None
        self._local = not folder.is_remote
        self._max_queue = max_queue if self._local else math.inf
        self._flush_secs = flush_secs
        self._origin: Position | None = None  # its own events from before it was first armed
        files = folder.event_files()
        others = [log.standing for log in list(_logs) if not log.closed]
        self.standing: Standing = Standing(folder, suffix, others)
        self.standing.seen.update(map(stream_of, files))
        self._reset(Stream(suffix, Position(inherited=max(files, default=""))))
        _logs.add(self)
        _watch_exit()

    def _reset(self, stream: Stream, armed: Position | None = None) -> None:
        """Sets up all that a forked child must not share with its parent."""
        # `_lock` guards the queue and the position, and is never held during I/O.
        self._lock, self._writing = threading.RLock(), threading.RLock()
        self._syncing = threading.RLock()
        self._sink = open_sink(self.folder)
        self._queue: list[bytes] = []
        self._backlog: collections.deque[_Batch] = collections.deque()
        self._armed = armed
        self._flushing = False
        self._attention = True  # whether `_prepare` has work to do
        self._error: Exception | None = None
        self._timer: threading.Thread | None = None
        self._stop = threading.Event()
        self._begin(stream)

    def _begin(self, stream: Stream) -> None:
        self._stream = stream
        self._size = 0  # of the stream, without the queue
        self.standing.streams.add(stream.name)

    def append(self, record: bytes) -> None:
        if self.muted:
            return
        with self._lock:
            if self._attention:
                self._prepare()
            self._queue.append(record)
            self.standing.logged_at = time.time()
        if len(self._queue) >= self._max_queue:
            self.flush()
        elif error := self._error:
            self._error = None
            raise error

    def append_with(self, record: bytes, job: Callable[[Folder], None]) -> None:
        """Appends a record, and a job that writes the files which go with it."""
        if self.muted:
            return
        with self._lock:
            self._prepare()
            self._queue.append(record)
            self.standing.logged_at = time.time()
            self._seal()
            self._backlog.append(_Batch(self._stream, self._size, job=job))
        if self._local:
            self.flush()

    def position(self) -> Position:
        with self._lock:
            self._seal()
            return self._armed or self._stream.start.plus(self._stream.name, self._size)

    def arm(self, position: Position | None) -> None:
        """Makes the next record hide all since `position`; None hides what earlier logs wrote."""
        self._start_over_if_lost()
        with self._lock:
            if self._origin is None:
                self._seal()
                self._origin = Position().plus(self._stream.name, self._size)
            self._armed, self._attention = position or self._origin, True
            self.standing.streams.update(self._armed.streams)
            self.standing.has_state, self.standing.logged_at = True, math.inf

    def bind(self, owns_run: Callable[[], bool]) -> None:
        """Makes the log that of a checkpoint manager, which has just taken the run."""
        if owns_run != self.standing.owns_run:
            if self._start_over_if_lost():
                self.arm(self.position())
            self.standing.owns_run, self.standing.has_state = owns_run, True

    def poll(self, source: Callable[[], None]) -> None:
        """Has the timer call `source`, which may append."""
        with self._lock:
            self._source = source
            self._start_timer()

    def flush(self) -> None:
        """Hands everything to the operating system, or uploads it."""
        with self._writing:
            if self._flushing:  # a signal handler interrupted this very method
                return
            try:
                self._flushing = True
                self._store_backlog()
            except OSError as error:
                self.standing.has_failed = True  # a successor may come at any time now
                if error.errno and not error.filename:
                    error.filename = str(self.folder)
                raise
            finally:
                self._flushing = False

    def sync(self) -> None:
        """Makes everything durable. Logging goes on meanwhile."""
        with self._syncing:
            with self._writing:
                self.standing.must_look |= not self.closed
                self.flush()
                commit = self._sink.committer()
            commit()

    def close(self) -> None:
        """Stores everything. If that fails, a later call tries again."""
        with self._lock:
            self.standing.must_look |= not self.closed
            self.closed = self._attention = True
        self._stop.set()
        self.sync()
        with self._writing:
            if not self._flushing:
                self._sink.close()

    def _store_backlog(self) -> None:
        with self._lock:
            self._seal()
        # A writer that is no attempt at a run reclaims its points even if it has no new ones.
        may_reclaim = self._size and self.standing.must_look and not self.standing.has_state
        if not (self._backlog or may_reclaim):
            return
        if self.standing.is_lost():
            self._withhold_backlog()
            return
        if self.standing.rival:
            self._reclaim()
        waiting = list(self._backlog)  # without what other threads add meanwhile
        for stream, group in itertools.groupby(waiting, lambda batch: batch.stream):
            batches = list(group)  # stored in one write, which at a URL is one upload
            self._sink.write(stream, batches[0].offset, b"".join([b.data for b in batches]))
            for batch in batches:
                if batch.job:
                    batch.job(self.folder)
                self._backlog.popleft()
        self._error = None

    def _withhold_backlog(self) -> None:
        """Drops the events of a writer that has lost its run for good."""
        # Without a manager, a writer can still show that it is not left over, by logging again.
        if self._backlog and (self.standing.owns_run or self.closed):
            self._drop_backlog()
            warnings.warn(
                f"Another job has taken over the run of {self.folder}, so this writer's "
                "events are no longer stored.",
                stacklevel=2,
            )

    def _reclaim(self) -> None:
        """Begins a stream that shows this writer's points again, after another's restart."""
        with self._lock:
            self._seal()
            position = self._stream.start.plus(self._stream.name, self._size)
            own = {s: n for s, n in position.streams.items() if s in self.standing.streams}
            self._begin(Stream(self._stream.suffix, position, reclaimed=own))
            self._backlog.append(_Batch(self._stream, 0))
            self.standing.rival = None

    def _start_over_if_lost(self) -> bool:
        """Before a writer takes its run back, drops what it still held when it lost the run."""
        self.standing.must_look = True
        if not (self._size or self._queue or self._backlog) or not self.standing.is_lost():
            return False
        with self._writing, self._lock:
            self._drop_backlog()
            self._begin(Stream(self._stream.suffix, self.position()))
            self.standing.rival, self.standing.since = None, time.time()
        return True

    def _drop_backlog(self) -> None:
        with self._lock:
            self._seal()
            self._backlog.clear()
        self._sink.close()

    def _prepare(self) -> None:
        if self.closed:
            raise ValueError(f"The writer of {self.folder} is closed; open a new SummaryWriter.")
        if self._armed:
            target, self._armed = self._armed, None
            if target != self.position() or not self._size:
                standing = self.standing
                self._begin(Stream(self._stream.suffix, target, standing.since, standing.spared_by))
                standing.must_look = True
        self._start_timer()
        self._attention = False

    def _start_timer(self) -> None:
        if not self._timer:
            self._timer = threading.Thread(target=self._tick, name="summaries", daemon=True)
            try:
                self._timer.start()
            except RuntimeError:  # the interpreter is shutting down
                self._max_queue = 0

    def _seal(self) -> None:
        """Moves the queue to the backlog, where each byte has its place in the stream."""
        offset = self._size
        if count := len(self._queue):
            batch = _Batch(self._stream, offset, b"".join(self._queue[:count]))
            end = offset + len(batch.data)
            if self._size == offset:  # unless a signal handler has just done the same
                del self._queue[:count]
                self._size = end
                self._backlog.append(batch)

    def _tick(self) -> None:
        synced = time.monotonic()
        while not self._stop.wait(min(TICK_SECS, max(self._flush_secs, 0.01))):
            try:
                if self._source:
                    self._source()
                if self.standing.abandoned:
                    self.close()
                elif time.monotonic() - synced >= self._flush_secs:
                    synced = time.monotonic()
                    self.sync()
                elif self._local or self._waiting_bytes() >= SEGMENT_BYTES:
                    self.flush()
            except Exception as error:
                self._error = error  # for the next `append` to raise

    def _waiting_bytes(self) -> int:
        with self._lock:
            self._seal()
            return sum(len(batch.data) for batch in list(self._backlog))


def _after_fork() -> None:
    """Leaves what is queued to the parent. The child writes through, as it may skip `atexit`."""
    for log in list(_logs):
        log._lock = threading.RLock()
        log._sink.close()
        seen = log.standing.seen | log.standing.streams
        log.standing = Standing(log.folder, log._stream.suffix, others=[])
        log.standing.seen = seen
        log._reset(Stream(log._stream.suffix, log.position()), log._armed)
        log._source = None
        if log._local:
            log._max_queue = 0


def _at_exit() -> None:
    """Stores what is queued, and leaves the logs open for the exit handlers that are to come."""
    for log in list(_logs):
        log._max_queue = 0
        try:
            if log._source and not log.closed:
                log._source()
            log.sync()
        except Exception as error:
            print(f"Events for {log.folder} could not be stored at exit: {error}", file=sys.stderr)


@functools.cache
def _watch_exit() -> None:
    atexit.register(_at_exit)
    # This private hook runs earlier, while uploads can still use thread pools. It also runs in
    # the children of `multiprocessing`, which skip `atexit`.
    with contextlib.suppress(AttributeError, RuntimeError):
        threading._register_atexit(_at_exit)  # type: ignore[attr-defined]
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_after_fork)
