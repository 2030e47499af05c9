"""Turns a user's step into the function that a mode runs."""

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from trainers.engine import ordered_sums
from trainers.errors import TrainingError
from trainers.op_seeds import STEP

MODES = ("eager", "graph", "xla")

Scope = Callable[[], contextlib.AbstractContextManager]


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
