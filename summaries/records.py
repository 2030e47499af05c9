"""The TFRecord container: length, checksum of the length, payload, checksum of the payload."""

import functools
import re
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from google_crc32c import value as crc32c
from numpy.lib.stride_tricks import sliding_window_view

Read: TypeAlias = Callable[[int, int], bytes]  # the bytes of a file from one offset to another

HEAD = 12
OVERHEAD = 16
BLOCK = 1 << 20
MOST_BYTES = 512 << 20  # of a payload

_uint32 = struct.Struct("<I").pack
# Where a record may start: a 64-bit length between 1 and 4 GiB, then a checksum.
_POSSIBLE_HEAD = re.compile(rb"(?=(?!\0{4}).{4}\0{4}(?!\0{4}).{4})", re.DOTALL)


class Block(NamedTuple):
    """Consecutive records whose checksums hold."""

    offset: int  # of `data` in the file
    data: bytes
    bounds: np.ndarray  # record i is data[bounds[i] : bounds[i + 1]]

    def payload(self, i: int) -> bytes:
        return self.data[self.bounds[i] + HEAD : self.bounds[i + 1] - 4]


def frame(payload: bytes) -> bytes:
    """Returns the record that holds `payload`."""
    if len(payload) > MOST_BYTES:
        raise ValueError(
            f"An event of {len(payload) >> 20} MiB is over the limit of {MOST_BYTES >> 20} MiB; "
            "log less in one call."
        )
    return _head(len(payload)) + payload + _uint32(_mask(crc32c(payload)))


def whole_prefix(data: bytes) -> int:
    """Returns how many bytes at the start of `data` are whole records."""
    return _split(data)[0][-1]


def read_blocks(
    read: Read, offset: int, size: int, on_damage: Callable[[int, str], None]
) -> Iterator[Block]:
    """Yields the sound records from `offset` on, about a megabyte at a time.

    An unfinished last record ends the file. Other damage is passed over, after a call to
    `on_damage` with its offset and the cause, if that is known.
    """
    wanted = BLOCK
    while size - offset >= OVERHEAD:
        data = read(offset, min(offset + wanted, size))
        block, count = _sound_prefix(offset, data)
        if len(block.bounds) > 1:
            yield block
            offset += int(block.bounds[-1])
            wanted = BLOCK
        elif not count and (length := _record_size(data[:HEAD])):
            if offset + length > size or length <= wanted:
                return
            if length - OVERHEAD <= MOST_BYTES:
                wanted = length
            else:
                on_damage(offset, f"the record is over the limit of {MOST_BYTES >> 20} MiB")
                offset += length
        else:
            resume = _next_head(read, offset + 1, size)
            # A power cut can leave zeros where the last records were to go.
            if resume < size or data.strip(b"\0"):
                on_damage(offset, "")
            offset = resume


def gather(data: bytes, starts: np.ndarray, width: int) -> np.ndarray:
    """Returns a new matrix with the `width` bytes at each of `starts`."""
    return sliding_window_view(np.frombuffer(data, np.uint8), width)[starts]


def _mask(crc: Any) -> Any:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@functools.lru_cache(maxsize=1024)
def _head(length: int) -> bytes:
    packed = length.to_bytes(8, "little")
    return packed + _uint32(_mask(crc32c(packed)))


def _record_size(head: bytes) -> int:
    """Returns the size of the record that starts with `head`, or 0 if its checksum fails."""
    length = int.from_bytes(head[:8], "little")
    return length + OVERHEAD if head == _head(length) else 0


def _split(data: bytes) -> tuple[list[int], list[bytes]]:
    """Returns the bounds and payloads of records, up to the first that is cut or has no head."""
    bounds, payloads = [0], []
    sizes: dict[bytes, int] = {}
    start, limit = 0, len(data)
    while True:
        body = start + HEAD
        try:
            start += sizes[data[start:body]]
        except KeyError:
            if not (size := _record_size(data[start:body])):
                break
            sizes[data[start:body]] = size
            start += size
        if start > limit:
            break
        bounds.append(start)
        payloads.append(data[body : start - 4])
    return bounds, payloads


def _sound_prefix(offset: int, data: bytes) -> tuple[Block, int]:
    """Returns the records before the first bad one, and how many whole records there were."""
    ends, payloads = _split(data)
    bounds = np.array(ends)
    if payloads:
        computed = _mask(np.fromiter(map(crc32c, payloads), np.uint32, len(payloads)))
        stored = gather(data, bounds[1:] - 4, 4).view("<u4").ravel()
        if (bad := np.flatnonzero(computed != stored)).size:
            bounds = bounds[: bad[0] + 1]
    return Block(offset, data, bounds), len(payloads)


def _next_head(read: Read, offset: int, size: int) -> int:
    for start in range(offset, size, BLOCK):
        data = read(start, min(start + BLOCK + HEAD, size))
        for match in _POSSIBLE_HEAD.finditer(data):
            if _record_size(data[match.start() : match.start() + HEAD]):
                return start + match.start()
    return size
