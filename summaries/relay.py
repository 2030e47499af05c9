"""Catches `tf.summary` calls, by giving TensorFlow's own writer a temporary folder."""

import atexit
import functools
import itertools
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable

from tensorboard.compat.proto.event_pb2 import Event

from summaries import records
from summaries.folders import LocalFolder


class Relay:
    def __init__(self, deliver: Callable[[int, bytes], None]) -> None:
        """`deliver` gets the step and the record of each event, when `drain` is called."""
        import tensorflow as tf

        self._deliver = deliver
        self._folder = LocalFolder(tempfile.mkdtemp(prefix="stepkeeper-relay-"))
        self._offsets: dict[str, int] = {}
        self._lock = threading.RLock()
        self._pid = os.getpid()
        with tf.init_scope(), tf.device("/device:CPU:0"):
            self.writer = tf.summary.create_file_writer(str(self._folder), max_queue=1000)
        self._remove = weakref.finalize(self, _remove, self._folder, self._pid)
        # Exit handlers run last to first: this one has to come before the folder goes.
        atexit.register(self.drain)

    def drain(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            if not self._remove.alive:
                return
            self.writer.flush()
            for name, size in self._folder.event_files().items():
                read = functools.partial(self._folder.read, name)
                for block in records.read_blocks(read, self._offsets.get(name, 0), size, print):
                    for i, (start, end) in enumerate(itertools.pairwise(block.bounds.tolist())):
                        event = Event.FromString(block.payload(i))
                        self._offsets[name] = block.offset + end
                        if not event.HasField("file_version"):
                            self._deliver(event.step, block.data[start:end])

    def close(self) -> None:
        self.drain()
        atexit.unregister(self.drain)
        if os.getpid() == self._pid:
            with self._lock:
                self.writer.close()
                self._remove()


def _remove(folder: LocalFolder, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder.path, ignore_errors=True)
