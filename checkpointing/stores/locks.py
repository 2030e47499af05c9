"""The two ways in which one job becomes the only saver of a store.

A `Lock` dies with its process. Where there is none to be had, a job that was killed must still be
able to resume elsewhere at once. So the newest job wins: it writes its `Claim` into `.owner`, and
every job reads that before it changes anything.
"""

import contextlib
import errno
import fcntl
import hashlib
import os
import socket
import tempfile
import time
import uuid
import weakref
from collections.abc import Callable
from pathlib import Path

from checkpointing.errors import LockedError

OWNER = ".owner"
# What flock says on NFS without a lock daemon, on Lustre, and on Cray's DVS (ENOTSUPP).
_NO_FLOCK = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524)


class NoFlockError(OSError):
    """The file system has no locks."""


class Lock:
    """An exclusive lock on a local folder."""

    def __init__(self, folder: Path, guarded: str) -> None:
        self._file = (folder / ".lock").open("ab", buffering=0)
        _held.add(self)
        owner = folder / OWNER
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            self._file.close()
            if error.errno in _NO_FLOCK:
                raise NoFlockError(*error.args) from error
            if error.errno not in (errno.EAGAIN, errno.EACCES):
                raise
            who = owner.read_text(errors="replace") if owner.exists() else ""
            raise LockedError(
                f"{guarded} is in use by {who or 'another process'}. Stop that process, or use "
                "another folder. In Python, close its manager, or pass read_only=True to read."
            ) from None
        # A full disk should not keep anyone from restoring.
        with contextlib.suppress(OSError):
            owner.unlink(missing_ok=True)
            owner.write_text(_this_process())

    def release(self) -> None:
        if not self._file.closed:
            with self._file:
                fcntl.flock(self._file, fcntl.LOCK_UN)


class Claim:
    """One job's claim to a store. A second job on the same machine is refused by a lock.

    Args:
        address: The store's URL or absolute path.
        read: Returns the contents of its `.owner`.

    Attributes:
        token: What this job must write there.
    """

    def __init__(self, address: str, read: Callable[[], bytes]) -> None:
        self._address, self._read = address, read
        self._taker: bytes | None = None
        self._released = False
        self.token = f"{_this_process()}\n{uuid.uuid4()}\n".encode()
        digest = hashlib.sha256(os.fsencode(f"{os.getuid()} {address}")).hexdigest()[:16]
        folder = Path(tempfile.gettempdir(), f"stepkeeper-lock-{digest}")
        folder.mkdir(exist_ok=True)
        self._lock = None
        with contextlib.suppress(NoFlockError):
            self._lock = Lock(folder, address)

    def holds(self) -> bool:
        """False, and then for good, if another job took over before this one let go."""
        if self._taker is None and not self._released and (found := self._read()) != self.token:
            self._taker = found
        return self._taker is None

    def check(self) -> None:
        if not self.holds():
            who = (self._taker or b"another job").decode(errors="replace").partition("\n")[0]
            raise LockedError(
                f"{self._address} was taken over by {who}, so this job may no longer save there. "
                "Give each job a folder of its own."
            )

    def release(self) -> None:
        self._released = True
        if self._lock:
            self._lock.release()


def _this_process() -> str:
    """Words by which a person can find this process."""
    return f"process {os.getpid()} on {socket.gethostname()}, since {time.strftime('%F %T')}"


def _close_in_fork() -> None:
    """A data loader's worker would otherwise keep the lock after its parent was killed."""
    for lock in _held:
        lock._file.close()


_held: "weakref.WeakSet[Lock]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_close_in_fork)
