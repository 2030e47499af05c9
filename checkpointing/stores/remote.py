"""Checkpoints behind an fsspec URL. Uploading the manifest, last of all, commits one."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from checkpointing.errors import LockedError
from checkpointing.format import manifest
from checkpointing.stores.base import POINTER, Draft, Store, folder_name, step_of

_REQUEST_BYTES = 32 << 20


class RemoteStore(Store):
    def names(self) -> list[str]:
        return list(self._list())

    def steps(self) -> list[int]:
        return self._committed(self._list())

    def read_into(self, name: str, offset: int, buffer: np.ndarray) -> None:
        for start in range(0, len(buffer), _REQUEST_BYTES):
            piece, at = buffer[start : start + _REQUEST_BYTES], offset + start
            data = self.read(name, at, at + len(piece))
            piece[: len(data)], piece[len(data) :] = np.frombuffer(data, np.uint8), 0

    @contextlib.contextmanager
    def committing(self, step: int) -> Iterator[Draft]:
        folder = folder_name(step)

        def share(source: str, name: str) -> bool:
            return self._share(source, f"{folder}/{name}")

        def upload(name: str) -> None:
            self._check_owner()
            self._folder.upload(f"{folder}/{name}", Path(local, name))

        with tempfile.TemporaryDirectory(prefix="stepkeeper-") as local:
            yield Draft(Path(local), share, sync=lambda path: None)
            self.each(upload, set(os.listdir(local)) - {manifest.NAME})
            self._check_owner()
            data = Path(local, manifest.NAME).read_bytes()
            if not self._folder.publish_if(f"{folder}/{manifest.NAME}", data, version=None):
                raise LockedError(
                    f"Another job has saved step {step} in {self}.", "Give each its own folder."
                )

    def delete(self, step: int, suffix: str = "") -> None:
        self._check_owner()
        for file in self._own_files(folder := folder_name(step) + suffix):
            self._folder.remove(f"{folder}/{file}")
        self._folder.tidy(folder)

    def move(self, folder: str, name: str) -> None:
        self._check_owner()
        files = reversed(self._own_files(folder))
        self._folder.move({f"{folder}/{file}": f"{name}/{file}" for file in files})
        self._folder.tidy(folder)

    def _clear_leftovers(self) -> None:
        listing = self._list()
        for step in set(map(step_of, listing)).difference(self._committed(listing)):
            if step is not None:
                self.delete(step)

        def is_ours(path: str) -> bool:
            folder, _, name = path.partition("/")
            return step_of(folder) is not None and manifest.is_ours(name)

        self._folder.abort_uploads(is_ours)

    def _own_files(self, folder: str) -> list[str]:
        """The manifest comes first, so that nobody sees half a checkpoint while they go."""
        files = filter(manifest.is_ours, self._folder.below(folder).walk())
        return sorted(files, key=lambda file: file != manifest.NAME)

    def _list(self) -> dict[str, list[str]]:
        """Each name at the top, with the files below it."""
        listing: dict[str, list[str]] = {}
        for path in self._folder.walk():
            name, _, rest = path.partition("/")
            listing.setdefault(name, []).append(rest)
        return listing

    def _committed(self, listing: dict[str, list[str]]) -> list[int]:
        folders = {step: name for name in listing if (step := step_of(name)) is not None}
        steps = {step for step, name in folders.items() if manifest.NAME in listing[name]}
        if len(steps) < len(folders) and POINTER in listing:
            # The pointer names only what was committed. If that has no manifest now, it is
            # damaged, and no leftover to be cleared.
            named = self.read(POINTER)
            steps.update(step for step, name in folders.items() if f'"{name}/'.encode() in named)
        return sorted(steps)
