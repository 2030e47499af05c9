"""How one job becomes the only writer of a folder.

A file lock refuses a second job, and dies with its process. At a URL, and on a file system without
locks, it can only cover this machine. A job that was killed must still resume elsewhere at once, so
there the newest job wins: each writes a token into `.owner`, and reads it before it changes a file.
"""

import contextlib
import errno
import functools
import hashlib
import os
import socket
import tempfile
import time
import uuid
import warnings
from pathlib import Path
from typing import Any

_OWNER = ".owner"
# What flock says on NFS without a lock daemon, on Lustre, and on Cray's DVS (ENOTSUPP).
_NO_FLOCK = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524)


class Lock:
    """One job's hold on a folder, from `Folder.lock`."""

    def __init__(self, folder: Any) -> None:
        self._folder = folder
        process = f"process {os.getpid()} on {socket.gethostname()}, since {time.strftime('%F %T')}"
        self._token = f"{process}\n{uuid.uuid4()}\n".encode()
        self._successor: str | None = None
        self._is_exclusive = not folder.is_remote and self._lock_file(folder.path / ".lock")
        if self._is_exclusive:
            with contextlib.suppress(OSError):  # a full disk should not keep anyone from reading
                folder.remove(_OWNER)
                folder.publish(_OWNER, [self._token], durable=False)
            return
        digest = hashlib.sha256(os.fsencode(f"{os.getuid()} {folder.real_name}")).hexdigest()[:16]
        self._lock_file(Path(tempfile.gettempdir(), f"stepkeeper-{digest}.lock"))
        try:
            folder.event_files()  # unlike a HEAD, a listing says why access is denied
            if not folder.publish_if(_OWNER, self._token, folder.version(_OWNER)):
                self.successor()
        except BaseException:
            self.release()
            raise
        if not folder.is_remote:
            _warn_of_no_locks(str(folder))

    def successor(self) -> str | None:
        """Describes the job that has since taken the folder, before or after `release`, if any."""
        is_certain = self._successor or (self._is_exclusive and self._file.is_locked)
        if not is_certain and (token := self._read_token()) != self._token:
            self._successor = _describe(token)
        return self._successor

    def release(self) -> None:
        """Lets another job in."""
        self._file.release()

    def _lock_file(self, path: Path) -> bool:
        """Locks `path`. Returns False if its file system has no locks."""
        import filelock

        if path.is_symlink():  # it came with someone else's run
            path.unlink()
        self._file = filelock.FileLock(path, thread_local=False, fallback_to_soft=False)
        try:
            self._file.acquire(blocking=False)
        except filelock.Timeout:
            owner = _describe(self._read_token())
            raise BlockingIOError(f"{self._folder} is in use by {owner}.") from None
        except OSError as error:
            if error.errno not in _NO_FLOCK:
                raise
        return self._file.is_locked

    def _read_token(self) -> bytes:
        with contextlib.suppress(FileNotFoundError):
            return self._folder.read(_OWNER, 0, 1024)
        return b""


def _describe(token: bytes) -> str:
    """Returns the words by which a person can find the job that wrote `token`."""
    return token.decode(errors="replace").partition("\n")[0] or "another process"


@functools.cache
def _warn_of_no_locks(folder: str) -> None:
    warnings.warn(
        f"{folder} cannot be locked. A job that starts there on another machine takes the folder "
        "over, and this one then stops at its next save.",
        stacklevel=6,
    )
