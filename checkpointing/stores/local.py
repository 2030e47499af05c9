"""Checkpoints in a local folder. Renaming a synced folder commits one."""

import contextlib
import errno
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from checkpointing.errors import CheckpointError
from checkpointing.format import manifest
from checkpointing.stores.base import Draft, Store, folder_name, step_of

# What gcsfuse, Mountpoint and their kin answer when they are asked to rename a folder.
_NO_RENAME = (errno.ENOSYS, errno.EOPNOTSUPP, errno.EMFILE, errno.EPERM, errno.EXDEV, errno.EINVAL)


class LocalStore(Store):
    @property
    def _root(self) -> Path:
        return Path(self._folder.address)

    def names(self) -> list[str]:
        try:
            return os.listdir(self._root)
        except FileNotFoundError:
            return []
        except NotADirectoryError:
            raise NotADirectoryError(f"{self} is a file, not a folder of checkpoints.") from None

    def steps(self) -> list[int]:
        return sorted(step for name in self.names() if (step := step_of(name)) is not None)

    def read_into(self, name: str, offset: int, buffer: np.ndarray) -> None:
        with (self._root / name).open("rb") as file:
            file.seek(offset)
            buffer[file.readinto(buffer.data) :] = 0

    def acquire(self) -> None:
        self._folder.make()
        self._require_renaming()
        super().acquire()

    @contextlib.contextmanager
    def committing(self, step: int) -> Iterator[Draft]:
        self._check_owner()
        aside = self._aside(step)
        self._clear(step)
        aside.mkdir()

        def share(source: str, name: str) -> bool:
            return self._share(source, f"{aside.name}/{name}")

        try:
            yield Draft(aside, share, self._folder.sync)
            self._folder.sync(*aside.iterdir(), aside)
            self._check_owner()
            self._folder.move({aside.name: folder_name(step)})
        except BaseException:
            with contextlib.suppress(OSError):  # the next owner clears what this cannot
                self._check_owner()
                self._clear(step)
            raise
        self._folder.sync("")

    def delete(self, step: int, suffix: str = "") -> None:
        self._check_owner()
        folder = self._root / (folder_name(step) + suffix)
        if not folder.is_symlink():  # a link, and what it leads to, is the user's
            folder.rename(self._aside(step))  # so that nobody sees half a checkpoint
            self._clear(step)

    def move(self, folder: str, name: str) -> None:
        self._check_owner()
        self._folder.move({folder: name})
        self._folder.sync("")

    def _clear_leftovers(self) -> None:
        self._folder.tidy()
        for name in self.names():
            if match := re.fullmatch(r"\.step-([0-9]+)\.tmp", name):
                self._clear(int(match[1]))
            elif re.fullmatch(r"\.probe-[0-9a-f]{32}", name):
                shutil.rmtree(self._root / name, ignore_errors=True)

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
                        f"({error.strerror}).",
                        "If it is a mounted bucket, give its URL instead, such as s3://bucket/run.",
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
        self._folder.tidy(aside.name)
        for path in list(aside.iterdir()):
            if manifest.is_ours(path.name):
                path.unlink()
        if any(aside.iterdir()):
            aside.rename(self._root / self.unused_name(step, "pruned"))
        else:
            aside.rmdir()
