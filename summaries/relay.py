"""Catches `tf.summary` calls, by giving TensorFlow's own writer a temporary folder."""

import atexit
import os
import shutil
import tempfile
import threading
from collections.abc import Callable

from tensorboard.compat.proto.event_pb2 import Event

from summaries.folders import LocalFolder
from summaries.index import parse_events


class Relay:
    def __init__(self, deliver: Callable[[Event], None]) -> None:
        """`deliver` gets each event, when `drain` is called."""
        import tensorflow as tf

        self._deliver = deliver
        self._folder = LocalFolder(tempfile.mkdtemp(prefix="stepkeeper-relay-"))
        self._ends: dict[str, int] = {}  # how far each file has been delivered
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
                for event, end in parse_events(self._folder, name, self._ends.get(name, 0), size):
                    self._ends[name] = end
                    if not event.HasField("file_version"):
                        self._deliver(event)

    def close(self) -> None:
        if os.getpid() != self._pid or self._closed:
            return
        with self._lock:
            self.drain()
            self._closed = True
            self.writer.close()
            shutil.rmtree(self._folder.path, ignore_errors=True)
        atexit.unregister(self.close)
