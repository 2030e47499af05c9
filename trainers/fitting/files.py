"""Keeps the files of Keras's callbacks in line with the run.

A callback writes its file at once, and the checkpoint that knows of it comes later or never.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np

from summaries import open_folder
from trainers.fitting import keras_internals
from trainers.fitting.callback_state import hooks_of
from trainers.run.folder import RunFolder
from trainers.watch.places import find

_NEW = "new_files.json"


def read(path: Any) -> bytes:
    """Empty if there is no such file."""
    folder, name = _split(os.fspath(path))
    with contextlib.suppress(FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return folder.read(name)
    return b""


def _split(path: str) -> tuple[Any, str]:
    folder, name = os.path.split(path if "://" in path else os.path.realpath(path))
    return open_folder(folder), name


def _write(path: str, content: bytes) -> None:
    """In one step, and durably."""
    folder, name = _split(path)
    folder.publish(name, [content])


def resume_csv(logger: keras.callbacks.CSVLogger, saved: bytes, next_epoch: int) -> None:
    """Has a CSVLogger go on from the content that its file had at a checkpoint."""
    content = on_disk = read(logger.filename)
    if not logger.append or saved.startswith(on_disk):
        content = saved
    elif on_disk.startswith(saved):  # Other runs may have appended to it too.
        rows = on_disk[len(saved) :].splitlines(keepends=True)
        header = [rows.pop(0)] if not saved else []
        while rows and rows[0].startswith(f"{next_epoch}{logger.sep}".encode()):
            rows, next_epoch = rows[1:], next_epoch + 1
        content = b"".join([saved, *header, *rows])
    if content != on_disk:
        _write(os.fspath(logger.filename), content)
    append, logger.append = logger.append, True
    logger.on_train_begin({})
    logger.append = append


class ModelFiles:
    """The files to which callbacks save a model. A checkpoint holds their content.

    Of files whose names differ only in numbers, such as the epoch's, it holds the latest. The run's
    `new_files.json` lists those that did not exist before, since a restart may have to remove them.
    """

    def __init__(self, callbacks: list[keras.callbacks.Callback], folder: RunFolder | None) -> None:
        self._callbacks, self._folder = callbacks, folder
        self._latest: dict[str, str] = {}  # By the name without its numbers.
        self._written: set[str] = set()
        self._new: list[str] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Surrounds the training."""
        with (
            keras_internals.around_saves(self._saving) if self._folder else contextlib.nullcontext()
        ):
            yield

    @contextlib.contextmanager
    def _saving(self, path: str) -> Iterator[None]:
        assert self._folder
        folder, name = _split(path)
        if not folder.exists(name) and path not in self._new:
            self._new.append(path)
            self._folder.write(_NEW, json.dumps(self._new).encode())
        yield
        self._latest[re.sub(r"[\d.]+", "", path)] = path
        self._written.add(path)
        for synced in (path, os.path.dirname(path) or ".") if os.path.isfile(path) else ():
            os.fsync(descriptor := os.open(synced, os.O_RDONLY))
            os.close(descriptor)

    def state_dict(self) -> dict[str, Any]:
        contents = {path: np.frombuffer(read(path), np.uint8) for path in self._latest.values()}
        return {"contents": contents, "written": sorted(self._written), "latest": self._latest}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Puts the files as they were at a checkpoint or, given `{}`, before the run."""
        if not self._folder:
            return
        self._written, self._latest = {*saved.get("written", ())}, {}
        with contextlib.suppress(TypeError, ValueError):
            self._new = list(map(str, json.loads(self._folder.read(_NEW) or "[]")))
        for path in self._new:
            if path not in self._written and self._is_named(path) and os.path.isfile(path):
                os.remove(path)
        for kind, old in saved.get("latest", {}).items():
            if (place := self._place_for(old)) and (content := saved["contents"][old].tobytes()):
                self._latest[kind] = place
                if read(place) != content:
                    _write(place, content)

    def _place_for(self, path: str) -> str | None:
        """The project may have moved, and a ModelCheckpoint's file with it."""
        savers = (x for x in self._callbacks if isinstance(x, keras.callbacks.ModelCheckpoint))
        paths = [os.fspath(saver.filepath) for saver in savers]
        moved = [x for x in paths if os.path.basename(x) == os.path.basename(path)]
        if len(moved) == 1 and not self._is_named(path):
            return moved[0]
        return path if self._is_named(path) else None

    def _is_named(self, path: str) -> bool:
        """A run may be someone else's, so it may touch only what the callbacks could write too."""
        values = [x.get() for callback in self._callbacks for x in find(*hooks_of(callback))]
        values += [getattr(callback, "filepath", None) for callback in self._callbacks]
        texts = [os.fspath(x).partition("{")[0] for x in values if isinstance(x, str | os.PathLike)]
        below = [path.removeprefix(text) for text in texts if text[1:] and path.startswith(text)]
        below += [path] * (not os.path.isabs(path) and "://" not in path)
        return path.endswith((".keras", ".h5")) and any(".." not in x.split("/") for x in below)
