"""Makes compiled sums of three or more tensors round the same way every time.

TensorFlow's `AddN` starts with whichever input's buffer it can reuse, and that depends on thread
timing, also under `enable_op_determinism()`. It computes the gradient of each tensor that is used
three times or more, and the graph optimizer makes one of every `a + b + c`.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import tensorflow as tf

from trainers.tf_internals import intercepting_ops

_MERGES_ADDITIONS = "arithmetic_optimization"


def while_tracing() -> contextlib.AbstractContextManager:
    """Traces each `AddN` as additions from left to right."""
    return intercepting_ops(_add_in_order)


@contextlib.contextmanager
def while_running() -> Iterator[None]:
    """Keeps the graph optimizer from merging those additions again."""
    before = tf.config.optimizer.get_experimental_options().get(_MERGES_ADDITIONS)
    tf.config.optimizer.set_experimental_options({_MERGES_ADDITIONS: False})
    try:
        yield
    finally:
        tf.config.optimizer.set_experimental_options({_MERGES_ADDITIONS: before})


def _add_in_order(op_type: str, terms: Sequence[tf.Tensor], *_: object) -> list[tf.Tensor] | None:
    if op_type != "AddN" or len(terms) < 3 or tf.executing_eagerly():
        return None
    rounds = terms[0].dtype.is_floating or terms[0].dtype.is_complex
    return [functools.reduce(tf.add, terms)] if rounds else None
