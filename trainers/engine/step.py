"""Turns a user's step into the function that a mode runs."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from trainers.engine import ordered_sums

MODES = ("eager", "graph", "xla")


def compile_step(step: Callable, mode: str) -> Callable:
    """`step` as the mode runs it. XLA gets one step, so loop lengths cannot change a result."""
    if mode not in MODES:
        raise ValueError(f"mode is {mode!r}; use one of {', '.join(MODES)}.")

    def traced(batch: Any) -> Any:
        with ordered_sums.while_tracing():
            return step(batch)

    return step if mode == "eager" else tf.function(traced, jit_compile=mode == "xla")
