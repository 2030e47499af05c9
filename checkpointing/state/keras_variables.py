"""Reads and sets Keras's variables on JAX and PyTorch, as `tensorflow` does TensorFlow's."""

import sys
from collections.abc import Sequence

import keras
import numpy as np

from checkpointing.format import dtypes

NAME = "keras"


def unwrap(variable: keras.Variable) -> keras.Variable:
    return variable


def read(variable: keras.Variable) -> list[np.ndarray]:
    """In host memory, since a step overwrites or deletes the tensor that it starts from."""
    if (jax := sys.modules.get("jax")) and isinstance(variable.value, jax.Array):
        return [np.asarray(variable.value)]  # JAX leaves memory alone while NumPy has a view of it.
    return [variable.numpy()]


fetch = read


def assign(variable: keras.Variable, saved: Sequence[np.ndarray]) -> None:
    """`saved` may come from several replicas of a TensorFlow strategy."""
    is_summed = len(saved) > 1 and variable.aggregation == "sum"
    variable.assign(np.array(np.sum(saved, axis=0) if is_summed else saved[0]))


def stored(
    key: str, variable: keras.Variable, values: Sequence[np.ndarray]
) -> dict[str, np.ndarray]:
    return {key: values[0]}


def dtype_of(variable: keras.Variable) -> str:
    return variable.dtype


def misfit(spec: dtypes.Spec, variable: keras.Variable) -> str | None:
    if tuple(variable.shape) != spec.shape:
        return f"saved {spec.shape}, now {variable.shape}"
    return None if spec.dtype == variable.dtype else f"saved as {spec.dtype}, now {variable.dtype}"
