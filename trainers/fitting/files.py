"""Keeps the files of Keras's callbacks in line with the run.

A callback writes its file at once, and the checkpoint that knows of it comes later or never.
"""

import json
import os

import keras
import tensorflow as tf

from trainers.run.folder import RunFolder

_BEST = "model_checkpoints.json"


def read_csv(logger: keras.callbacks.CSVLogger) -> bytes:
    if not tf.io.gfile.exists(logger.filename):
        return b""
    with tf.io.gfile.GFile(logger.filename, "rb") as file:
        return file.read()


def resume_csv(logger: keras.callbacks.CSVLogger, saved: bytes, next_epoch: int) -> None:
    """Has a CSVLogger go on from the content that its file had at a checkpoint."""
    content = on_disk = read_csv(logger)
    if not logger.append or saved.startswith(on_disk):
        content = saved
    elif on_disk.startswith(saved):  # Other runs may have appended to it too.
        rows = on_disk[len(saved) :].splitlines(keepends=True)
        header = [rows.pop(0)] if not saved else []
        while rows and rows[0].startswith(f"{next_epoch}{logger.sep}".encode()):
            rows, next_epoch = rows[1:], next_epoch + 1
        content = b"".join([saved, *header, *rows])
    if content != on_disk:
        with tf.io.gfile.GFile(logger.filename, "wb") as file:
            file.write(content)
    append, logger.append = logger.append, True
    logger.on_train_begin({})
    logger.append = append


class BestFiles:
    """Notes how good the file of each ModelCheckpoint is, as soon as that is written."""

    def __init__(self, callbacks: list, folder: RunFolder | None) -> None:
        self._folder = folder
        self._savers = {
            f"{callback.monitor} in {os.fspath(callback.filepath)}": callback
            for callback in callbacks
            if folder
            and isinstance(callback, keras.callbacks.ModelCheckpoint)
            and callback.save_best_only
        }
        self._noted: dict[str, float] = {}

    def note(self) -> None:
        best = {k: float(saver.best) for k, saver in self._savers.items() if saver.best is not None}
        if self._folder and best != self._noted:
            self._folder.write(_BEST, json.dumps(best, indent=2).encode())
            self._noted = best

    def resume(self) -> None:
        if self._folder and self._savers:
            self._noted = json.loads(self._folder.read(_BEST) or "{}")
            for key in self._noted.keys() & self._savers.keys():
                self._savers[key].best = self._noted[key]
