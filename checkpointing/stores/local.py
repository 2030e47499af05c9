"""Checkpoints in a local folder. Renaming a synced folder commits one."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from checkpointing.format import manifest
from checkpointing.stores import disk
from checkpointing.stores.base import Store, folder_name, step_of


class LocalStore(Store):
    def __init__(self, path: Path) -> None:
        self._name = str(path)
        self._root = path.absolute()  # the program may change its directory later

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

    def fetch(self, folder: str, files: Iterable[str], version: str = "") -> Path:
        return self._root / folder

    def acquire(self) -> None:
        disk.make_folder(self._root)
        self._lock = disk.Lock(self._root, str(self))
        for name in self.names():
            if match := re.fullmatch(r"\.step-([0-9]+)\.tmp", name):
                self._clear(int(match[1]))

    def release(self) -> None:
        self._lock.release()

    @contextlib.contextmanager
    def committing(self, step: int) -> Iterator[Path]:
        aside = self._aside(step)
        self._clear(step)
        aside.mkdir()
        try:
            yield aside
            for path in (*aside.iterdir(), aside):
                disk.sync(path)
            aside.rename(self._root / folder_name(step))
        except BaseException:
            with contextlib.suppress(OSError):  # the next owner clears what this cannot
                self._clear(step)
            raise
        disk.sync(self._root)

    def delete(self, step: int) -> None:
        folder = self._root / folder_name(step)
        if not folder.is_symlink():  # a link, and what it leads to, is the user's
            folder.rename(self._aside(step))  # so that nobody sees half a checkpoint
            self._clear(step)

    def move(self, step: int, name: str) -> None:
        (self._root / folder_name(step)).rename(self._root / name)
        disk.sync(self._root)

    def write(self, name: str, data: bytes, *, durable: bool) -> None:
        path = self._root / name
        aside = self._root / f".{path.name}.tmp"
        aside.unlink(missing_ok=True)
        aside.write_bytes(data)
        if durable:
            disk.sync(aside)
        aside.replace(path)
        if durable:
            disk.sync(path.parent)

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
