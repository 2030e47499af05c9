"""`state.index`: which data file holds each tensor, where, and with what checksum.

It is TensorFlow's own format, a LevelDB table from names to `BundleEntryProto` messages. Writing
it here lets a checkpoint point into a file that an earlier one wrote, and needs no TensorFlow.
"""

import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError

from checkpointing.errors import DamagedError
from checkpointing.format import dtypes

_SCHEMA = """
name: "bundle.proto" syntax: "proto3"
message_type { name: "Dim" field { name: "size" number: 1 type: TYPE_INT64 } }
message_type {
  name: "Shape" field { name: "dim" number: 2 type_name: "Dim" label: LABEL_REPEATED }
}
message_type {
  name: "Entry"
  field { name: "dtype" number: 1 type: TYPE_INT32 }
  field { name: "shape" number: 2 type_name: "Shape" }
  field { name: "shard" number: 3 type: TYPE_INT32 }
  field { name: "offset" number: 4 type: TYPE_INT64 }
  field { name: "size" number: 5 type: TYPE_INT64 }
  field { name: "crc" number: 6 type: TYPE_FIXED32 }
}
"""
_pool = descriptor_pool.DescriptorPool()
_pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
_Message = message_factory.GetMessageClass(_pool.FindMessageTypeByName("Entry"))

_BLOCK_ROWS = 64
_MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
_FOOTER_BYTES = 48

Row = tuple[bytes, bytes]


class Entry(NamedTuple):
    """Where one tensor lies. `crc` is its masked CRC32C."""

    spec: dtypes.Spec
    shard: int
    offset: int
    size: int
    crc: int


def serialize(entries: Mapping[str, Entry], shards: int) -> bytes:
    header = b"\x08" + varint(shards) + b"\x1a\x02\x08\x01"  # num_shards, and version 1
    rows = [(b"", header), *sorted((name.encode(), _pack(e)) for name, e in entries.items())]
    table = bytearray()

    def add_block(rows: Sequence[Row]) -> bytes:
        block, starts = bytearray(), []
        for key, value in rows:
            starts.append(len(block))
            block += b"\0" + varint(len(key)) + varint(len(value)) + key + value
        starts = starts or [0]
        block += struct.pack(f"<{len(starts) + 1}I", *starts, len(starts))
        handle = varint(len(table)) + varint(len(block))
        block += b"\0"  # not compressed
        table.extend(block + struct.pack("<I", mask(google_crc32c.value(bytes(block)))))
        return handle

    blocks = [rows[start : start + _BLOCK_ROWS] for start in range(0, len(rows), _BLOCK_ROWS)]
    handles = [(block[-1][0], add_block(block)) for block in blocks]
    footer = add_block([]) + add_block(handles)
    return bytes(table) + footer.ljust(_FOOTER_BYTES - len(_MAGIC), b"\0") + _MAGIC


def parse(table: bytes, sizes: Sequence[int], where: str) -> dict[str, Entry]:
    """Reads an index, and checks that each tensor lies within data files of these sizes."""
    try:
        *_, at = read_varints(table, len(table) - _FOOTER_BYTES, 2)
        entries = {
            name.decode(): _unpack(value)
            for _, handle in _rows(table, table[at:])
            for name, value in _rows(table, handle)
            if name
        }
        if all(_fits(entry, sizes) for entry in entries.values()):
            return entries
    except (DecodeError, LookupError, OverflowError, TypeError, ValueError, struct.error):
        pass
    raise DamagedError(f"{where} is damaged: its index does not describe its data files.")


def _fits(entry: Entry, sizes: Sequence[int]) -> bool:
    (shape, dtype), shard, offset, size, _ = entry
    is_sized = math.prod(shape) <= size if dtype == "string" else entry.spec.nbytes == size
    return is_sized and min(shard, offset, *shape) >= 0 and offset + size <= sizes[shard]


def mask(crc: int) -> int:
    """A checksum as LevelDB stores it."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def read_varints(data: bytes, at: int, count: int) -> list[int]:
    """`count` numbers from position `at`, followed by the position after them."""
    numbers = []
    for _ in range(count):
        number = shift = 0
        while data[at] > 127:
            number, shift, at = number | (data[at] & 127) << shift, shift + 7, at + 1
        numbers.append(number | data[at] << shift)
        at += 1
    return [*numbers, at]


def _rows(table: bytes, handle: bytes) -> Iterator[Row]:
    at, size, _ = read_varints(handle, 0, 2)
    (restarts,) = struct.unpack_from("<I", table, at + size - 4)
    end, key = at + size - 4 * (restarts + 1), b""
    while at < end:
        shared, own, length, at = read_varints(table, at, 3)
        key = key[:shared] + table[at : at + own]
        yield key, table[at + own : at + own + length]
        at += own + length


def _pack(entry: Entry) -> bytes:
    (shape, dtype), shard, offset, size, crc = entry
    dims = {"dim": [{"size": length} for length in shape]}
    return _Message(
        dtype=dtypes.NUMBERS[dtype], shape=dims, shard=shard, offset=offset, size=size, crc=crc
    ).SerializeToString()


def _unpack(value: bytes) -> Entry:
    message = _Message.FromString(value)
    spec = dtypes.Spec(tuple(dim.size for dim in message.shape.dim), dtypes.NAMES[message.dtype])
    return Entry(spec, message.shard, message.offset, message.size, message.crc)
