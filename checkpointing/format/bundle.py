"""Writes and reads the data files of a tensor bundle, which is TensorFlow's checkpoint format.

A data file is its tensors' bytes, one after another. The index says where each lies.
"""

import contextlib
import itertools
import math
import os
import struct
import sys
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, Protocol

import google_crc32c
import numpy as np
import xxhash

from checkpointing.errors import DamagedError
from checkpointing.format import dtypes, index
from checkpointing.format.index import Entry
from checkpointing.format.manifest import BUNDLE

SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"
OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"

# Shards let the disk take one part while the next is being checksummed.
_SHARD_BYTES = 32 << 20
_WRITERS = 2  # each takes a core from training
_SYNCERS = 4
_CRC_BYTES = 4 << 20  # google_crc32c holds the GIL, so it gets a piece at a time
_SPAN_BYTES = 1 << 20  # smaller tensors are read together with their neighbours
_HEAD_BYTES = 4096
_ALIGNMENT = 64  # what TensorFlow needs to use an array's memory as it is


class Fingerprint(NamedTuple):
    """Hashes of a tensor's first bytes, which show most changes at once, and of all of them."""

    head: bytes
    whole: bytes


class Deferred(NamedTuple):
    """A tensor that is made only when it is written, so that few are in memory at a time."""

    spec: dtypes.Spec
    make: Callable[[], np.ndarray]


class Blob:
    """A tensor's bytes as a data file holds them. Each checksum is computed once, if at all."""

    def __init__(self, tensor: np.ndarray | Deferred) -> None:
        self._tensor, self._checked = tensor, list[np.ndarray]()
        self._data: np.ndarray | None = None
        self.spec = tensor.spec if isinstance(tensor, Deferred) else dtypes.spec_of(tensor)
        self.size = len(self.data) if self.spec.dtype == "string" else self.spec.nbytes
        # Not `cached_property`: in Python 3.11 all objects share its lock, so threads take turns.
        self._crc: int | None = None
        self._fingerprint: Fingerprint | None = None

    @property
    def data(self) -> np.ndarray:
        if self._data is None:
            array = self._tensor.make() if isinstance(self._tensor, Deferred) else self._tensor
            if array.dtype.hasobject:
                strings = array.ravel().tolist()
                lengths = np.array([len(string) for string in strings], "<u4")
                body = struct.pack("<I", _crc([lengths])) + b"".join(strings)
                prefix = b"".join(map(index.varint, lengths.tolist()))
                self._data = np.frombuffer(prefix + body, np.uint8)
                self._checked = [lengths, self._data[len(prefix) :]]
            else:
                self._data = array.ravel().view(np.uint8)
        return self._data

    @property
    def crc(self) -> int:
        if self._crc is None:
            self._crc = _crc(self._checked or [self.data])
        return self._crc

    @property
    def fingerprint(self) -> Fingerprint:
        if self._fingerprint is None:
            self._fingerprint = Fingerprint(self._head(), xxhash.xxh3_128_digest(self.data.data))
        return self._fingerprint

    def matches(self, fingerprint: Fingerprint) -> bool:
        return self._head() == fingerprint.head and self.fingerprint == fingerprint

    def _head(self) -> bytes:
        return xxhash.xxh3_64_digest(self.data.data[:_HEAD_BYTES])


class Written(NamedTuple):
    """A data file's tensors, by name, and the fingerprints of those that are known."""

    entries: dict[str, Entry]
    fingerprints: dict[str, Fingerprint]


def tensor_name(key: str) -> str:
    return key if key == OBJECT_GRAPH else key + SUFFIX


def data_name(shard: int, count: int) -> str:
    return f"{BUNDLE}.data-{shard:05d}-of-{count:05d}"


def shards(sizes: Mapping[str, int], handy: int | None = None) -> list[list[str]]:
    """Groups names, in their order, so that each group has a handy size."""
    groups: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if room <= 0:
            groups.append([])
            room = handy or _SHARD_BYTES
        groups[-1].append(name)
        room -= size
    return groups


def write(
    folder: Path,
    blobs: dict[str, Blob],
    groups: Mapping[int, list[str]],
    count: int,
    sync: Callable[[Path], None],
) -> dict[int, Written]:
    """Writes some of `count` data files, and takes each tensor out of `blobs` once it is written.

    Args:
        groups: For the number of each file to write, the names of its tensors.
        sync: Gives the disk a head start on a finished file.
    """

    def write_shard(shard: int) -> Written:
        path, written, offset = folder / data_name(shard, count), Written({}, {}), 0
        with path.open("xb", buffering=_SPAN_BYTES) as file:
            for name in groups[shard]:
                blob = blobs.pop(name)
                written.entries[name] = Entry(blob.spec, shard, offset, len(blob.data), blob.crc)
                if len(blob.data) >= _HEAD_BYTES:
                    written.fingerprints[name] = blob.fingerprint
                offset += file.write(blob.data.data)
        if len(groups) > 1:
            syncs.append(syncers.submit(sync, path))
        return written

    syncs: list = []
    writers = ThreadPoolExecutor(_WRITERS, initializer=_give_way)
    with ThreadPoolExecutor(_SYNCERS) as syncers, writers:
        written = list(
            writers.map(write_shard, groups) if len(groups) > 1 else map(write_shard, groups)
        )
    for done in syncs:
        done.result()
    return dict(zip(groups, written, strict=True))


class Files(Protocol):
    """What a reader needs of a store."""

    def read_into(self, name: str, offset: int, buffer: np.ndarray) -> None: ...

    def each(self, work: Callable, items: Iterable) -> list: ...


class Reader:
    """The tensors of one of our checkpoints. Keys are their names without `SUFFIX`.

    Args:
        sizes: Those of the data files in `files`, by their names and in their order.
    """

    def __init__(self, files: Files, sizes: dict[str, int], table: bytes, where: str) -> None:
        self._files, self._paths, self._where = files, list(sizes), where
        entries = index.parse(table, list(sizes.values()), where)
        self._entries = {n.removesuffix(SUFFIX): entry for n, entry in entries.items()}
        self.specs = {key: entry.spec for key, entry in self._entries.items()}

    def read(self, keys: Iterable[str], *, verify_rest: bool = False) -> dict[str, np.ndarray]:
        """Reads `keys`. With `verify_rest`, the other tensors are checked too, and dropped."""
        wanted = {key: self._entries[key] for key in keys}
        arrays: dict[str, np.ndarray] = {}

        def read_span(span: list[tuple[str, Entry]]) -> None:
            first, last = span[0][1], span[-1][1]
            buffer = aligned(last.offset + last.size - first.offset)
            self._files.read_into(self._paths[first.shard], first.offset, buffer)
            for key, entry in span:
                data = buffer[entry.offset - first.offset :][: entry.size]
                array = self._decode(data.copy() if len(span) > 1 else data, entry)
                if key in wanted:
                    arrays[key] = array

        self._files.each(read_span, _spans(self._entries if verify_rest else wanted))
        return arrays

    def _decode(self, data: np.ndarray, entry: Entry) -> np.ndarray:
        shape, dtype = entry.spec
        if dtype != "string":
            if _crc([data]) == entry.crc:
                return data.view(dtypes.to_numpy(dtype)).reshape(shape)
        else:
            with contextlib.suppress(IndexError, OverflowError):  # damaged lengths
                *lengths, start = index.read_varints(raw := data.tobytes(), 0, math.prod(shape))
                if _crc([np.array(lengths, "<u4"), data[start:]]) == entry.crc:
                    ends = itertools.accumulate(lengths, initial=start + 4)
                    strings = [raw[a:b] for a, b in itertools.pairwise(ends)]
                    return np.array(strings, object).reshape(shape)
        raise DamagedError(f"{self._where} is damaged: a tensor does not match its checksum.")


def _spans(entries: Mapping[str, Entry]) -> list[list[tuple[str, Entry]]]:
    """Groups small tensors that lie close together, so that one request reads them."""
    spans: list[list[tuple[str, Entry]]] = []
    for key, entry in sorted(entries.items(), key=lambda item: item[1][1:]):
        first = spans[-1][0][1] if spans else entry._replace(shard=-1)
        if first.shard != entry.shard or entry.offset + entry.size - first.offset > _SPAN_BYTES:
            spans.append([])
        spans[-1].append((key, entry))
    return spans


def aligned(size: int) -> np.ndarray:
    """Memory that TensorFlow can take over without a copy."""
    spare = np.empty(size + _ALIGNMENT, np.uint8)
    return spare[-spare.ctypes.data % _ALIGNMENT :][:size]


def _crc(arrays: Iterable[np.ndarray]) -> int:
    crc = 0
    for array in arrays:
        for start in range(0, len(array), _CRC_BYTES):
            crc = google_crc32c.extend(crc, array[start : start + _CRC_BYTES])
    return index.mask(crc)


def _give_way() -> None:
    """Lowers this thread's priority, so that it gets a quarter of a core that training wants."""
    if sys.platform == "linux":  # elsewhere, all threads share one priority
        with contextlib.suppress(OSError):
            os.nice(5)
