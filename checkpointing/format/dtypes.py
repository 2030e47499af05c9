"""The types that a stored tensor can have, under TensorFlow's names."""

import functools
import math
from typing import NamedTuple

import ml_dtypes  # noqa: F401 (teaches NumPy the names of bfloat16 and its kin)
import numpy as np

# By their numbers in TensorFlow's DataType.
NAMES = dict(
    enumerate(
        """invalid float32 float64 int32 uint8 int16 int8 string complex64 int64 bool qint8 quint8
        qint32 bfloat16 qint16 quint16 uint16 complex128 float16 resource variant uint32 uint64
        float8_e5m2 float8_e4m3fn float8_e4m3fnuz float8_e4m3b11fnuz float8_e5m2fnuz int4 uint4
        int2 uint2 float4_e2m1fn""".split()  # noqa: SIM905
    )
)
NUMBERS = {name: number for number, name in NAMES.items()}


class Spec(NamedTuple):
    """A stored tensor's shape, and the name of its type."""

    shape: tuple[int, ...]
    dtype: str

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}"

    @property
    def nbytes(self) -> int:
        """Its size; strings count as eight bytes each."""
        return math.prod(self.shape) * to_numpy(self.dtype).itemsize


def spec_of(array: np.ndarray) -> Spec:
    return Spec(array.shape, name_of(array.dtype) or str(array.dtype))


@functools.cache
def to_numpy(name: str) -> np.dtype:
    if name in ("string", "resource", "variant"):
        return np.dtype(object)
    return np.dtype([(name, name[1:])] if name.startswith("q") else name)


@functools.cache
def name_of(dtype: np.dtype) -> str | None:
    """None for text, dates, records and the like, which no tensor can hold."""
    name = "string" if dtype.kind == "O" else dtype.names[0] if dtype.names else dtype.name
    return name if name in NUMBERS and name != "invalid" and to_numpy(name) == dtype else None
