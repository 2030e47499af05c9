"""Times what `fit` does to know its run: all checks of identity, on MobileNetV2.

    scripts/benchmark checks [--repeats 3]

Each start is a new process, so that no cache is warm. The checks are timed where they are called,
and are set against the rest of the time from the call of `fit` to the end of its first step.
A second table sets the CPU time of a whole call, for one epoch of two steps, against Keras's.
"""

import argparse
import contextlib
import functools
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

from trainers import fit, set_seed
from trainers.fitting.program import FitProgram
from trainers.run.attempts import AttemptLog
from trainers.run.run import Run
from trainers.starter import Starter
from trainers.stepper import Stepper

CHECKS = {
    FitProgram: ["describe", "follow"],
    Stepper: ["follow_step", "save_outside"],
    Starter: ["_whole_identity", "_differences", "_other_weights", "_new_values"],
    Run: ["admit", "start_afresh"],
    AttemptLog: ["begin"],
}

KERAS_FITS, KERAS_TRACES = "`model.fit`", "Keras traces its step"
PEERS = {"A first epoch": KERAS_FITS, "The finished script again": KERAS_TRACES}


def problem() -> tuple[keras.Model, np.ndarray, np.ndarray]:
    set_seed(0)
    x, y = np.random.random((64, 32, 32, 3)).astype("float32"), np.arange(64) % 10
    model = keras.applications.MobileNetV2((32, 32, 3), weights=None, classes=10)
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model, x, y


def cpu_seconds(work: str, logdir: str) -> float:
    model, x, y = problem()
    started = time.process_time()
    if work == KERAS_TRACES:
        tf.function(model.train_step).get_concrete_function((x[:32], y[:32]))
    elif work == KERAS_FITS:
        model.fit(x, y, verbose=0)
    else:
        fit(model, x, y, verbose=0, logdir=logdir)
    return time.process_time() - started


def share_of_checks(logdir: str, epochs: int) -> tuple[float, float]:
    """The seconds until the first step has ended, and those of them that went into checks."""
    spans: list[tuple[float, float]] = []

    def timed(method: Callable) -> Callable:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            started = time.perf_counter()
            result = method(*args, **kwargs)
            spans.append((started, time.perf_counter()))
            return result

        return call

    model, x, y = problem()
    with contextlib.ExitStack() as stack:
        for owner, names in CHECKS.items():
            for name in names:
                stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        ends: list[float] = []
        clock = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda *_: ends.append(time.perf_counter())
        )
        started = time.perf_counter()
        fit(model, x, y, epochs=epochs, verbose=0, callbacks=[clock], logdir=logdir)
    first = min(end for end in ends if end > started)  # A resume puts the earlier ones back.
    return first - started, sum(end - start for start, end in spans if end < first)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    print("| Start | Until the first step, s | Checks, s | Added |\n|---|--:|--:|--:|")
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as root, context.Pool(1, maxtasksperchild=1) as pool:
        for epochs, label in enumerate(["First", "Resume"], 1):
            runs = [pool.apply(share_of_checks, (f"{root}/{n}", epochs)) for n in range(repeats)]
            whole, checks = (statistics.median(column) for column in zip(*runs, strict=True))
            print(f"| {label} | {whole:.1f} | {checks:.2f} | {checks / (whole - checks):.1%} |")
        print("\n| Work | CPU time, s | Peer | Times the peer's |\n|---|--:|---|--:|")
        for work, peer in PEERS.items():
            jobs = [(x, f"{root}/whole-{n}") for n in range(repeats) for x in (work, peer)]
            times = np.reshape([pool.apply(cpu_seconds, job) for job in jobs], (-1, 2))
            ours, ratio = np.median(times[:, 0]), np.median(times[:, 0] / times[:, 1])
            print(f"| {work} | {ours:.1f} | {peer} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
