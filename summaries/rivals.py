"""Decides whose points count when writers share a folder and a suffix, and one of them restarts.

A restart is meant to hide the earlier attempts at its own run. Any other open writer *outlives*
it: the restart spares its points, or, from another process, the writer reclaims them once it
notices. A writer that does not outlive a restart has lost its run, and writes no more.
"""

import contextlib
import time
from collections.abc import Callable, Iterable

from summaries.folders import Folder
from summaries.history import stream_of
from summaries.index import File, Index

_LOOK_SECS = 1.0


class Standing:
    """What one writer knows of the others.

    Attributes:
        since: When the writer was made, or took its run back.
        streams: The streams that it has written or goes on from.
        logged_at: When it last logged. Infinite while it waits to go on from a state.
        has_state: Whether it has given or loaded a state, and so is one attempt at a run.
        owns_run: From its checkpoint manager, if it has one.
        abandoned: Set when nobody is left to close it.
        rival: The `since` of a writer whose restart it has seen, and has not yet outlived.
        must_look: Whether `is_lost` is to list the folder, however recently it did.
        has_failed: Whether a write has failed. `is_lost` then lists the folder every time.
    """

    def __init__(self, folder: Folder, suffix: str, others: Iterable["Standing"]) -> None:
        self._folder, self._suffix = folder, suffix
        self.since = self._looked_at = time.time()
        self.streams: set[str] = set()
        self.seen: set[str | None] = {None}  # the streams that are no news
        self.logged_at = 0.0
        self.has_state = self.abandoned = self.must_look = self.has_failed = False
        self.owns_run: Callable[[], bool] | None = None
        self.rival: float | None = None
        self._place = folder.real_name, suffix
        self._peers = [other for other in others if other._place == self._place]
        for peer in self._peers:
            peer._peers.append(self)

    def outlives(self, rival: float) -> bool:
        """Whether this writer's points stay, although one that was made at `rival` restarts."""
        if self.owns_run:
            return self.owns_run()
        # An attempt that has been silent since the other began is left over, as in a notebook.
        return self.logged_at > rival or not (self.has_state or self.abandoned)

    def spared_by(self, restart: str) -> set[str]:
        """Returns the streams of this process that this writer's new stream must not hide."""
        spared: set[str] = set()
        for peer in self._peers:
            peer.must_look = True
            with contextlib.suppress(OSError):  # as after its password was changed
                if peer.outlives(self.since):
                    peer.seen.add(restart)
                    spared |= peer.streams
        return spared

    def is_lost(self) -> bool:
        """Looks for the restarts of other writers, and returns whether one has taken the run."""
        if self.must_look or self.has_failed or abs(time.time() - self._looked_at) > _LOOK_SECS:
            for name, size in self._folder.event_files().items():
                if (stream := stream_of(name)) not in self.seen and stream not in self.streams:
                    next(Index(self._folder).scan(file := File(name, 0), 0, size), None)
                    if file.header and file.header.suffix == self._suffix:
                        self.rival = file.header.restarted or self.rival
                    self.seen.add(stream)
            self.must_look, self._looked_at = False, time.time()
        return self.rival is not None and not self.outlives(self.rival)
