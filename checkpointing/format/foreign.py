"""Reads the checkpoints that TensorFlow itself wrote."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from checkpointing.errors import CheckpointError, DamagedError
from checkpointing.format import dtypes
from checkpointing.format.bundle import SUFFIX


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
