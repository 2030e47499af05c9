"""Makes local files durable, and locks local folders."""

import contextlib
import os
import socket
import time
from pathlib import Path

import filelock

from checkpointing.errors import LockedError


def sync(path: Path) -> None:
    """Returns once a file's contents, or a folder's names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(path: Path) -> None:
    """Makes a folder and its parents, so that a power cut does not lose them."""
    missing = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)
    for folder in missing:
        sync(folder.parent)


def this_process() -> str:
    """Words by which a person can find this process."""
    return f"process {os.getpid()} on {socket.gethostname()}, since {time.strftime('%F %T')}"


class Lock:
    """An exclusive lock on a folder, which dies with its process."""

    def __init__(self, folder: Path, guarded: str) -> None:
        self._lock = filelock.FileLock(folder / ".lock", thread_local=False)
        owner = folder / ".owner"
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            who = owner.read_text(errors="replace") if owner.exists() else ""
            raise LockedError(
                f"{guarded} is in use by {who or 'another process'}. Close that manager or stop "
                "that process, use another folder, or pass read_only=True."
            ) from None
        # A full disk should not keep anyone from restoring.
        with contextlib.suppress(OSError):
            owner.unlink(missing_ok=True)
            owner.write_text(this_process())

    def release(self) -> None:
        self._lock.release()
