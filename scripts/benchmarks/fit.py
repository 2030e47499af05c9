"""Times `trainers.fit`, with logging and saving on, beside Keras's own `fit`, which has neither.

    scripts/benchmark fit [--repeats 3] [--only linear mlp mnist] [--backends tensorflow jax torch]

Each contender trains the same compiled model on the same shuffled arrays. They take turns within
each repeat, and times are medians; on TensorFlow, Keras's slow default runs once on the small
models. The first epoch, which traces, is shown apart. The rest is timed until the call returns, so
it includes the shuffles, the callbacks and the saves.
"""

import argparse
import collections
import contextlib
import functools
import io
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import keras
import numpy as np

from trainers import set_seed
from trainers.fitting import fit
from trainers.models import mnist

DEFAULT = "`model.fit`"
BACKEND = keras.backend.backend()
KERAS_SETTINGS = {DEFAULT: {}, "`model.fit`, 100 steps a call": {"steps_per_execution": 100}}
OUR_SETTINGS: dict[str, dict] = {"`fit`": {}}
if BACKEND == "tensorflow":  # JAX compiles by default, and PyTorch is timed without its compiler.
    KERAS_SETTINGS["`model.fit`, 100 steps a call, XLA"] = {
        "steps_per_execution": 100,
        "jit_compile": True,
    }
    OUR_SETTINGS["`fit`, XLA"] = {"jit_compile": True}
ROWS = 32_000 if BACKEND == "torch" else 320_000


def problem(name: str) -> tuple[Callable[[dict], keras.Model], np.ndarray, np.ndarray, int]:
    """A function from `compile`'s options to a model, the arrays, and the batch size."""
    rng = np.random.default_rng(0)

    def compiled(options: dict) -> keras.Model:
        set_seed(0)
        if name == "mnist":
            model = mnist.network(mnist.Config(), (28, 28), 10)
            loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
            model.compile(keras.optimizers.SGD(0.01, 0.5), loss, metrics=["accuracy"], **options)
        else:
            hidden = [keras.layers.Dense(64, "relu") for _ in range(2 * (name == "mlp"))]
            model = keras.Sequential([keras.Input([32]), *hidden, keras.layers.Dense(1)])
            model.compile("adam" if hidden else "sgd", "mse", **options)
        return model

    if name == "mnist":
        return compiled, rng.random((4000, 28, 28), np.float32), rng.integers(10, size=4000), 100
    x = rng.standard_normal((ROWS, 32), np.float32)
    return compiled, x, x[:, :1] + x[:, 1:2], 64


class Clock(keras.callbacks.Callback):
    def on_train_begin(self, logs: object = None) -> None:
        self.begins: list[float] = []

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        self.begins.append(time.perf_counter())


def timed(train: Callable, epochs: int) -> tuple[float, float]:
    """The seconds until the first epoch has ended, and those of each later one."""
    clock = Clock()
    started = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):  # The progress bar is on, as by default.
        train(epochs=epochs + 1, callbacks=[clock])
    return clock.begins[1] - started, (time.perf_counter() - clock.begins[1]) / epochs


def measure(name: str, repeats: int, folder: str) -> None:
    compiled, x, y, batch_size = problem(name)
    times = collections.defaultdict(list)
    for repeat in range(repeats):
        for label, options in (KERAS_SETTINGS | OUR_SETTINGS).items():
            # On a CPU, XLA's convolutions take many times as long.
            is_slow = repeat and label == DEFAULT and BACKEND == "tensorflow"
            skipped = options.get("jit_compile") if name == "mnist" else is_slow
            if not skipped:
                model = compiled(options)
                ours = functools.partial(fit, model, logdir=tempfile.mkdtemp(dir=folder))
                train = ours if label in OUR_SETTINGS else model.fit
                epochs = 1 if name == "mnist" or label == DEFAULT else 2
                times[label].append(timed(functools.partial(train, x, y, batch_size), epochs))

    medians = {label: np.median(pairs, axis=0) for label, pairs in times.items()}
    fastest = min(medians[label][1] for label in KERAS_SETTINGS if label in medians)
    for label, (first, later) in medians.items():
        print(
            f"| {name} | {label} | {first:.1f} | {1e6 * later * batch_size / len(x):,.0f} "
            f"| {medians[DEFAULT][1] / later:.2f}x | {fastest / later:.2f}x |",
            flush=True,
        )


def main() -> None:
    names = ["linear", "mlp", "mnist"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    backends = ["tensorflow", "jax", "torch"]
    parser.add_argument("--backends", nargs="+", choices=backends, default=backends)
    args = parser.parse_args()
    if args.backends != [BACKEND]:  # Keras chooses its backend once in a process.
        for backend in args.backends:
            command = [sys.executable, *sys.orig_argv[1:], "--backends", backend]
            subprocess.run(command, env=os.environ | {"KERAS_BACKEND": backend}, check=True)
        return
    print(f"\nKeras on {BACKEND}:\n")
    print(
        "| Model | Call | First epoch, s | µs a step | Against the default | Against the fastest |"
    )
    print("|---|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for name in args.only:
            measure(name, args.repeats, folder)


if __name__ == "__main__":
    main()
