"""Reads and writes files that are only a list of tensors: safetensors and npz."""

import io
import json
import weakref
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors

from checkpointing.errors import CheckpointError, DamagedError
from checkpointing.format import bundle, dtypes
from checkpointing.format.dtypes import Spec

SUFFIXES = (".safetensors", ".npz")

_SAFETENSORS_TYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_SAFETENSORS_CODES = {name: code for code, name in _SAFETENSORS_TYPES.items()}


class Reader:
    """An npz file is read whole, and a safetensors file as its tensors are asked for."""

    def __init__(self, path: Path, where: str) -> None:
        self._where = where
        self._arrays: dict[str, np.ndarray] = {}
        self._offsets: dict[str, int] = {}
        self.specs: dict[str, Spec] = {}
        try:
            if path.suffix == ".npz":
                self._arrays = _read_npz(path)
                self.specs = {key: dtypes.spec_of(array) for key, array in self._arrays.items()}
            else:
                self._open_safetensors(path)
        except (OSError, CheckpointError):
            raise
        except Exception as error:  # each layer of either format has errors of its own
            raise DamagedError(
                f"{where} is damaged, or is no {path.suffix} file of plain arrays: {error}"
            ) from error

    def read(self, keys: Iterable[str], *, verify_rest: bool = False) -> dict[str, np.ndarray]:
        return {k: self._read(k) if k in self._offsets else self._arrays[k].copy() for k in keys}

    def _open_safetensors(self, path: Path) -> None:
        # The library checks the header against the file. Its NumPy side lacks the 8-bit floats.
        self._file = path.open("rb")  # It stays readable when the path is replaced or removed.
        weakref.finalize(self, self._file.close)
        with safetensors.safe_open(path, "numpy") as checked:
            names = sorted(checked.keys())
        size = int.from_bytes(self._file.read(8), "little")
        header = json.loads(self._file.read(size))
        for key in names:
            if (code := header[key]["dtype"]) not in _SAFETENSORS_TYPES:
                raise CheckpointError(
                    f"{key} has the type {code}, which Stepkeeper cannot read.",
                    "Save it in a type of 8 bits or more.",
                )
            self.specs[key] = Spec(tuple(header[key]["shape"]), _SAFETENSORS_TYPES[code])
            self._offsets[key] = 8 + size + header[key]["data_offsets"][0]

    def _read(self, key: str) -> np.ndarray:
        spec = self.specs[key]
        buffer = bundle.aligned(spec.nbytes)
        self._file.seek(self._offsets[key])
        if self._file.readinto(buffer.data) < spec.nbytes:
            raise DamagedError(f"{self._where} was cut short while it was being read.")
        return buffer.view(dtypes.to_numpy(spec.dtype)).reshape(spec.shape)


def serialize(
    suffix: str, specs: Mapping[str, Spec], take: Callable[[str], np.ndarray]
) -> Iterator[bytes]:
    """The parts of a file. It calls `take` for one tensor at a time, as the parts are asked for."""
    if text := [key for key, spec in specs.items() if dtypes.to_numpy(spec.dtype).hasobject]:
        raise CheckpointError(
            f"{text[0]} holds strings, which a {suffix} file cannot. Name the weights to export "
            "with only=[...] (--only)."
        )
    if suffix == ".npz":
        return _npz_parts(specs, take)
    if odd := [key for key, spec in specs.items() if spec.dtype not in _SAFETENSORS_CODES]:
        raise CheckpointError(
            f"safetensors cannot hold these weights: {odd[0]} is {specs[odd[0]].dtype}.",
            "Export to an .npz file.",
        )
    return _safetensors_parts(specs, take)


def aligned_order(specs: Mapping[str, Spec]) -> list[str]:
    """The keys with the widest types first, so that no tensor starts amid one of its numbers."""
    return sorted(specs, key=lambda key: -dtypes.to_numpy(specs[key].dtype).itemsize)


def _safetensors_parts(
    specs: Mapping[str, Spec], take: Callable[[str], np.ndarray]
) -> Iterator[bytes]:
    header, end = {}, 0
    for key in aligned_order(specs):
        (shape, dtype), start, end = specs[key], end, end + specs[key].nbytes
        code = _SAFETENSORS_CODES[dtype]
        header[key] = {"dtype": code, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for key in header:
        yield take(key).tobytes()


class _Parts(io.RawIOBase):
    """A file that cannot seek, and keeps what is written to it."""

    def __init__(self) -> None:
        self.written: list[bytes] = []

    def write(self, data: Any) -> int:
        self.written.append(bytes(data))
        return len(self.written[-1])


def _npz_parts(specs: Mapping[str, Spec], take: Callable[[str], np.ndarray]) -> Iterator[bytes]:
    with zipfile.ZipFile(file := _Parts(), "w") as archive:
        for key in aligned_order(specs):
            array = take(key)
            if array.dtype.isbuiltin == 2:  # one of ml_dtypes
                array = array.view([(array.dtype.name, f"u{array.itemsize}")])
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
            yield from file.written
            file.written.clear()
    yield from file.written


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    """NumPy's format has no name for bfloat16 and its kin, so we give it to a record's field."""
    with np.load(path, allow_pickle=False) as archive:
        arrays = dict(archive)
    for key, array in arrays.items():
        if (names := array.dtype.names) and len(names) == 1 and hasattr(ml_dtypes, names[0]):
            arrays[key] = array.view(dtypes.to_numpy(names[0]))
        elif not array.dtype.isnative:
            arrays[key] = array.astype(array.dtype.newbyteorder("="))
    return arrays
