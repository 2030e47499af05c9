"""The adapter of TensorFlow: the kinds of its classes, and reading and setting its variables."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from checkpointing import tf_private
from checkpointing.format import dtypes, keys
from checkpointing.format.encoding import Tags
from checkpointing.state.frameworks import Kind

NAME, IS_MUTABLE = "tensorflow", False

# The first that matches counts.
_KINDS = {
    Kind.VARIABLE: (tf.Variable,),
    Kind.SEED: (tf.random.Generator,),
    Kind.UNSAVABLE: (
        tf.data.Iterator,
        tf.lookup.experimental.MutableHashTable,
        tf.lookup.experimental.DenseHashTable,
    ),
    Kind.MODULE: (tf_private.AutoTrackable,),
}
_BORROWED_BYTES = 1 << 20  # from this size on, it pays not to copy an array


def kind_of(cls: type) -> Kind | None:
    return next((kind for kind, classes in _KINDS.items() if issubclass(cls, classes)), None)


def unwrap(variable: Any) -> tf.Variable:
    """The tf.Variable behind a Keras variable, or the tf.Variable itself."""
    return variable if isinstance(variable, tf.Variable) else variable.value


def components(variable: Any) -> tuple[tf.Variable, ...]:
    """A variable's copy on each local replica; just itself if it is not replicated."""
    variable = unwrap(variable)
    if isinstance(variable, tf.distribute.DistributedValues):
        return tuple(variable.distribute_strategy.experimental_local_results(variable))
    return (variable,)


# The raw ops go around a strategy's aggregation, and cost a fraction of the methods.


def read(variable: tf.Variable) -> list[tf.Tensor]:
    """Each component's value. It shares the variable's memory until that is next updated."""
    return [
        tf.raw_ops.ReadVariableOp(resource=copy.handle, dtype=copy.dtype)
        for copy in components(variable)
    ]


def fetch(variable: tf.Variable) -> list[np.ndarray]:
    """Like `read`, but in host memory."""
    return list(map(to_host, read(variable)))


def to_host(value: Any) -> np.ndarray:
    """A tensor as an array, which nobody may change. It is a copy only if that is off the host."""
    if isinstance(value, np.ndarray):
        return value
    dtype = dtypes.to_numpy(value.dtype.name)
    array = np.asarray(tf_private.shared_numpy(value), object if dtype.hasobject else None)
    return array.view(dtype) if dtype.names else array


def assign(variable: tf.Variable, saved: Sequence[Any]) -> None:
    """Sets each component from `saved`, which may come from another number of replicas."""
    copies, saved = components(variable), [_to_tensor(value, variable.dtype) for value in saved]
    if len(saved) != len(copies):
        if _is_summed(variable):
            saved = [tf.add_n(saved)] + [tf.zeros_like(saved[0])] * (len(copies) - 1)
        else:
            saved = [saved[0]] * len(copies)
    for copy, value in zip(copies, saved, strict=True):
        tf.raw_ops.AssignVariableOp(resource=copy.handle, value=value)


def stored(key: str, variable: tf.Variable, values: Sequence[Any]) -> dict[str, np.ndarray]:
    """What to store of a variable's components, by key. Replicas that agree are stored once."""
    first, *others = map(to_host, values)
    # Bytes, because NaN differs from itself and -0.0 equals 0.0.
    if others and (_is_summed(variable) or any(x.tobytes() != first.tobytes() for x in others)):
        return {key: first} | {f"{key}{keys.REPLICA}{n}": x for n, x in enumerate(others, start=1)}
    return {key: first}


def dtype_of(variable: tf.Variable) -> str:
    return variable.dtype.name


def misfit(spec: dtypes.Spec, variable: tf.Variable) -> str | None:
    """Why a stored tensor cannot be the value of `variable`, if it cannot."""
    shape = variable.shape  # Comparing tuples first is several times as quick.
    is_equal = shape.rank is not None and tuple(shape) == spec.shape
    if not (is_equal or shape.is_compatible_with(spec.shape)):
        return f"saved {spec.shape}, now {shape}"
    if spec.dtype != variable.dtype.name:
        return f"saved as {spec.dtype}, now {variable.dtype.name}"
    return None


def is_tracing() -> bool:
    return not tf.executing_eagerly()


def is_tensor(value: Any) -> bool:
    return isinstance(value, tf.Tensor)


def is_storable(tensor: Any) -> bool:
    return not tf.is_symbolic_tensor(tensor) and not dtypes.to_numpy(tensor.dtype.name).hasobject


def signature(tensor: Any) -> Hashable:
    return tensor.dtype, tuple(tensor.shape)


def stack(tensors: Sequence[Any]) -> tuple[np.ndarray, Tags]:
    return np.array([to_host(tensor) for tensor in tensors]), {}


def make(array: np.ndarray, tags: Tags, like: Any, in_place: bool) -> Any:
    return tf.constant(array)


def leaves(value: Any) -> None:
    """TensorFlow's containers pass for Python's."""


def _to_tensor(value: Any, dtype: tf.DType) -> Any:
    """`value` in the form in which an op takes it at the least cost."""
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.kind in "iu" and dtype.is_integer:  # another backend's seeds and counts
        value = value.astype(dtype.as_numpy_dtype, copy=False)
    if value.dtype.isbuiltin != 1 or value.dtype.kind not in "fiu":
        return tf.constant(value, dtype)
    if value.nbytes >= _BORROWED_BYTES and value.flags.carray and value.ctypes.data % 64 == 0:
        # TensorFlow copies memory that is not its own before it first writes to it.
        return tf.experimental.dlpack.from_dlpack(value.__dlpack__())
    return value


def _is_summed(variable: tf.Variable) -> bool:
    """Whether the variable's value is the sum of its components, as a metric's is."""
    return (
        variable.aggregation == tf.VariableAggregation.SUM
        and variable.synchronization == tf.VariableSynchronization.ON_READ
    )
