"""Turns a user's step into the function that a mode runs."""

import contextlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from trainers.engine import ordered_sums
from trainers.op_seeds import STEP

MODES = ("eager", "graph", "xla")

Scope = Callable[[], contextlib.AbstractContextManager]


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
