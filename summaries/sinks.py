"""Puts a stream's records into files: one growing file on a disk, closed segments at a URL.

`write(stream, offset, data)` may be called again after it failed or was interrupted, with the
same offset and at least the same data. Nothing is then stored twice.
"""

import io
import itertools
from collections.abc import Callable

from summaries import records, rewind
from summaries.folders import LocalFolder, RemoteFolder
from summaries.history import Stream, file_name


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
        return lambda: self._folder.sync(names) if names else None

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()

    def _open(self, stream: Stream) -> io.FileIO:
        self._name = file_name(stream, after=max(self._folder.event_files(), default=""))
        self._folder.remove_old_drafts()
        # A rewind counts whole or not at all, even if the power fails.
        opening = rewind.opening(self._folder, stream, self._end)
        self._folder.publish(self._name, opening, durable=stream.rewinds)
        file = self._folder.open_to_append(self._name)
        self._shift, self._file = file.tell() - self._end, file
        return file


class SegmentSink:
    def __init__(self, folder: RemoteFolder) -> None:
        self._folder = folder
        self._name = ""
        self._stream: Stream | None = None
        self._end = 0
        self._unsent: tuple[bytes, int] | None = None  # a segment, and where in the stream it ends

    def write(self, stream: Stream, offset: int, data: bytes) -> None:
        # An upload that failed may have arrived after all: send the same bytes to the same name.
        self._send()
        if stream is not self._stream:
            self._name = max(self._folder.event_files(), default="")
            self._stream, self._end = stream, offset
        if new := data[self._end - offset :]:
            parts = itertools.chain(rewind.opening(self._folder, stream, self._end), [new])
            segment = b"".join(parts)
            self._name = file_name(stream, after=self._name)
            self._unsent = segment, offset + len(data)
            self._send()

    def committer(self) -> Callable[[], None]:
        return lambda: None  # what is uploaded is durable

    def close(self) -> None:
        pass

    def _send(self) -> None:
        if self._unsent:
            self._folder.publish(self._name, [self._unsent[0]])
            self._end, self._unsent = self._unsent[1], None
