"""Sees each file operation below a folder, and knows what a power cut would leave of that folder.

After a cut, a file has the content that it had when it was last synced, or none. A folder has the
names that it had when it was last synced, or those that it has now.
"""

import os
import shutil
import stat
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

Image = dict[str, bytes | None]
"""The content of each file by its path, and None for each folder."""

_CHANGES = ("os.link", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.truncate")


class Disk:
    """All that `root` holds at first is durable. It watches until the process ends.

    Args:
        before: Is called ahead of each operation, with a phrase for it. It may raise.
    """

    def __init__(self, root: Path, before: Callable[[str], None]) -> None:
        self._root, self._before = root, before
        self._lock, self._is_busy = threading.RLock(), False
        self._synced_names: dict[int, dict[str, int]] = {}  # by inode, as all that follows
        self._synced_bytes: dict[int, bytes] = {}
        self._handles: dict[int, int] = {}  # While a file is open, no other gets its inode.
        for path in (root, *root.rglob("*")):
            self._note_synced(self._pin(path))
        self._fsync, os.fsync = os.fsync, self._sync
        sys.addaudithook(self._audit)

    def images(self) -> Iterator[tuple[str, Image]]:
        """What a kill or a power cut could leave at this moment."""
        top = self._pin(self._root)
        names: dict[int, dict[str, int]] = {}
        paths = {top: "."}
        for inode in (folders := [top]):  # grows while it is read
            names[inode] = self._names(inode)
            below = {child: name for name, child in names[inode].items() if self._is_dir(child)}
            paths |= {child: os.path.join(paths[inode], name) for child, name in below.items()}
            folders += below

        def image(lost: Collection[int], read: Callable[[int], bytes], at: int = top) -> Image:
            is_current = at in names and at not in lost
            files: Image = {}
            for name, inode in (
                names[at] if is_current else self._synced_names.get(at, {})
            ).items():
                files[name] = None if self._is_dir(inode) else read(inode)
                if files[name] is None:
                    files |= {f"{name}/{k}": v for k, v in image(lost, read, inode).items()}
            return files

        def synced(inode: int) -> bytes:
            return self._synced_bytes.get(inode, b"")

        yield "a kill", image((), self._read)
        yield "a power cut that keeps all names", image((), synced)
        yield "a power cut that keeps no new names", image(names, synced)
        for inode, path in paths.items():
            if names[inode] != self._synced_names.get(inode, {}):
                yield f"a power cut that loses the new names in {path}", image([inode], synced)

    def announce(self, operation: str) -> None:
        with self._lock:
            if not self._is_busy:  # Looking at the disk is no operation of the job's.
                try:
                    self._is_busy = True
                    self._before(operation)
                finally:
                    self._is_busy = False

    def _audit(self, event: str, args: tuple) -> None:
        if event in _CHANGES or (event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)):
            path = Path("." if isinstance(args[0], int) else os.fsdecode(args[0]))
            if event in ("os.remove", "os.rmdir") and args[1] != -1:  # as `rmtree` does it
                path = os.readlink(f"/proc/self/fd/{args[1]}") / path
            if path.is_relative_to(self._root):
                self.announce(f"{event} {path.relative_to(self._root)}")

    def _sync(self, descriptor: int) -> None:
        link = Path(f"/proc/self/fd/{descriptor}")
        if not (path := link.readlink()).is_relative_to(self._root):
            return self._fsync(descriptor)
        with self._lock:
            self.announce(f"os.fsync {path.relative_to(self._root)}")
            self._note_synced(self._pin(link))

    def _note_synced(self, inode: int) -> None:
        if self._is_dir(inode):
            self._synced_names[inode] = self._names(inode)
        else:
            self._synced_bytes[inode] = self._read(inode)

    def _pin(self, path: Path | str, folder: int | None = None) -> int:
        handle = os.open(path, os.O_RDONLY, dir_fd=folder)
        if self._handles.setdefault(inode := os.fstat(handle).st_ino, handle) != handle:
            os.close(handle)
        return inode

    def _names(self, inode: int) -> dict[str, int]:
        folder = self._handles[inode]
        while True:
            try:
                return {name: self._pin(name, folder) for name in sorted(os.listdir(folder))}
            except FileNotFoundError:  # Another thread is amid an operation.
                continue

    def _is_dir(self, inode: int) -> bool:
        return stat.S_ISDIR(os.fstat(self._handles[inode]).st_mode)

    def _read(self, inode: int) -> bytes:
        return os.pread(self._handles[inode], os.fstat(self._handles[inode]).st_size, 0)


def lay_out(image: Image, root: Path) -> None:
    """Replaces `root` by a folder that holds an image."""
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir()
    for name, content in image.items():
        if content is None:
            (root / name).mkdir()
        else:
            (root / name).write_bytes(content)
