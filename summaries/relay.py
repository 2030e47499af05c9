"""Catches `tf.summary` calls, by giving TensorFlow's own writer a temporary folder."""

import atexit
import functools
import itertools
import os
import shutil
import tempfile
import threading
from collections.abc import Callable

from tensorboard.compat.proto.event_pb2 import Event

from summaries import records
from summaries.folders import LocalFolder
from summaries.index import warn_of_damage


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
        self._closed = False
        atexit.register(self.close)

    def drain(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._lock:
            if self._closed:
                return
            self.writer.flush()
            for name, size in self._folder.event_files().items():
                read = functools.partial(self._folder.read, name)
                report = functools.partial(warn_of_damage, f"{self._folder}/{name}")
                for block in records.read_blocks(read, self._offsets.get(name, 0), size, report):
                    for i, (start, end) in enumerate(itertools.pairwise(block.bounds.tolist())):
                        event = Event.FromString(block.payload(i))
                        self._offsets[name] = block.offset + end
                        if not event.HasField("file_version"):
                            self._deliver(event.step, block.data[start:end])

    def close(self) -> None:
        if os.getpid() != self._pid or self._closed:
            return
        with self._lock:
            self.drain()
            self._closed = True
            self.writer.close()
            shutil.rmtree(self._folder.path, ignore_errors=True)
        atexit.unregister(self.close)
