"""Reads tensors that others wrote: TensorFlow's own checkpoints, safetensors and npz files."""

import contextlib
import io
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from checkpointing.errors import CheckpointError, DamagedError
from checkpointing.format import dtypes
from checkpointing.format.bundle import SUFFIX

FLAT_SUFFIXES = (".safetensors", ".npz")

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


class StockReader:
    """A checkpoint that TensorFlow wrote. It may be sliced or compressed, so TensorFlow reads it.

    Args:
        prefix: A path that TensorFlow cannot take for a pattern, as it does `run[1]`.
    """

    def __init__(self, prefix: Path, where: str) -> None:
        import tensorflow as tf

        self._where = where
        with self._reading():
            self._reader = tf.train.load_checkpoint(str(prefix))
            shapes = self._reader.get_variable_to_shape_map()
            types = self._reader.get_variable_to_dtype_map()
        self._names = {name.removesuffix(SUFFIX): name for name in sorted(shapes)}
        self.specs = {
            key: dtypes.Spec(tuple(shapes[name]), types[name].name)
            for key, name in self._names.items()
        }
        self._prefix = prefix

    def read(self, keys: Iterable[str], *, verify_rest: bool = False) -> dict[str, np.ndarray]:
        import tensorflow as tf

        wanted, arrays = list(keys), {}
        for key in self.specs if verify_rest else wanted:
            with self._reading(), tf.device("CPU:0"):
                (tensor,) = tf.raw_ops.RestoreV2(
                    prefix=str(self._prefix),
                    tensor_names=[self._names[key]],
                    shape_and_slices=[""],
                    dtypes=[self.specs[key].dtype],
                )
                if tensor.dtype == tf.variant:  # such as an iterator's state, which NumPy lacks
                    tensor = tf.io.serialize_tensor(tensor)
            if not verify_rest or key in wanted:
                arrays[key] = np.asarray(tensor.numpy(), dtypes.to_numpy(self.specs[key].dtype))
        return arrays

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        from tensorflow import errors

        try:
            yield
        except (errors.DataLossError, errors.OutOfRangeError, errors.NotFoundError) as error:
            why = "a file is missing or cut, or does not match its checksum"
            raise DamagedError(f"{self._where} is damaged: {why}.") from error
        except errors.OpError as error:
            raise CheckpointError(f"{self._where} cannot be read: {error.message}") from error


class FlatReader:
    """A safetensors or npz file, which is read whole."""

    def __init__(self, path: Path, where: str) -> None:
        try:
            self._arrays = _read_npz(path) if path.suffix == ".npz" else _read_safetensors(path)
        except (OSError, CheckpointError):
            raise
        except Exception as error:  # each layer of either format has errors of its own
            raise DamagedError(
                f"{where} is damaged, or is no {path.suffix} file of plain arrays: {error}"
            ) from error
        self.specs = {key: dtypes.spec_of(array) for key, array in self._arrays.items()}

    def read(self, keys: Iterable[str], *, verify_rest: bool = False) -> dict[str, np.ndarray]:
        return {key: self._arrays[key].copy() for key in keys}


def serialize(suffix: str, arrays: Mapping[str, np.ndarray]) -> bytes:
    """The contents of a safetensors or npz file."""
    if text := [key for key, array in arrays.items() if array.dtype.hasobject]:
        raise CheckpointError(
            f"{text[0]} holds strings, which a {suffix} file cannot. Name the weights to export "
            "with only=[...] (--only)."
        )
    if suffix == ".safetensors":
        try:
            return safetensors.numpy.save(dict(arrays))
        except safetensors.SafetensorError as error:
            raise CheckpointError(f"safetensors cannot hold these weights: {error}") from error
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for key, array in arrays.items():
            if array.dtype.isbuiltin == 2:  # one of ml_dtypes
                array = array.view([(array.dtype.name, f"u{array.itemsize}")])
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    return file.getvalue()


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


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    # The library's NumPy side lacks the 8-bit floats.
    arrays = {}
    for key, tensor in safetensors.deserialize(path.read_bytes()):
        code = tensor["dtype"]
        if code not in _SAFETENSORS_TYPES:
            raise CheckpointError(
                f"{key} has the type {code}, which Stepkeeper cannot read.",
                "Save it in a type of 8 bits or more.",
            )
        dtype = _SAFETENSORS_TYPES[code]
        arrays[key] = np.frombuffer(tensor["data"], dtype).reshape(tensor["shape"])
    return dict(sorted(arrays.items()))
