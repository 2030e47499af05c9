"""Times the Trainer, with logging and saving on, beside loops that have neither.

    scripts/benchmark trainer [--repeats 9]

All contenders share a network, an optimizer and a dataset of known length. They take turns within
each repeat, after one round of warm-up; times are medians. The Trainer has its default cadences,
and each of its rounds includes locking the folder and waiting for the last save.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable

import keras
import numpy as np
import psutil
import tensorflow as tf

from trainers import Trainer, set_seed
from trainers.datasets import idx
from trainers.models import mnist


class Problem:
    def __init__(self, network: Callable, loss: Callable, rate: float, data: tf.data.Dataset):
        self.network, self.loss, self.rate, self.data = network, loss, rate, data

    def parts(self) -> tuple:
        set_seed(0)
        model, optimizer = self.network(), keras.optimizers.SGD(self.rate)

        def train_step(batch):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(self.loss(batch[1], model(batch[0], training=True)))
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
            return {"loss": loss}

        return model, optimizer, train_step

    def trainer(self, logdir: str) -> Callable:
        model, optimizer, step = self.parts()
        state = {"model": model, "optimizer": optimizer}
        trainer, epochs = (
            Trainer(step, self.data, state, logdir=logdir, quiet=True),
            iter(range(1, 10**9)),
        )
        return lambda: trainer.train(epochs=next(epochs))

    def hand_loop(self) -> Callable:
        step = tf.function(self.parts()[2])

        def run():
            for batch in self.data:
                step(batch)

        return run

    def fit(self, **options) -> Callable:
        model, optimizer, _ = self.parts()
        model.compile(optimizer, self.loss, **options)
        return lambda: model.fit(self.data, verbose=0, shuffle=False)

    def race(self, contenders: dict[str, Callable], repeats: int) -> dict[str, float]:
        """Microseconds a step."""
        times = {name: [] for name in contenders}
        for _ in range(1 + repeats):
            for name, run in contenders.items():
                started = time.perf_counter()
                run()
                times[name].append((time.perf_counter() - started) / len(self.data) * 1e6)
        return {name: statistics.median(found[1:]) for name, found in times.items()}


def regression(steps: int = 10_000) -> Problem:
    x = np.random.default_rng(0).normal(size=(64 * steps, 3)).astype(np.float32)
    data = tf.data.Dataset.from_tensor_slices((x, x @ np.float32([[-2], [4], [1]]))).batch(64)

    def network():
        return keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])

    return Problem(network, keras.losses.mean_squared_error, 0.1, data)


def images(steps: int = 100) -> Problem:
    sample = idx.load()
    data = tf.data.Dataset.from_tensor_slices((sample.train_images, sample.train_labels))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    data = (
        data.repeat().batch(100).take(steps).apply(tf.data.experimental.assert_cardinality(steps))
    )
    return Problem(lambda: mnist.network(mnist.Config(), (28, 28), 10), loss, 0.01, data)


def memory(folder: str) -> tuple[float, float]:
    """Resident MiB after 100,000 steps and after a million."""
    run, sizes = regression().trainer(folder), []
    for _ in range(100):
        run()
        sizes.append(psutil.Process().memory_info().rss / 2**20)
    return sizes[9], sizes[-1]


def row(measure: str, ours: float, peer: float, least: float, unit: str = "µs") -> None:
    met = "yes" if peer / ours >= least else "no"
    cells = f"{ours:,.0f} {unit} | {peer:,.0f} {unit} | {peer / ours:.2f}x | {least:.2f}x"
    print(f"| {measure} | {cells} | {met} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark trainer", description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--only", choices=["linear", "mnist", "memory"])
    flags = parser.parse_args()
    print("| Measure | Trainer | Peer | Speed | Target | Met |\n|---|--:|--:|--:|--:|---|")
    with tempfile.TemporaryDirectory() as folder:
        if flags.only in (None, "linear"):
            problem = regression()
            contenders = {
                "ours": problem.trainer(f"{folder}/linear"),
                "`fit`": problem.fit(),
                "a `tf.function` loop": problem.hand_loop(),
                "`fit(steps_per_execution=100)`": problem.fit(steps_per_execution=100),
            }
            times = problem.race(contenders, flags.repeats)
            for peer, least in zip(list(times)[1:], (4, 3, 1 / 1.15), strict=True):
                row(f"Linear step, against {peer}", times["ours"], times[peer], least)
        if flags.only in (None, "mnist"):
            problem = images()
            contenders = {"ours": problem.trainer(f"{folder}/mnist"), "bare": problem.hand_loop()}
            times = problem.race(contenders, flags.repeats)
            row(
                "`mnist` step, against a `tf.function` loop", times["ours"], times["bare"], 1 / 1.02
            )
        if flags.only in (None, "memory"):
            early, late = memory(f"{folder}/memory")
            row("Memory at 1,000,000 steps, against that at 100,000", late, early, 1 / 1.02, "MiB")


if __name__ == "__main__":
    main()
