"""Times the small operations that bound an eager loop, on each device present.

    scripts/benchmark ops

Each figure is the best of five rounds of about 0.1 s, with the device synchronised after each.
"""

import contextlib
import time
from collections.abc import Callable

import numpy as np
import tensorflow as tf


def microseconds(call: Callable, context: Callable = contextlib.nullcontext) -> float:
    def timed(count: int) -> float:
        with context():
            started = time.perf_counter()
            for _ in range(count):
                call()
            tf.test.experimental.sync_devices()
            return (time.perf_counter() - started) / count

    timed(2)
    count = max(1, round(0.1 / timed(10)))
    return 1e6 * min(timed(count) for _ in range(5))


@contextlib.contextmanager
def asynchronous():
    tf.config.experimental.set_synchronous_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.set_synchronous_execution(True)


def matmuls(shape: tuple[int, int]) -> dict[str, float]:
    x = tf.random.uniform(shape)
    array = x.numpy()

    def product(x):
        return tf.matmul(x, x, transpose_b=True)

    def gradient(function):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return tape.gradient(y, x)

    compiled, all_compiled = tf.function(product), tf.function(lambda: gradient(product))
    name = "matmul {}x{}".format(*shape)
    return {
        f"{name}, NumPy": microseconds(lambda: np.matmul(array, array.T)),
        f"{name}, eager": microseconds(lambda: product(x)),
        f"{name}, asynchronous": microseconds(lambda: product(x), asynchronous),
        f"{name}, compiled": microseconds(lambda: compiled(x)),
        f"{name}, eager with gradient": microseconds(lambda: gradient(product)),
        f"{name}, compiled with gradient": microseconds(all_compiled),
    }


def others() -> dict[str, float]:
    x = tf.random.uniform((2, 2))
    variable = tf.Variable(x)
    return {
        "multiply 2x2": microseconds(lambda: x * x),
        "tensordot 2x2": microseconds(lambda: tf.tensordot(x, x, 1)),
        "zeros 2x2": microseconds(lambda: tf.zeros((2, 2))),
        "read a variable": microseconds(variable.read_value),
        "read a variable under a tape": microseconds(variable.read_value, tf.GradientTape),
    }


def main() -> None:
    columns = {}
    for device in tf.config.list_logical_devices():
        with tf.device(device.name):
            times = matmuls((2, 2)) | matmuls((100, 784)) | others()
        columns[device.name.removeprefix("/device:")] = times
    print("| Operation |", *(f"{device}, µs |" for device in columns))
    print("|---|" + "--:|" * len(columns))
    for name in times:
        print(f"| {name} |", *(f"{column[name]:,.1f} |" for column in columns.values()))


if __name__ == "__main__":
    main()
