"""Converts the values of any framework to NumPy, and NumPy to and from `TensorProto`."""

import math
from typing import Any

import numpy as np
from tensorboard.compat.proto import types_pb2
from tensorboard.compat.proto.tensor_pb2 import TensorProto

# Each dtype's code, and the field that lists its values where `tensor_content` is not used.
_DTYPES = {
    "bool": (types_pb2.DT_BOOL, "bool_val"),
    "int8": (types_pb2.DT_INT8, "int_val"),
    "int16": (types_pb2.DT_INT16, "int_val"),
    "int32": (types_pb2.DT_INT32, "int_val"),
    "int64": (types_pb2.DT_INT64, "int64_val"),
    "uint8": (types_pb2.DT_UINT8, "int_val"),
    "uint16": (types_pb2.DT_UINT16, "int_val"),
    "uint32": (types_pb2.DT_UINT32, "uint32_val"),
    "uint64": (types_pb2.DT_UINT64, "uint64_val"),
    "bfloat16": (types_pb2.DT_BFLOAT16, "half_val"),
    "float16": (types_pb2.DT_HALF, "half_val"),
    "float32": (types_pb2.DT_FLOAT, "float_val"),
    "float64": (types_pb2.DT_DOUBLE, "double_val"),
    "complex64": (types_pb2.DT_COMPLEX64, "scomplex_val"),
    "complex128": (types_pb2.DT_COMPLEX128, "dcomplex_val"),
}
_MOST_IMPLIED = 1 << 26
_BY_CODE = {code: (name, field) for name, (code, field) in _DTYPES.items()}


def to_array(value: Any) -> np.ndarray:
    """Returns a Python, NumPy, TensorFlow, Keras, PyTorch or JAX value as an array on the host."""
    if hasattr(value, "detach"):  # PyTorch
        value = value.detach().cpu()
        if value.is_floating_point() and value.element_size() < 4:
            value = value.float()
        return value.numpy()
    if hasattr(value, "dense_shape"):  # the sparse gradient of a lookup, or a sparse tensor
        import tensorflow as tf

        sparse = isinstance(value, tf.SparseTensor)
        value = tf.sparse.to_dense(value) if sparse else tf.convert_to_tensor(value)
    if hasattr(value, "numpy") and getattr(value, "ndim", 0) == 0:
        value = value.numpy()  # `asarray` fails on TensorFlow's bfloat16 scalars
    if isinstance(value, str | bytes):
        return np.array(value, object)  # NumPy's own strings lose trailing zeros
    if isinstance(value, list | tuple) and value and hasattr(value[0], "numpy"):
        value = [to_array(item) for item in value]
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"expected an array, got a {type(value).__name__}: {error}") from None
    return np.array(value, object) if array.dtype.kind in "SU" else array


def to_numbers(value: Any) -> np.ndarray:
    """Returns `value` as an array of one of NumPy's own boolean, integer or float types."""
    array = to_array(value)
    if array.dtype.kind in "biuf" and array.dtype.isbuiltin != 2:
        return array
    if array.dtype.kind != "c" and np.can_cast(array.dtype, np.float32):  # bfloat16 and its kin
        return array.astype(np.float32)
    if array.dtype == object and all(hasattr(item, "__float__") for item in array.flat):
        return array.astype(np.float64)  # fractions, decimals, very large integers
    raise ValueError(f"expected real numbers, got {describe(value)}")


def describe(value: Any) -> str:
    if hasattr(value, "shape") and hasattr(value, "dtype") and len(value.shape):
        return f"{getattr(value.dtype, 'name', value.dtype)} of shape {tuple(value.shape)}"
    return f"{type(value).__name__} {value!r:.60}"


def to_proto(array: np.ndarray) -> TensorProto:
    shape = {"dim": [{"size": size} for size in array.shape]}
    if array.dtype == object and all(isinstance(item, str | bytes) for item in array.flat):
        strings = [s.encode(errors="replace") if isinstance(s, str) else s for s in array.flat]
        return TensorProto(dtype=types_pb2.DT_STRING, tensor_shape=shape, string_val=strings)
    if array.dtype.name not in _DTYPES:
        raise ValueError(f"expected numbers or strings, got {describe(array[()])}")
    if array.dtype.byteorder == ">":
        array = array.astype(array.dtype.newbyteorder("<"))
    code = _DTYPES[array.dtype.name][0]
    return TensorProto(dtype=code, tensor_shape=shape, tensor_content=array.tobytes())


def from_proto(proto: TensorProto) -> np.ndarray:
    shape = [dim.size for dim in proto.tensor_shape.dim]
    if proto.dtype == types_pb2.DT_STRING:
        flat = np.array(list(proto.string_val) or [b""], object)
    elif proto.dtype not in _BY_CODE:
        raise ValueError(f"Tensors of type {proto.dtype} cannot be read; use read_events.")
    else:
        name, field = _BY_CODE[proto.dtype]
        if name == "bfloat16":
            import ml_dtypes  # noqa: F401 (teaches NumPy the name)
        if proto.tensor_content:
            return np.frombuffer(proto.tensor_content, name).reshape(shape).copy()
        listed = {"half_val": "u2", "scomplex_val": "f4", "dcomplex_val": "f8"}.get(field, name)
        flat = np.array(getattr(proto, field), listed).view(name)
        flat = flat if flat.size else np.zeros(1, name)
    # The last listed value stands for all that follow, so a few bytes can claim any size.
    size = math.prod(shape)
    if size - flat.size > _MOST_IMPLIED:
        raise ValueError(
            f"A tensor of {flat.size} values claims the shape {shape}; use read_events."
        )
    return np.pad(flat[:size], (0, max(size - flat.size, 0)), "edge").reshape(shape)


def is_real(proto: TensorProto) -> bool:
    return proto.dtype in _BY_CODE and "complex" not in _BY_CODE[proto.dtype][0]
