"""Puts a stream's records into files: one growing file on a disk, segments at a URL.

`write(stream, offset, data)` may be called again after it failed or was interrupted, with the
same offset and at least the same data. Nothing is then stored twice.
"""

import io
import os
import warnings
from collections.abc import Callable

from summaries import records, rewind
from summaries.folders import Folder, LocalFolder
from summaries.history import Stream, file_name
from summaries.index import DamageWarning

SEGMENT_BYTES = 8 << 20


def open_sink(folder: Folder) -> "FileSink | SegmentSink":
    return FileSink(folder) if isinstance(folder, LocalFolder) else SegmentSink(folder)


class FileSink:
    def __init__(self, folder: LocalFolder) -> None:
        self._folder = folder
        self._file: io.FileIO | None = None
        self._unsynced: set[str] = set()
        self._name = ""
        self._stream: Stream | None = None
        self._end = 0  # how much of the stream is stored
        self._shift = 0  # from an offset in the stream to one in the file

    def write(self, stream: Stream, offset: int, data: bytes) -> None:
        if stream is not self._stream:
            self.close()
            self._stream, self._end = stream, offset
        if self._file and not os.access(self._file.name, os.F_OK):
            self.close()
            warnings.warn(
                f"The event file {self._name} in {self._folder} was deleted or moved, and its "
                "points with it. Logging goes on in a new file.",
                DamageWarning,
                stacklevel=2,
            )
        data = data[self._end - offset :]
        start = self._end
        file = self._file or self._open(stream)
        try:
            self._unsynced.add(self._name)
            written = file.write(data)
            while written < len(data):
                written += file.write(data[written:])
            self._end = start + written
        except BaseException:
            # TensorBoard reads nothing behind a torn record, so the rest goes to a new file.
            self._end = start + records.whole_prefix(data[: file.tell() - self._shift - start])
            self.close()
            raise

    def committer(self) -> Callable[[], None]:
        """Returns a function that makes all writes so far durable, and can run beside new ones."""
        names, self._unsynced = self._unsynced, set()
        return lambda: self._folder.sync(*names, "") if names else None

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()

    def _open(self, stream: Stream) -> io.FileIO:
        sizes = self._folder.event_files()
        self._name = file_name(stream, after=max(sizes, default=""))
        self._folder.tidy(older_than_secs=3600)  # no writer can still be at those
        # A rewind counts whole or not at all, even if the power fails.
        opening = rewind.opening(self._folder, sizes, stream, self._end)
        self._folder.publish(self._name, [opening], durable=stream.sets_limits)
        file = self._folder.open_for_append(self._name)
        self._shift, self._file = file.tell() - self._end, file
        return file


class SegmentSink:
    """An object cannot be appended to, so the open segment is uploaded whole until it is full.

    Each upload starts with the bytes of the one before. So to readers the object simply grows,
    and it does not matter whether an upload that failed has arrived after all.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._name = ""
        self._stream: Stream | None = None
        self._end = 0  # how much of the stream is stored
        self._segment = b""  # empty if none is open

    def write(self, stream: Stream, offset: int, data: bytes) -> None:
        if stream is not self._stream:
            self._stream, self._end, self._segment = stream, offset, b""
        if not (new := data[self._end - offset :]) and data:
            return
        if not self._segment:
            sizes = self._folder.event_files()
            self._name = file_name(stream, after=max(sizes, default=""))
            self._segment = rewind.opening(self._folder, sizes, stream, self._end)
        grown = self._segment + new
        self._folder.publish(self._name, [grown])
        self._end, self._segment = offset + len(data), grown if len(grown) < SEGMENT_BYTES else b""

    def committer(self) -> Callable[[], None]:
        return lambda: None  # what is uploaded is durable

    def close(self) -> None:
        self._stream, self._segment = None, b""
