"""All that the writer asks of TensorFlow, which is imported only once the caller has done so."""

import copy
import inspect
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

_T = TypeVar("_T")
_CPU = "/device:CPU:0"


def active() -> bool:
    """Returns whether the caller is being traced into a graph."""
    try:
        return "tensorflow" in sys.modules and not sys.modules["tensorflow"].executing_eagerly()
    except AttributeError:  # another thread is still importing it
        return False


def refuse(what: str, remedy: str = "Call it outside the compiled function.") -> None:
    if active():
        raise RuntimeError(f"writer.{what} would act only once, while tracing. {remedy}")


def unconverted(cls: type[_T]) -> type[_T]:
    """Keeps AutoGraph from rewriting a class's methods, which is slow and gains nothing.

    It sets the attribute that `tf.autograph.experimental.do_not_convert` sets, without the import.
    """
    for method in vars(cls).values():
        if inspect.isfunction(method):
            method.__dict__["autograph_info__"] = None
    return cls


def new_counter(value: int) -> Any:
    """Returns a plain int64 variable on the CPU."""
    import tensorflow as tf

    def create() -> Any:
        with tf.device(_CPU):
            return tf.Variable(value, dtype=tf.int64, trainable=False, name="summary_step")

    # Graph, device and strategy scopes belong to a thread. A new one is outside them all.
    with ThreadPoolExecutor(1) as outside:
        return outside.submit(create).result()


def advance(counter: Any) -> None:
    """Adds an op that increments `counter`."""
    import tensorflow as tf

    _refuse_xla("writer.step()", "Call it outside the compiled function.")
    if _is_first_replica():
        with tf.device(_CPU):
            counter.assign_add(1, read_value=False)


def record_tf_summaries_every(counter: Any, n: int) -> Any:
    import tensorflow as tf

    return tf.summary.record_if(lambda: counter % n == 0)


def discard_tf_summaries() -> Any:
    import tensorflow as tf

    return tf.summary.create_noop_writer().as_default()


def call_later(
    write: Callable[..., None],
    check: Callable[..., Any],
    tag: str,
    step: Any,
    inputs: Sequence[Any],
    every: int | None,
) -> None:
    """Adds an op that calls `write(step, *inputs)` on the host, at multiples of `every`.

    Tensors among the inputs arrive as arrays. Where only the first input has any, and their shapes
    are known, `check` gets zeros for them at once, so that a mistake raises where it was made.
    """
    import tensorflow as tf

    _refuse_xla(f"Logging {tag!r}", "Return the value from the function, and log it outside.")
    if not _is_first_replica():
        return
    leaves = tf.nest.flatten(list(inputs))
    live = [i for i, leaf in enumerate(leaves) if tf.is_tensor(leaf) or _is_keras_variable(leaf)]
    tensors = [tf.convert_to_tensor(leaves[i]) for i in live]
    constants = [None if i in live else copy.copy(leaf) for i, leaf in enumerate(leaves)]
    layout = tf.nest.map_structure(lambda _: 0, list(inputs))

    def rebuild(arrays: Sequence[Any]) -> list[Any]:
        given = dict(zip(live, arrays, strict=True))
        return tf.nest.pack_sequence_as(layout, [given.get(i, c) for i, c in enumerate(constants)])

    def run(step: np.ndarray, *arrays: Any) -> None:
        write(int(step), *rebuild(arrays))

    only_first = all(i < len(tf.nest.flatten(inputs[0])) for i in live)
    if only_first and all(tensor.shape.is_fully_defined() for tensor in tensors):
        check(*rebuild([_stand_in(tensor) for tensor in tensors]))
    with tf.device(_CPU):
        step = tf.reshape(tf.cast(tf.convert_to_tensor(step, dtype_hint=tf.int64), tf.int64), [])

        def emit() -> None:
            tf.numpy_function(run, [step, *tensors], [], name="write_summary")

        if every is None:
            emit()
        else:
            tf.cond(step % every == 0, emit, lambda: None)


def _stand_in(tensor: Any) -> np.ndarray:
    fill = np.array(b"", object) if tensor.dtype.name == "string" else 0
    return np.broadcast_to(np.asarray(fill, tensor.dtype.as_numpy_dtype), tensor.shape)


def _is_keras_variable(value: Any) -> bool:
    return hasattr(value, "__tf_tensor__")


def _is_first_replica() -> bool:
    import tensorflow as tf

    context = tf.distribute.get_replica_context()
    return context is None or not tf.get_static_value(context.replica_id_in_sync_group)


def _refuse_xla(action: str, remedy: str) -> None:
    import tensorflow as tf

    # TensorFlow has no public way to ask this.
    if tf.__internal__.get_enclosing_xla_context() is not None:
        raise RuntimeError(f"{action} needs the host, which XLA code cannot reach. {remedy}")
