"""Short texts that stand for values, and that are the same wherever the project and its data lie.

A path says nothing by itself, since a folder may move. Where it names data, the file's size and
ends stand for it.
"""

import hashlib
import itertools
import math
import os
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from summaries.internal import MASK, mask_secrets
from trainers.watch.code import PATH
from trainers.watch.values import ATOMS, contents

WHOLE_BYTES, WHOLE_ITEMS = 1 << 28, 100_000
"""An array or a list up to this size is read whole. Of a larger one, `SAMPLE` rows are."""

SAMPLE = 1024
_FILES, _FILE_END = 64, 1 << 16
_SHOWN = 24
_IMPORTED = time.monotonic()


def digest(*parts: Any) -> str:
    """Stands for something that is too long to show."""
    return "#" + hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()


def is_path(value: Any) -> bool:
    if not isinstance(value, str):
        return isinstance(value, os.PathLike)
    return bool(PATH.match(value)) or (os.sep in value[:256] and _exists(value))


def of_atom(value: Any, name: str = "", *, files: bool = False) -> str | None:
    """None for a moment in time, which is another in each start.

    Args:
        name: What the program calls the value. A secret's name gives it away.
        files: A path to a file names data.
    """
    value = _plain(value)
    if files and _is_file(value):
        return _of_files([os.fspath(value)])
    if is_path(value):
        return "a path"
    if isinstance(value, str) and mask_secrets(value, name) == MASK:
        return MASK
    if isinstance(value, float) and _is_moment(value):
        return None
    return text if len(text := repr(value)) <= _SHOWN else digest(text)


def is_array(value: Any) -> bool:
    """Whether it is an array, a tensor or a table of any library."""
    return hasattr(type(value), "__array__") and hasattr(value, "shape")


def as_numpy(array: Any) -> np.ndarray:
    """A tensor of any framework, on the host."""
    if hasattr(array, "detach"):  # NumPy lacks some of PyTorch's floats.
        array = array.detach().cpu()
        array = array.float() if array.is_floating_point() and array.itemsize < 4 else array
    return np.asarray(array.numpy() if hasattr(array, "numpy") else array)


def of_array(array: Any, *, files: bool = False) -> str:
    shape = tuple(array.shape)
    itemsize = getattr(getattr(array, "dtype", None), "itemsize", 4)
    if math.prod(shape) * itemsize > WHOLE_BYTES:
        array = array[:: shape[0] // SAMPLE + 1]
    array = as_numpy(array)
    if array.dtype.kind in "OSTU":
        return digest(shape, of_items(array.ravel(), files=files))
    if array.size <= 4 and array.dtype.kind in "biuf":
        return str(array).replace("\n", "")
    data = np.ascontiguousarray(array).reshape(-1).view("B").data
    return digest(shape, array.dtype.name, xxhash.xxh3_64_hexdigest(data))


def of_items(items: Sequence[Any] | np.ndarray, *, files: bool = False) -> str:
    """For many examples: numbers, texts, paths or arrays, or containers of those."""
    count = len(items)
    is_cheap = count <= WHOLE_ITEMS and all(isinstance(x, ATOMS) for x in items[:SAMPLE])
    parts = contents(list(items if is_cheap else items[:: count // SAMPLE + 1]))
    texts = [_plain(x) for x in parts if isinstance(x, str | bytes | os.PathLike)]
    if texts and (is_path(texts[0]) or (files and _is_file(texts[0]))):
        texts = [_of_files([*map(os.fspath, texts)]) if files else len(texts)]
    numbers = [_plain(x) for x in parts if isinstance(x, int | float | np.number)]
    return digest(count, texts, numbers, [of_array(x) for x in parts if is_array(x) and x.shape])


def _plain(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value


def _exists(path: str) -> bool:
    return len(path) < 4096 and os.path.exists(path)


def _is_file(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and os.path.isfile(value)


def _of_files(paths: list[str]) -> str:
    """Their names below the folder that they share, and the size and the ends of some."""
    paths = [path for path in paths if os.sep in path] or paths  # Labels may stand among them.
    ends = zip(min(paths), max(paths), strict=False)
    shared = (
        "".join(a for a, _ in itertools.takewhile(lambda x: x[0] == x[1], ends)).rfind(os.sep) + 1
    )
    names = [path[shared:] for path in paths] if len(paths) > 1 else []
    return digest(names, [_of_file(path) for path in paths[:: len(paths) // _FILES + 1]])


def _of_file(path: str) -> tuple[int, int] | None:
    if not os.path.isfile(path):
        return None
    with open(path, "rb") as file:
        start, size = file.read(_FILE_END), file.seek(0, os.SEEK_END)
        file.seek(max(len(start), size - _FILE_END))
        return size, xxhash.xxh3_64_intdigest(start + file.read())


def _is_moment(value: float) -> bool:
    """Whether a clock may have shown it, since a minute before this module was imported."""
    age = time.monotonic() - _IMPORTED + 60
    is_recent = any(0 <= now - value < age for now in (time.time(), time.monotonic()))
    return is_recent and value > 10 and value != round(value, 3)
