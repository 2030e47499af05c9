"""Times the Trainer, with logging and saving on, beside loops that have neither.

    scripts/benchmark trainer [--repeats 5] [--only arrays dataset mnist resume memory]

Contenders share a network, an optimizer and the data. They take turns within each repeat, after one
round of warm-up; times are medians. The Trainer logs every 100 steps and saves after each epoch,
and each of its rounds includes locking the folder and waiting for the last save.
"""

import argparse
import gc
import importlib.util
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import psutil
import tensorflow as tf

from trainers import Arrays, Trainer, set_seed
from trainers.datasets import idx
from trainers.models import mnist

ROWS, COLUMNS, BATCH = 320_000, 32, 64
Row = tuple[str, float, float, str, float]
"""What is measured, our figure, the peer's, their unit, and the least that peer / ours may be."""


class Problem(NamedTuple):
    network: Callable[[], keras.Model]
    optimizer: Callable[[], keras.Optimizer]
    loss: Callable = keras.losses.mean_squared_error

    def parts(self) -> tuple:
        set_seed(0)
        model, optimizer = self.network(), self.optimizer()

        def train_step(batch: tuple) -> dict:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(self.loss(batch[1], model(batch[0], training=True)))
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
            return {"loss": loss}

        return model, optimizer, train_step

    def trainer(self, data: Any, folder: Path, mode: str = "graph") -> Callable:
        model, optimizer, step = self.parts()
        state, logdir = {"model": model, "optimizer": optimizer}, tempfile.mkdtemp(dir=folder)
        trainer = Trainer(step, data, state, logdir=logdir, mode=mode, quiet=True)
        epochs = itertools.count(1)
        return lambda: trainer.train(epochs=next(epochs))

    def hand_loop(self, data: tf.data.Dataset) -> Callable:
        step = tf.function(self.parts()[2])

        def run() -> None:
            for batch in data:
                step(batch)

        return run

    def fit(self, *data: Any, steps: int = 1, xla: bool = False) -> Callable:
        model, optimizer, _ = self.parts()
        model.compile(optimizer, self.loss, steps_per_execution=steps, jit_compile=xla)
        options = {"batch_size": BATCH, "shuffle": True} if len(data) == 2 else {"shuffle": False}
        return lambda: model.fit(*data, verbose=0, **options)


def dense(*widths: int) -> keras.Model:
    hidden = [keras.layers.Dense(width, "relu") for width in widths]
    return keras.Sequential([keras.Input((COLUMNS,)), *hidden, keras.layers.Dense(1)])


LINEAR = Problem(dense, lambda: keras.optimizers.SGD(0.01))
NETWORK = Problem(lambda: dense(64, 64), keras.optimizers.Adam)


def table(rows: int = ROWS) -> tuple[np.ndarray, np.ndarray]:
    x = np.random.default_rng(0).standard_normal((rows, COLUMNS), np.float32)
    return x, x.mean(axis=1, keepdims=True)


def race(contenders: dict[str, Callable], repeats: int, per: float) -> dict[str, float]:
    """Each one's median time in seconds, divided by `per`."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + repeats):
        for name, run in contenders.items():
            started = time.perf_counter()
            run()
            times[name].append((time.perf_counter() - started) / per)
    return {name: statistics.median(found[1:]) for name, found in times.items()}


def arrays(folder: Path, repeats: int) -> Iterator[Row]:
    x, y = table()
    for name, problem in {"Linear": LINEAR, "64-64-1": NETWORK}.items():
        contenders = {
            "xla": problem.trainer(Arrays((x, y), BATCH), folder, "xla"),
            "graph": problem.trainer(Arrays((x, y), BATCH), folder),
            "fit": problem.fit(x, y, steps=100),
            "fit xla": problem.fit(x, y, steps=100, xla=True),
        }
        times = race(contenders, repeats, ROWS / BATCH / 1e6)
        part = ROWS // 5  # It is slow.
        default = race({"fit": problem.fit(x[:part], y[:part])}, 1, part / BATCH / 1e6)["fit"]
        fastest, start = min(times["fit"], times["fit xla"]), f"{name} step, shuffled `Arrays`"
        yield f"{start}, XLA, against `fit`'s fastest setting", times["xla"], fastest, "µs", 3
        yield f"{start}, XLA, against `fit`'s default", times["xla"], default, "µs", 4
        yield f"{start}, against `fit` at 100 steps a call", times["graph"], times["fit"], "µs", 1.4
        yield f"{start}, against `fit`'s default", times["graph"], default, "µs", 4


def dataset(folder: Path, repeats: int) -> Iterator[Row]:
    data = tf.data.Dataset.from_tensor_slices(table()).batch(BATCH)
    peers = {
        "a `tf.function` loop": (LINEAR.hand_loop(data), 3),
        "`fit` at 100 steps a call": (LINEAR.fit(data, steps=100), 1 / 1.15),
    }
    contenders = {name: run for name, (run, _) in peers.items()}
    times = race({"ours": LINEAR.trainer(data, folder), **contenders}, repeats, len(data) / 1e6)
    for name, (_, least) in peers.items():
        measure = f"Linear step, unshuffled `tf.data`, against {name}"
        yield measure, times["ours"], times[name], "µs", least


def images(folder: Path, repeats: int, steps: int = 50) -> Iterator[Row]:
    sample = idx.load()
    data = tf.data.Dataset.from_tensor_slices((sample.train_images, sample.train_labels))
    data = data.repeat().batch(100).take(steps)
    problem = Problem(
        lambda: mnist.network(mnist.Config(), (28, 28), 10),
        lambda: keras.optimizers.SGD(0.01),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    contenders = {"ours": problem.trainer(data, folder), "bare": problem.hand_loop(data)}
    ours, bare = race(contenders, repeats, steps / 1e6).values()
    yield "`mnist` step, against a `tf.function` loop", ours, bare, "µs", 1 / 1.02


class Batches(keras.utils.PyDataset):
    def __init__(self, x: np.ndarray) -> None:
        super().__init__()
        self.x, self.order = x, np.arange(len(x))

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.x[self.order[index]]

    def on_epoch_end(self) -> None:
        np.random.shuffle(self.order)


def sources(folder: Path) -> dict[str, Callable]:
    """Data of 3,000 batches an epoch, so that both steps lie a third into one."""
    x, path = table(3000)[0], str(folder / "rows.tfrecord")
    with tf.io.TFRecordWriter(path) as writer:
        for row in x:
            writer.write(row.tobytes())

    def records() -> tf.data.Dataset:
        shuffled = tf.data.TFRecordDataset(path).shuffle(1000)
        return shuffled.map(lambda record: tf.io.decode_raw(record, tf.float32))

    found = {
        "`Arrays`": lambda: Arrays(x, 1),
        "finite TFRecords": records,
        "endless TFRecords": lambda: records().repeat(),
        "`PyDataset`": lambda: Batches(x),
    }
    if importlib.util.find_spec("grain"):
        import grain

        alone = grain.ReadOptions(num_threads=0)
        found["grain"] = lambda: grain.MapDataset.source(x).repeat().to_iter_dataset(alone)
    if importlib.util.find_spec("torchdata"):
        from torchdata.stateful_dataloader import StatefulDataLoader

        found["torchdata"] = lambda: StatefulDataLoader(x, None)
    return found


def resume(folder: Path, repeats: int) -> Iterator[Row]:
    """From making the data to the end of one more step."""

    def train(make: Callable, logdir: str, steps: int, mode: str = "graph") -> None:
        set_seed(0)
        trainer = Trainer(
            lambda batch: None, make(), {}, logdir=logdir, mode=mode, log_every=5000, quiet=True
        )
        trainer.train(steps=steps)

    def resumer(make: Callable, steps: int) -> Callable:
        logdir, targets = tempfile.mkdtemp(dir=folder), itertools.count(steps + 1)
        mode = "graph" if isinstance(make(), Arrays | tf.data.Dataset) else "eager"
        train(make, logdir, steps, mode)
        return lambda: train(make, logdir, next(targets), mode)

    for name, make in sources(folder).items():
        contenders = {"late": resumer(make, 100_000), "early": resumer(make, 10_000)}
        late, early = race(contenders, repeats, 1e-3).values()
        yield f"Resume of {name} at step 100,000, against 10,000", late, early, "ms", 1 / 1.5


def held() -> float:
    """MiB of this process's own. The pages of a mapped file are the system's, to drop at will."""
    gc.collect()
    usage = psutil.Process().memory_info()
    return (usage.rss - getattr(usage, "shared", 0)) / 2**20


def memory(folder: Path, repeats: int) -> Iterator[Row]:
    x, y = table(8 * ROWS)
    size = (x.nbytes + y.nbytes) / 2**20
    np.save(folder / "x.npy", x)
    mapped = np.load(folder / "x.npy", mmap_mode="r")
    LINEAR.trainer(Arrays((mapped[:ROWS], y[:ROWS]), BATCH), folder)()  # TensorFlow's own share.
    # A tenth of the arrays' size is allowed for the order of the rows, and for noise.
    for name, columns, copies in (("a memory map", (mapped, y), 0.1), ("arrays", (x, y), 1.1)):
        before, run = held(), LINEAR.trainer(Arrays(columns, BATCH), folder)
        run()
        measure = f"Memory that `Arrays` adds to {name}, against their size"
        yield measure, max(held() - before, 1), size, "MiB", 1 / copies
        del run
    run, sizes = LINEAR.trainer(Arrays((x, y), 128), folder, "xla"), []
    for _ in range(50):
        run()
        sizes.append(held())
    yield "Memory at 1,000,000 steps, against 100,000", sizes[-1], sizes[4], "MiB", 1 / 1.02


PARTS = {"arrays": arrays, "dataset": dataset, "mnist": images, "resume": resume, "memory": memory}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark trainer", description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", choices=PARTS, nargs="+", default=list(PARTS))
    flags = parser.parse_args()
    print("| Measure | Trainer | Peer | Ratio | Target | Met |\n|---|--:|--:|--:|--:|---|")
    with tempfile.TemporaryDirectory() as folder:
        for part in flags.only:
            for measure, ours, peer, unit, least in PARTS[part](Path(folder), flags.repeats):
                figures = f"{ours:,.0f} {unit} | {peer:,.0f} {unit} | {peer / ours:.2f}x"
                met = "yes" if peer / ours >= least else "no"
                print(f"| {measure} | {figures} | {least:.2f}x | {met} |", flush=True)


if __name__ == "__main__":
    main()
