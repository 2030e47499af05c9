"""The queue between a writer and its files: order, timing, position, forks and exit."""

import atexit
import collections
import contextlib
import functools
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
from summaries.history import Position, Stream
from summaries.sinks import SEGMENT_BYTES, open_sink

TICK_SECS = 1.0

_logs: "weakref.WeakSet[EventLog]" = weakref.WeakSet()


class _Batch(NamedTuple):
    stream: Stream
    offset: int
    data: bytes


class EventLog:
    """Takes records from any thread and stores each once, in order.

    On a disk the caller writes a full queue itself: that is cheaper than waking a thread, and
    errors are raised where they belong. A timer writes what lingers, and does the uploads.
    """

    def __init__(self, folder: Folder, suffix: str, max_queue: int, flush_secs: float) -> None:
        self.folder = folder
        self.closed = False
        self.muted = False
        self.abandoned = False  # set when nobody is left to close it
        self.may_upload: Callable[[], bool] = lambda: True
        self._source: Callable[[], None] | None = None
        self._local = not folder.is_remote
        self._max_queue = max_queue if self._local else math.inf
        self._flush_secs = flush_secs
        self._origin: Position | None = None  # its own events from before it was first armed
        self._reset(Stream(suffix, Position(inherited=max(folder.event_files(), default=""))))
        self._predecessors = weakref.WeakKeyDictionary(
            {log: log.position() for log in self._twins()}
        )
        _logs.add(self)
        _watch_exit()

    def _reset(self, stream: Stream, armed: Position | None = None) -> None:
        """Sets up all that a forked child must not share with its parent."""
        # `_lock` guards the queue and the position, and is never held during I/O.
        self._lock, self._writing = threading.RLock(), threading.RLock()
        self._syncing = threading.RLock()
        self._sink = open_sink(self.folder)
        self._queue: list[bytes] = []
        self._backlog: collections.deque[_Batch | Callable[[Folder], None]] = collections.deque()
        self._armed = armed
        self._flushing = False
        self._attention = True  # whether `_prepare` has work to do
        self._error: Exception | None = None
        self._timer: threading.Thread | None = None
        self._stop = threading.Event()
        self._stream = stream
        self._size = 0  # of the stream, without the queue

    def append(self, record: bytes) -> None:
        if self.muted:
            return
        with self._lock:
            if self._attention:
                self._prepare()
            self._queue.append(record)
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
            self._seal()
            self._backlog.append(job)
        if self._local:
            self.flush()

    def position(self) -> Position:
        with self._lock:
            self._seal()
            return self._armed or self._stream.start.plus(self._stream.name, self._size)

    def arm(self, position: Position | None) -> None:
        """Makes the next record hide all since `position`; None hides what earlier logs wrote."""
        with self._lock:
            if self._origin is None:
                self._seal()
                self._origin = Position().plus(self._stream.name, self._size)
            self._armed, self._attention = position or self._origin, True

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
                if error.errno and not error.filename:
                    error.filename = str(self.folder)
                raise
            finally:
                self._flushing = False

    def sync(self) -> None:
        """Makes everything durable. Logging goes on meanwhile."""
        with self._syncing:
            with self._writing:
                self.flush()
                commit = self._sink.committer()
            commit()

    def close(self) -> None:
        """Stores everything. If that fails, a later call tries again."""
        with self._lock:
            self.closed = self._attention = True
        self._stop.set()
        self.sync()
        with self._writing:
            if not self._flushing:
                self._sink.close()

    def _store_backlog(self) -> None:
        with self._lock:
            self._seal()
        if self._backlog and not self._local and not self.may_upload():
            self._drop_backlog()
        for _ in range(len(self._backlog)):  # not what other threads add meanwhile
            if not self._local:
                self._merge()
            if not self._backlog:
                break
            item = self._backlog[0]
            if isinstance(item, _Batch):
                self._sink.write(*item)
            else:
                item(self.folder)
            self._backlog.popleft()
        self._error = None

    def _drop_backlog(self) -> None:
        with self._lock:
            self._backlog.clear()
        self._sink.close()
        warnings.warn(
            f"Another job has taken over the run of {self.folder}, so this one's events are "
            "no longer uploaded.",
            stacklevel=2,
        )

    def _prepare(self) -> None:
        if self.closed:
            raise ValueError(f"The writer of {self.folder} is closed; open a new SummaryWriter.")
        if self._armed:
            target, self._armed = self._armed, None
            if target != self.position() or not self._size:
                self._stream, self._size = Stream(self._stream.suffix, target, rewinds=True), 0
                self._warn_of_rivals()
        self._start_timer()
        self._attention = False

    def _start_timer(self) -> None:
        if not self._timer:
            self._timer = threading.Thread(target=self._tick, name="summaries", daemon=True)
            try:
                self._timer.start()
            except RuntimeError:  # the interpreter is shutting down
                self._max_queue = 0

    def _twins(self) -> list["EventLog"]:
        """The other open logs of this process that have this folder and suffix."""
        identity = str(self.folder), self._stream.suffix
        others = (log for log in list(_logs) if not (log is self or log.closed or log.abandoned))
        return [log for log in others if (str(log.folder), log._stream.suffix) == identity]

    def _warn_of_rivals(self) -> None:
        # One that has been silent since this was made is just left over, as in a notebook.
        if any(
            self._predecessors.get(log) != log.position() and log._size for log in self._twins()
        ):
            warnings.warn(
                f"Another open writer on {self.folder} has the same filename_suffix, so this "
                "restart hides its events too. Close it, or give each writer its own suffix.",
                stacklevel=2,
            )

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

    def _merge(self) -> None:
        """Joins the first batches of the backlog, so that they make one segment."""
        with self._lock:
            batches: list[_Batch] = []
            for item in self._backlog:
                if not isinstance(item, _Batch) or (batches and item[0] is not batches[0].stream):
                    break
                batches.append(item)
            if len(batches) > 1:
                merged = batches[0]._replace(data=b"".join(batch.data for batch in batches))
                self._backlog = collections.deque([merged, *list(self._backlog)[len(batches) :]])

    def _tick(self) -> None:
        synced = time.monotonic()
        while not self._stop.wait(min(TICK_SECS, max(self._flush_secs, 0.01))):
            try:
                if self._source:
                    self._source()
                if self.abandoned:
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
            return sum(len(item.data) for item in list(self._backlog) if isinstance(item, _Batch))


def _after_fork() -> None:
    """Leaves what is queued to the parent. The child writes through, as it may skip `atexit`."""
    for log in list(_logs):
        log._lock = threading.RLock()
        log._sink.close()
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
