"""Checkpoints in a local folder. Renaming a synced folder commits one."""

import contextlib
import errno
import functools
import os
import re
import shutil
import uuid
import warnings
from collections.abc import Hashable, Iterator
from pathlib import Path

import numpy as np

from checkpointing.errors import CheckpointError
from checkpointing.format import manifest
from checkpointing.stores import disk
from checkpointing.stores.base import Draft, Store, folder_name, step_of
from checkpointing.stores.locks import OWNER, Claim, Lock, NoFlockError

# What gcsfuse, Mountpoint and their kin answer when they are asked to rename a folder.
_NO_RENAME = (errno.ENOSYS, errno.EOPNOTSUPP, errno.EMFILE, errno.EPERM, errno.EXDEV, errno.EINVAL)


class LocalStore(Store):
    is_local = True

    def __init__(self, path: Path, name: str | None = None) -> None:
        self._name = name or str(path)
        self._root = path.absolute()  # the program may change its directory later
        self.address = os.path.realpath(path)

    def below(self, name: str) -> "LocalStore":
        return LocalStore(self._root / name, str(Path(self._name, name)))

    def __str__(self) -> str:
        return self._name

    def names(self) -> list[str]:
        try:
            return os.listdir(self._root)
        except FileNotFoundError:
            return []
        except NotADirectoryError:
            raise NotADirectoryError(f"{self} is a file, not a folder of checkpoints.") from None

    def steps(self) -> list[int]:
        return sorted(step for name in self.names() if (step := step_of(name)) is not None)

    def read(self, name: str) -> bytes:
        return (self._root / name).read_bytes()

    def read_into(self, name: str, offset: int, buffer: np.ndarray) -> None:
        with (self._root / name).open("rb") as file:
            file.seek(offset)
            buffer[file.readinto(buffer.data) :] = 0

    def fetch(self, name: str, target: Path) -> None:
        target.symlink_to((self._root / name).resolve(strict=True))

    def size(self, name: str) -> int:
        return (self._root / name).stat().st_size

    def stamp(self, name: str) -> Hashable:
        found = (self._root / name).stat()
        return found.st_ino, found.st_size, found.st_mtime_ns

    def acquire(self) -> None:
        self._make_folder("")
        self._require_renaming()
        try:
            self._lock: Lock | Claim = Lock(self._root, str(self))
        except NoFlockError as error:
            self._lock = claim = Claim(self.address, lambda: self.read(OWNER))
            self.write(OWNER, claim.token, durable=True)
            self._claim = claim
            _warn_once(
                f"{self} cannot be locked ({error.strerror}). A job that starts there on another "
                "machine takes the folder over, and this one then stops at its next save."
            )
        for name in self.names():
            if match := re.fullmatch(r"\.step-([0-9]+)\.tmp", name):
                self._clear(int(match[1]))
            elif re.fullmatch(r"\.probe-[0-9a-f]{32}", name):
                shutil.rmtree(self._root / name, ignore_errors=True)

    def release(self) -> None:
        self._lock.release()

    @contextlib.contextmanager
    def committing(self, step: int) -> Iterator[Draft]:
        self._check_owner()
        aside = self._aside(step)
        self._clear(step)
        aside.mkdir()

        def share(source: str, name: str) -> bool:
            with contextlib.suppress(OSError):
                os.link(self._root / source, aside / name)
                return True
            return False

        try:
            yield Draft(aside, share)
            for path in (*aside.iterdir(), aside):
                disk.sync(path)
            self._check_owner()
            aside.rename(self._root / folder_name(step))
        except BaseException:
            with contextlib.suppress(OSError):  # the next owner clears what this cannot
                self._check_owner()
                self._clear(step)
            raise
        disk.sync(self._root)

    def delete(self, step: int) -> None:
        self._check_owner()
        folder = self._root / folder_name(step)
        if not folder.is_symlink():  # a link, and what it leads to, is the user's
            folder.rename(self._aside(step))  # so that nobody sees half a checkpoint
            self._clear(step)

    def move(self, step: int, name: str) -> None:
        self._check_owner()
        (self._root / folder_name(step)).rename(self._root / name)
        disk.sync(self._root)

    def write(self, name: str, data: bytes, *, durable: bool) -> None:
        self._check_owner()
        path = self._root / name
        aside = self._root / f".{path.name}.tmp"
        aside.unlink(missing_ok=True)
        aside.write_bytes(data)
        if durable:
            disk.sync(aside)
        aside.replace(path)
        if durable:
            disk.sync(path.parent)

    def _make_folder(self, name: str) -> None:
        disk.make_folder(self._root / name)

    def _require_renaming(self) -> None:
        """Refuses a mounted bucket now, rather than at the first save."""
        before, after = (self._root / f".probe-{uuid.uuid4().hex}" for _ in range(2))
        try:
            before.mkdir()
            (before / "file").touch()  # some can rename a folder only while it is empty
        except OSError:
            pass  # a full disk should not keep anyone from restoring
        else:
            try:
                before.rename(after)
            except OSError as error:
                if error.errno in _NO_RENAME:
                    raise CheckpointError(
                        f"Cannot save into {self}: its file system cannot rename a folder "
                        f"({error.strerror}). If it is a mounted bucket, give its URL instead, "
                        "such as gs://bucket/run or s3://bucket/run."
                    ) from error
        finally:
            for folder in (before, after):
                shutil.rmtree(folder, ignore_errors=True)

    def _aside(self, step: int) -> Path:
        return self._root / f".{folder_name(step)}.tmp"

    def _clear(self, step: int) -> None:
        """Removes a half-written or half-deleted checkpoint, if there is one."""
        aside = self._aside(step)
        if aside.is_symlink() or not aside.is_dir():
            return
        for path in list(aside.iterdir()):
            if manifest.is_ours(path.name):
                path.unlink()
        if any(aside.iterdir()):
            aside.rename(self._root / self.unused_name(step, "pruned"))
        else:
            aside.rmdir()


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=5)
