"""Decodes the scalar events of a block all at once.

Events of one tag differ only in their wall time, their step and the four bytes of their value.
So protobuf parses one of each sort, and NumPy picks those three out of all the others.
"""

import functools
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.types_pb2 import DT_FLOAT

from summaries.records import HEAD, OVERHEAD, Block, gather

_SHORTEST, _LONGEST = 20, 512  # payloads worth a look
_FEWEST = 16  # below this many events, protobuf is quicker
_PROBES = 4
_PROBE = struct.pack("<f", -1.2345678e-20)


class Scalars(NamedTuple):
    records: np.ndarray  # indices into the block
    names: list[str]
    tags: np.ndarray  # indices into `names`
    steps: np.ndarray
    wall_times: np.ndarray
    values: np.ndarray


def find_scalars(block: Block) -> Iterator[Scalars]:
    """Yields events that hold one float32 scalar. Those that it misses are left to protobuf."""
    sizes = np.diff(block.bounds) - OVERHEAD
    records = np.flatnonzero((sizes >= _SHORTEST) & (sizes <= _LONGEST))
    if len(records) < _FEWEST:
        return
    starts = block.bounds[records] + HEAD
    fronts = gather(block.data, starts, _SHORTEST)
    steps, step_sizes = _varints(fronts[:, 10:])
    # Field 1 is the wall time and field 2 the step. The rest starts after them.
    usual = (fronts[:, 0] == 0x09) & (fronts[:, 9] == 0x10) & (step_sizes > 0)
    widths = np.where(usual, sizes[records] - 10 - step_sizes, 0)
    wall_times = fronts[:, 1:9].copy().view("<f8").ravel()
    for width in np.flatnonzero(np.bincount(widths) >= _FEWEST).tolist():
        if width > len(_PROBE):
            group = np.flatnonzero(widths == width)
            rests = gather(block.data, starts[group] + 10 + step_sizes[group], width)
            for rows, names, tags, values in _match(rests):
                chosen = group[rows]
                yield Scalars(
                    records[chosen], names, tags, steps[chosen], wall_times[chosen], values
                )


def _varints(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the varint that each row starts with, and its size: 0 if it does not end."""
    numbers = np.zeros(len(columns), np.uint64)
    sizes = np.zeros(len(columns), np.intp)
    for i, column in enumerate(columns.T):
        going = sizes == 0
        if not going.any():
            break
        numbers |= ((column & 127) * going).astype(np.uint64) << np.uint64(7 * i)
        sizes[going & (column < 128)] = i + 1
    return numbers.view(np.int64), sizes


def _match(rests: np.ndarray) -> Iterator[tuple[np.ndarray, list[str], np.ndarray, np.ndarray]]:
    """Yields rows that are scalars, with their tags and values."""
    rows = np.arange(len(rests))
    for _ in range(_PROBES):
        if len(rows) < _FEWEST:
            return
        column = _value_column(rests[rows[len(rows) // 2]].tobytes())
        if column is None:
            rows = np.delete(rows, len(rows) // 2)
            continue
        probed = rests[rows]
        values = probed[:, column : column + 4].copy().view("<f4").ravel()
        probed[:, column : column + 4] = np.frombuffer(_PROBE, np.uint8)
        keys = probed.view(f"V{probed.shape[1]}").ravel().tolist()
        tags = {key: _probed_tag(key, column) for key in dict.fromkeys(keys)}
        names = [tag for tag in tags.values() if tag is not None]
        numbers = {tag: number for number, tag in enumerate(names)}
        by_key = {key: -1 if tag is None else numbers[tag] for key, tag in tags.items()}
        which = np.fromiter(map(by_key.__getitem__, keys), np.intp, len(keys))
        hit = which >= 0
        yield rows[hit], names, which[hit], values[hit]
        rows = rows[~hit]


def _value_column(rest: bytes) -> int | None:
    """Returns where a scalar event keeps its value: last, or before the tag's metadata."""
    if _scalar(rest) is not None:
        for column in reversed(range(len(rest) - 3)):
            if _probed_tag(rest[:column] + _PROBE + rest[column + 4 :], column) is not None:
                return column
    return None


@functools.lru_cache(maxsize=16384)
def _probed_tag(rest: bytes, column: int) -> str | None:
    """Returns the tag of a scalar event if its value is the probe that was put at `column`."""
    scalar = _scalar(rest)
    return scalar[0] if scalar and scalar[1] == _PROBE and rest.find(_PROBE) == column else None


def _scalar(rest: bytes) -> tuple[str, bytes] | None:
    try:
        event = Event.FromString(rest)
    except DecodeError:
        return None
    if len(event.ListFields()) != 1 or len(event.summary.value) != 1:
        return None
    value = event.summary.value[0]
    tensor = value.tensor
    if value.HasField("simple_value"):
        return value.tag, struct.pack("<f", value.simple_value)
    if value.metadata.plugin_data.plugin_name == "scalars" and tensor.dtype == DT_FLOAT:
        listed = struct.pack(f"<{len(tensor.float_val)}f", *tensor.float_val)
        return value.tag, tensor.tensor_content or listed
    return None
