"""Whether the devices and the library versions at hand allow an exact resume."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from trainers import devices, keras_private, tf_internals
from trainers.errors import TrainingError
from trainers.run.environment import of_host

NEWEST_TESTED = {"TensorFlow": (2, 22), "Keras": (3, 16)}


def environment(replicas: int) -> dict[str, Any]:
    """Whatever outside the program can change the last bits of a result."""
    gpus = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    host = of_host()
    return host | {
        "tensorflow": tf.__version__,
        "keras": keras.__version__,
        "gpus": [details.get("device_name") for details in gpus],
        "threads": tf.config.threading.get_intra_op_parallelism_threads() or host["threads"],
        "replicas": replicas,
        "op determinism": tf_internals.ops_are_deterministic(),
    }


def require_tensorflow_backend(who: str) -> None:
    if (backend := keras.backend.backend()) != "tensorflow":
        raise TrainingError(
            f"{who} runs TensorFlow's steps, but Keras's backend is {backend!r}.",
            "Set KERAS_BACKEND=tensorflow, or train with fit or Run, which work on any backend.",
        )


def problems() -> Iterator[str]:
    """A warning for each."""
    if devices.gpu_count() and not tf_internals.ops_are_deterministic():
        yield (
            "A GPU's kernels round differently from run to run, so no resume is exact. Call "
            "tf.config.experimental.enable_op_determinism() before training."
        )
    versions = {"TensorFlow": tf.__version__, "Keras": keras.__version__}
    newer = [
        f"{name} {version}"
        for name, version in versions.items()
        if tuple(map(int, re.findall(r"\d+", version)[:2])) > NEWEST_TESTED[name]
    ]
    if newer and (broken := broken_internals()):
        tested = " and ".join(f"{name} {a}.{b}" for name, (a, b) in NEWEST_TESTED.items())
        yield (
            f"With {' and '.join(newer)}, Stepkeeper can no longer {' or '.join(broken)}, so a "
            f"resume may differ unnoticed. Upgrade Stepkeeper, or install {tested}."
        )


@functools.cache
def broken_internals() -> list[str]:
    """Tries the private names that could stop working without an error."""
    probes = {
        "seed TensorFlow for a step": _seeds,
        "seed keras.random": _seeds_keras,
        "replace ops in a trace": _replaces_ops,
        "find the variables that a step changes": _finds_variables,
        "trace a function again": _traces_again,
    }
    return [ability for ability, probe in probes.items() if not _holds(probe)]


def _holds(probe: Callable[[], bool]) -> bool:
    try:
        return probe()
    except Exception:
        return False


def _seeds() -> bool:
    with tf_internals.temporary_seed(1234):
        return tf.compat.v1.random.get_seed(1)[0] == 1234


def _seeds_keras() -> bool:
    generator = keras.random.SeedGenerator(0, name="probe")
    with keras_private.keras_generator(generator):
        keras.random.normal([])
    return generator.state.numpy().any()


def _replaces_ops() -> bool:
    def replace(op_type: str, inputs: Sequence, *_: object) -> list | None:
        return [-inputs[0]] if op_type == "Abs" else None

    with tf_internals.intercepting_ops(replace):
        function = tf.function(lambda: tf.abs(1.0), autograph=False).get_concrete_function()
    return function() == -1


def _finds_variables() -> bool:
    variable = tf.Variable(0.0)
    return tf_internals.variable_of(variable.handle) is variable


def _traces_again() -> bool:
    traces: list[None] = []
    function = tf.function(lambda: traces.append(None), autograph=False)
    name = tf.compat.as_str(function.get_concrete_function().name)
    tf_internals.forget_traces([name], [function])
    function.get_concrete_function()
    return len(traces) == 2
