"""Writes and reads tensors in TensorFlow's checkpoint format, with its own kernels.

A bundle is PREFIX.index and one or more PREFIX.data-*. The index holds a CRC32C of each tensor,
which TensorFlow checks as it reads.
"""

import contextlib
import math
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import tensorflow as tf

from checkpointing.errors import CheckpointError, DamagedError, describe
from checkpointing.stores.disk import sync

SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"
OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"

# Shards let the disk take one part while the next is being checksummed.
_SHARD_BYTES = 32 << 20
# TensorFlow needs several KiB for each of an op's tensors, and keeps most of that with its kernel.
_SHARD_TENSORS = 500
_THREADS = 4
_WRITERS = 2  # each takes a core from training, and TensorFlow gives it a buffer of 8 MiB


class Spec(NamedTuple):
    """A stored tensor's shape and type."""

    shape: tuple[int, ...]
    dtype: tf.DType

    def __str__(self) -> str:
        return f"{self.dtype.name} {self.shape}"

    @property
    def nbytes(self) -> int:
        """Its size; strings count as eight bytes each."""
        return math.prod(self.shape) * (self.dtype.size or 8)


def write(prefix: Path, tensors: Mapping[str, tf.Tensor], graph: bytes) -> None:
    """Writes a bundle. The caller must sync its files, though large ones get a head start."""
    named = {key + SUFFIX: tensor for key, tensor in tensors.items()}
    with tf.device("CPU:0"):
        named[OBJECT_GRAPH] = tf.constant(graph)
    sizes = {name: Spec(t.shape, t.dtype).nbytes for name, t in named.items()}
    groups = shards(sizes)

    def write_shard(path: str, names: list[str]) -> Path:
        with tf.device("CPU:0"):
            tf.raw_ops.SaveV2(
                prefix=path,
                tensor_names=names,
                shape_and_slices=[""] * len(names),
                tensors=[named[name] for name in names],
            )
        return Path(f"{path}.data-00000-of-00001")

    with _literal(prefix) as path:
        if len(groups) == 1:
            write_shard(path, groups[0])
            return
        paths = [f"{path}.shard-{number}" for number in range(len(groups))]
        count = _WRITERS if sum(sizes.values()) > _SHARD_BYTES else 1
        writers = ThreadPoolExecutor(count, initializer=_give_way)
        with writers, ThreadPoolExecutor(_THREADS) as syncers:
            list(syncers.map(sync, writers.map(write_shard, paths, groups)))
        with tf.device("CPU:0"):
            tf.raw_ops.MergeV2Checkpoints(
                checkpoint_prefixes=paths, destination_prefix=path, delete_old_dirs=False
            )


class Reader:
    """One bundle, ours or stock. Keys are its tensors' names without `SUFFIX`.

    Attributes:
        specs: each tensor's shape and type, by key.
    """

    def __init__(self, prefix: Path, where: str) -> None:
        self._prefix = prefix
        self._where = where
        with self._reading() as path:
            reader = tf.train.load_checkpoint(path)
            shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
        self._names = {name.removesuffix(SUFFIX): name for name in sorted(shapes)}
        self._specs = {
            key: Spec(tuple(shapes[name]), dtypes[name]) for key, name in self._names.items()
        }
        self.has_object_graph = OBJECT_GRAPH in self._specs
        self.specs = {key: spec for key, spec in self._specs.items() if key != OBJECT_GRAPH}

    def read(self, keys: Iterable[str], *, verify_rest: bool = False) -> dict[str, tf.Tensor]:
        """Reads `keys`. With `verify_rest`, the other tensors are checked too, and dropped."""
        wanted = set(keys)
        sizes = {k: spec.nbytes for k, spec in self._specs.items() if verify_rest or k in wanted}
        tensors: dict[str, tf.Tensor] = {}

        def read_shard(shard: list[str]) -> None:
            with tf.device("CPU:0"):
                found = tf.raw_ops.RestoreV2(
                    prefix=path,
                    tensor_names=[self._names[key] for key in shard],
                    shape_and_slices=[""] * len(shard),
                    dtypes=[self._specs[key].dtype for key in shard],
                )
            tensors.update({k: t for k, t in zip(shard, found, strict=True) if k in wanted})

        with self._reading() as path, ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(read_shard, shards(sizes)))
        return tensors

    @contextlib.contextmanager
    def _reading(self) -> Iterator[str]:
        """Tells damage, after which an older checkpoint is tried, from other failures."""
        errors = tf.errors
        try:
            with _literal(self._prefix) as path:
                yield path
        except (errors.DataLossError, errors.OutOfRangeError, errors.NotFoundError) as error:
            why = describe(error).rstrip(".")
            if "Checksum does not match" in why:
                why = "a tensor does not match its checksum"
            raise DamagedError(f"{self._where} is damaged: {why}.") from error
        except errors.OpError as error:
            raise CheckpointError(f"{self._where} cannot be read: {describe(error)}") from error


def shards(sizes: Mapping[str, int]) -> list[list[str]]:
    """Groups names, in their order, so that each group has a handy size and length."""
    groups: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if room <= 0 or len(groups[-1]) == _SHARD_TENSORS:
            groups.append([])
            room = _SHARD_BYTES
        groups[-1].append(name)
        room -= size
    return groups


def _give_way() -> None:
    """Lowers this thread's priority, so that it gets a quarter of a core that training wants."""
    if sys.platform == "linux":  # elsewhere, all threads share one priority
        with contextlib.suppress(OSError):
            os.nice(5)


@contextlib.contextmanager
def _literal(prefix: Path) -> Iterator[str]:
    """A name for `prefix` that TensorFlow cannot take for a pattern, as it does `run[1]`."""
    if re.fullmatch(r"[\w ./:=,+@~-]*", prefix.as_posix(), re.ASCII):
        yield str(prefix)
        return
    with tempfile.TemporaryDirectory() as plain:
        folder = Path(plain, "folder")
        folder.symlink_to(prefix.parent.absolute(), target_is_directory=True)
        if not re.search(r"[][*?\\]", prefix.name):
            yield str(folder / prefix.name)
            return
        for name in os.listdir(folder):  # a stock checkpoint with an odd name of its own
            if name.startswith(prefix.name + "."):
                Path(plain, "bundle" + name.removeprefix(prefix.name)).symlink_to(folder / name)
        yield str(Path(plain, "bundle"))
