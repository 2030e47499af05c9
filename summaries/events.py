"""Turns summaries into the records of an event file."""

import functools
import math
import struct
import time
from collections.abc import Iterable
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary

from summaries.records import frame

_wall_time_then_step = struct.Struct("<BdB").pack
_float32 = struct.Struct("<f").pack


def record(step: int = 0, wall_time: float | None = None, **fields: Any) -> bytes:
    """Returns the record of an `Event` with these fields, by default dated now."""
    wall_time = time.time() if wall_time is None else wall_time
    return frame(Event(wall_time=wall_time, step=step, **fields).SerializeToString())


def summary_record(
    values: Iterable[Summary.Value], step: int, wall_time: float | None = None
) -> bytes:
    return record(step, wall_time, summary={"value": values})


def bytes_field(number: int, content: bytes) -> bytes:
    """Returns a protobuf field, which can be added to any serialized message."""
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def scalar_record(tag: str, value: float, step: int) -> bytes:
    """Does what `summary_record` does for one `simple_value`, several times faster."""
    try:
        number = _float32(value)
    except OverflowError:
        number = _float32(math.copysign(math.inf, value))
    start = _wall_time_then_step(0x09, time.time(), 0x10)
    return frame(start + _varint(step) + _up_to_value(tag) + number)


@functools.lru_cache(maxsize=16384)
def _up_to_value(tag: str) -> bytes:
    """Returns an event's `summary` field without its last four bytes, which hold the number."""
    return Event(summary={"value": [{"tag": tag, "simple_value": 0}]}).SerializeToString()[:-4]


def _varint(number: int) -> bytes:
    if 0 <= number < 1 << 14:
        return _SHORT[number]
    number &= (1 << 64) - 1
    return _CONTINUED[number & 0x3FFF] + _varint(number >> 14)


# Fourteen bits at a time: as the end of a varint, and with more to follow.
_SHORT = [bytes((n & 127 | 128, n >> 7) if n > 127 else (n,)) for n in range(1 << 14)]
_CONTINUED = [bytes((n & 127 | 128, n >> 7 | 128)) for n in range(1 << 14)]
