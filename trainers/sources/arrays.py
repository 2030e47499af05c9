"""Arrays in memory or on disk, cut into batches by index."""

import functools
import mmap
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xxhash

from trainers.frameworks import as_tensor, is_a
from trainers.seeding import current_seed, derive_seed
from trainers.watch import digests
from trainers.watch.description import Entry, Parts

_PIECE_BYTES = 2**18
_PIECES_OF_A_FILE = 256


class Arrays:
    """Batches of rows from arrays of equal length. It is the fastest data for a `Trainer`.

    In a run, each epoch has its own order, which depends only on the run's seed and the
    epoch's number. So a resume reads nothing to find its place. A plain `for` loop gives the
    batches of the first epoch, and changes nothing.

    Args:
        arrays: An array, a tensor or a memory map, or a tuple or dict of them. Each batch has the
            same structure and dtypes. Do not change their contents afterwards.
        batch_size: The number of rows in a batch, over all replicas.
        shuffle: Take the rows in a random order.
        drop_remainder: Leave out an epoch's last batch if it is smaller than the others.

    Example:
        >>> import numpy as np
        >>> data = Arrays({"x": np.zeros((10, 3)), "y": np.arange(10)}, 4, shuffle=False)
        >>> len(data), [batch["y"].numpy().tolist() for batch in data]
        (3, [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]])
    """

    def __init__(
        self, arrays: Any, batch_size: int, *, shuffle: bool = True, drop_remainder: bool = False
    ) -> None:
        whole = isinstance(batch_size, numbers.Integral) and not isinstance(batch_size, bool)
        if not whole or batch_size < 1:
            raise ValueError(f"batch_size is {batch_size!r}; give a whole number, 1 or more.")
        self._table = table = Table(arrays)
        if drop_remainder and batch_size > table.rows:
            raise ValueError(
                f"batch_size is {batch_size}, but the arrays have {table.rows} rows, so "
                "drop_remainder=True leaves no batch."
            )
        self._batch_size, self._shuffle = min(int(batch_size), table.rows), bool(shuffle)
        self._used = table.rows - (table.rows % batch_size if drop_remainder else 0)

    def __len__(self) -> int:
        return -(-self._used // self._batch_size)

    def __iter__(self) -> Iterator:
        return Batching(self, current_seed()).batches(0)

    def _described(self) -> Parts:
        """For the description of a run."""
        parts = {"rows": self._table.rows, "batch_size": self._batch_size, "shuffle": self._shuffle}
        parts["drop_remainder"] = self._used < self._table.rows
        return Parts(
            "Arrays", parts | {name: Entry("", x) for name, x in self._table.contents.items()}
        )


class Batching:
    """Says which rows of some `Arrays` make up each batch of a run.

    Attributes:
        size: The number of rows in a full batch.
        full: The number of full batches in an epoch. One smaller batch may follow them.
    """

    def __init__(self, arrays: Arrays, seed: int) -> None:
        self.table, self.size, self.shuffle = arrays._table, arrays._batch_size, arrays._shuffle
        self.length, self.full = len(arrays), arrays._used // self.size
        self._seed = seed
        self._order: tuple[int, np.ndarray] | None = None

    def rows(self, epoch: int, first: int, count: int = 1) -> np.ndarray:
        """The row numbers of `count` batches in a row."""
        start, stop = first * self.size, min((first + count) * self.size, self.table.rows)
        if not self.shuffle:
            return np.arange(start, stop)
        if self._order is None or self._order[0] != epoch:
            self._order = None  # Never two orders in memory.
            order = np.arange(self.table.rows, dtype=np.min_scalar_type(self.table.rows))
            # Unlike `default_rng`, this gives the same numbers in every release of NumPy.
            np.random.RandomState(derive_seed(self._seed, "order", epoch)).shuffle(order)
            self._order = epoch, order
        return self._order[1][start:stop].astype(np.int64)

    def batches(self, epoch: int, first: int = 0) -> Iterator:
        for index in range(first, self.length):
            yield self.table.pack(self.table.read(self.rows(epoch, index)))

    @functools.cached_property
    def spec(self) -> Any:
        import tensorflow as tf

        size = self.size if self.full == self.length else None
        empty = self.table.read(np.arange(1))
        return self.table.pack([tf.TensorSpec([size, *x.shape[1:]], x.dtype) for x in empty])


class Table:
    """A nest of arrays of equal length, as a flat list of columns.

    Attributes:
        columns: Each array, by the way that a program would write it: `arrays[0]["age"]`.
    """

    def __init__(self, arrays: Any) -> None:
        self.columns: dict[str, np.ndarray] = {}
        self._structure = self._collect(arrays, "arrays")
        lengths = {name: len(column) for name, column in self.columns.items()}
        if len(set(lengths.values())) > 1:
            counts = ", ".join(f"{name} has {length}" for name, length in lengths.items())
            raise ValueError(f"The arrays must have the same number of rows, but {counts}.")
        self.rows = max(lengths.values(), default=0)
        if not self.rows:
            raise ValueError("The arrays have no rows.")
        self.row_bytes = max(1, sum(column[:1].nbytes for column in self.columns.values()))
        self.is_mapped = any(map(_is_mapped, self.columns.values()))

    def pack(self, tensors: list) -> Any:
        """One tensor for each column, in the structure that the arrays came in."""
        return _filled(self._structure, dict(zip(self.columns, tensors, strict=True)))

    def read(self, rows: np.ndarray, wanted: np.ndarray | None = None) -> list[Any]:
        """Those rows of each column. With a mask, the others are not read, and are left zero."""
        return [as_tensor(_gather(column, rows, wanted)) for column in self.columns.values()]

    def whole(self) -> list[Any]:
        return [as_tensor(column) for column in self.columns.values()]

    @functools.cached_property
    def digests(self) -> dict[str, str]:
        """A hash of each column."""
        return {name: _digest(column) for name, column in self.columns.items()}

    @functools.cached_property
    def contents(self) -> dict[str, str]:
        """Like `digests`, but a column of paths goes by its files, wherever those lie."""
        return {
            name: digests.of_array(x, files=True)
            if x.dtype.kind in "OSTU"
            else f"#{self.digests[name]}"
            for name, x in self.columns.items()
        }

    def _collect(self, part: Any, name: str) -> Any:
        """Adds the arrays in `part` to the columns. Returns it with their names in their places."""
        if isinstance(part, Mapping):
            return {key: self._collect(item, f"{name}[{key!r}]") for key, item in part.items()}
        if isinstance(part, tuple):
            items = [self._collect(item, f"{name}[{index}]") for index, item in enumerate(part)]
            return type(part)(*items) if hasattr(part, "_fields") else tuple(items)
        if part is None:
            return None
        self.columns[name] = _as_column(part, name)
        return name


def _filled(structure: Any, named: Mapping[str, Any]) -> Any:
    if isinstance(structure, dict):
        return {key: _filled(part, named) for key, part in structure.items()}
    if isinstance(structure, tuple):
        return tuple.__new__(type(structure), [_filled(part, named) for part in structure])
    return named.get(structure)


def _as_column(part: Any, name: str) -> np.ndarray:
    if isinstance(part, list) and part and getattr(part[0], "shape", ()) != ():
        raise TypeError(
            f"{name} is a list of arrays, which could be rows or columns. "
            "Use np.stack for rows, or a tuple for columns."
        )
    if is_a(part, "tensorflow.RaggedTensor", "tensorflow.SparseTensor", "tensorflow.data.Dataset"):
        raise TypeError(f"{name} is a {type(part).__name__}; batch it with tf.data instead.")
    try:
        # A view of a tensor's memory, where `numpy()` would make a copy.
        numeric = is_a(part, "tensorflow.Tensor") and part.dtype.name in np.sctypeDict
        column = np.asarray(memoryview(part) if numeric and part.dtype != "string" else part)
        if isinstance(part, list) and column.dtype == np.float64:
            column = column.astype(np.float32)  # As TensorFlow reads Python's floats.
        is_text = column.dtype.hasobject and column.dtype.kind != "T"
        if column.ndim and is_text and not all(isinstance(x, str | bytes) for x in column.flat):
            raise ValueError("it holds objects other than strings")
        is_number = column.dtype.kind in "biufc" or "float" in column.dtype.name
        if not (is_number or column.dtype.kind in "OSTU"):
            raise ValueError(f"it holds {column.dtype}")
    except (TypeError, ValueError, BufferError) as error:
        raise TypeError(
            f"{name} cannot become a tensor: {error}. Give numbers of one dtype, or strings "
            "with none missing, in rows of one shape."
        ) from None
    if not column.ndim:
        raise TypeError(f"{name} is a {type(part).__name__} without rows; give an array.")
    return column


def _gather(column: np.ndarray, rows: np.ndarray, wanted: np.ndarray | None) -> np.ndarray:
    if wanted is None:
        # `take` is the faster, but it would first copy a whole array that has gaps.
        return column.take(rows, axis=0) if column.flags.c_contiguous else column[rows]
    batch = np.zeros((len(rows), *column.shape[1:]), column.dtype)
    if column.dtype.hasobject:
        batch[:] = ""
    batch[wanted] = column[rows[wanted]]
    return batch


def _is_mapped(array: Any) -> bool:
    while isinstance(array, np.ndarray | memoryview):
        array = array.obj if isinstance(array, memoryview) else array.base
    return isinstance(array, mmap.mmap)


def _digest(column: np.ndarray) -> str:
    """Hashes all of an array in memory, and evenly spread pieces of a large file."""
    digest = xxhash.xxh3_64(repr(column.shape).encode())
    rows = max(1, _PIECE_BYTES // max(1, column[:1].nbytes))
    starts: Any = range(0, len(column), rows)
    if _is_mapped(column) and len(starts) > _PIECES_OF_A_FILE:
        starts = np.linspace(0, len(column) - rows, _PIECES_OF_A_FILE, dtype=np.int64)
    for start in starts:
        piece = column[start : start + rows]
        digest.update(repr(piece.tolist()).encode() if piece.dtype.hasobject else piece.tobytes())
    return digest.hexdigest()
