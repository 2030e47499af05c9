"""Turns a user's step into the function that a mode runs."""

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from trainers.engine import ordered_sums
from trainers.engine.engine import Scope
from trainers.errors import TrainingError
from trainers.op_seeds import STEP
from trainers.results import not_a_scalar, result_keys

MODES = ("eager", "graph", "xla")


def as_unary(step: Callable) -> Callable:
    """A step may take no parameter if it needs no data, or one for each part of a batch."""
    parameters = inspect.signature(step).parameters.values()
    names = [x.name for x in parameters if x.default is x.empty and x.kind < x.VAR_POSITIONAL]
    if not parameters:
        return lambda batch: step()
    return step if len(names) < 2 else lambda batch: step(*_parts(batch, names))


def _parts(batch: Any, names: list[str]) -> Sequence:
    if isinstance(batch, Mapping) and batch.keys() >= set(names):
        return [batch[name] for name in names]
    if not isinstance(batch, tuple | list) or len(batch) < len(names):
        raise TrainingError(
            f"The step takes {', '.join(names)}, but a batch does not have those parts.",
            "Give data whose batches are tuples, or let the step take the batch as one parameter.",
        )
    return batch


def compile_step(step: Callable, mode: str, tracing: Scope = contextlib.nullcontext) -> Callable:
    """`step` as the mode runs it. Each trace of it happens inside `tracing()`."""
    if mode not in MODES:
        raise ValueError(f"mode is {mode!r}; use one of {', '.join(MODES)}.")
    if mode == "eager":
        return step
    return tf.function(_Traced(step, tracing), jit_compile=mode == "xla")


class _Traced:
    """An object, as TensorFlow counts retracings by code, which all closures would share."""

    __name__ = STEP

    def __init__(self, step: Callable, tracing: Scope) -> None:
        self._step, self._tracing = step, tracing

    def __call__(self, batch: Any) -> Any:
        with ordered_sums.while_tracing(), self._tracing():
            return self._step(batch)


def as_tensors(results: Any, source: str) -> dict[str, tf.Tensor]:
    """Checks what `source` returned, and makes each value a float64 scalar tensor."""
    tensors = {}
    for key in result_keys(results, source):
        value = results[key]
        try:
            tensor = tf.convert_to_tensor(value)
        except (TypeError, ValueError):
            raise not_a_scalar(source, key, f"a {type(value).__name__}") from None
        real = tensor.dtype.is_floating or tensor.dtype.is_integer or tensor.dtype.is_bool
        if not real or not tensor.shape.is_compatible_with([1] * (tensor.shape.rank or 0)):
            raise not_a_scalar(source, key, f"{tensor.dtype.name} of shape {tensor.shape}")
        if tensor.shape.rank != 0:
            tensor = tf.reshape(tensor, [])
        tensors[key] = tf.cast(tensor, tf.float64)
    return tensors
