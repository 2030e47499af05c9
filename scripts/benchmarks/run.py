"""Times a loop under `Run`, which logs at each step and saves each epoch, beside the bare loop.

    scripts/benchmark run [--repeats 5] [--only torch loader tensorflow]

The network is 32-64-1 with Adam, in batches of 64. The contenders take turns, and ratios are
medians. Each is timed from before its `with` to after it. Each framework has a process of its own.
"""

import argparse
import contextlib
import functools
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from trainers import Run

EPOCHS, ROWS = 2, 320_000


def torch_job(x: np.ndarray, has_loader: bool = False) -> tuple[dict[str, Any], Callable, Any]:
    import torch

    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
    adam = torch.optim.Adam(net.parameters())

    def step(inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        loss = torch.nn.functional.mse_loss(net(inputs), targets)
        adam.zero_grad()
        loss.backward()
        adam.step()
        return loss

    rows = torch.tensor(x)
    if has_loader:
        dataset = torch.utils.data.TensorDataset(rows, rows[:, :1])
        loader = torch.utils.data.DataLoader(dataset, 64, shuffle=True)
        return {"net": net, "adam": adam}, lambda batch: step(*batch), loader

    def step_at(first: int) -> torch.Tensor:
        """Slices leave the bare loop nothing to do but its steps."""
        return step(rows[first : first + 64], rows[first : first + 64, :1])

    return {"net": net, "adam": adam}, step_at, range(0, len(x), 64)


def tensorflow_job(x: np.ndarray) -> tuple[dict[str, Any], Callable, Any]:
    import keras
    import tensorflow as tf

    keras.utils.set_random_seed(0)
    net = keras.Sequential(
        [keras.Input([32]), keras.layers.Dense(64, "relu"), keras.layers.Dense(1)]
    )
    adam = keras.optimizers.Adam()

    @tf.function
    def step(batch: tuple) -> tf.Tensor:
        inputs, targets = batch
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((net(inputs) - targets) ** 2)
        adam.apply(tape.gradient(loss, net.trainable_weights), net.trainable_weights)
        return loss

    return (
        {"net": net, "adam": adam},
        step,
        tf.data.Dataset.from_tensor_slices((x, x[:, :1])).batch(64),
    )


JOBS: dict[str, Callable] = {
    "torch": torch_job,
    "loader": functools.partial(torch_job, has_loader=True),
    "tensorflow": tensorflow_job,
}


@contextlib.contextmanager
def stock_writer(framework: str, logdir: str) -> Iterator[Callable]:
    if framework != "tensorflow":
        from torch.utils.tensorboard import SummaryWriter

        with SummaryWriter(logdir) as writer:
            yield writer.add_scalar
    else:
        import tensorflow as tf

        with tf.summary.create_file_writer(logdir).as_default():
            yield tf.summary.scalar


def bare(framework: str, logdir: str, state: dict, step: Callable, data: Any) -> None:
    for _ in range(EPOCHS):
        for batch in data:
            step(batch)


def with_stock_writer(framework: str, logdir: str, state: dict, step: Callable, data: Any) -> None:
    with stock_writer(framework, logdir) as log:
        for number, batch in enumerate(batch for _ in range(EPOCHS) for batch in data):
            log("loss", step(batch), number)


def with_run(framework: str, logdir: str, state: dict, step: Callable, data: Any) -> None:
    with Run(logdir, state, quiet=True) as run:
        for _ in run.epochs(EPOCHS):
            for batch in run.batches(data):
                run.log(loss=step(batch))


def measure(framework: str, repeats: int) -> str:
    x = np.random.default_rng(0).standard_normal((ROWS, 32), np.float32)
    times: dict[Callable, list[float]] = {bare: [], with_stock_writer: [], with_run: []}
    for _ in range(repeats):
        for loop, seconds in times.items():
            job = JOBS[framework](x)
            with tempfile.TemporaryDirectory() as logdir:
                started = time.perf_counter()
                loop(framework, logdir, *job)
                seconds.append(time.perf_counter() - started)
    ratios = [statistics.median(np.divide(each, times[bare])) for each in times.values()]
    step = 1e6 * statistics.median(times[bare]) * 64 / (EPOCHS * ROWS)
    return f"| {framework} | {step:.0f} | {ratios[1]:.2f}x | {ratios[2]:.2f}x |"


def main() -> None:
    names = list(JOBS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    args = parser.parse_args()
    print("| Framework | Bare, µs a step | With its own writer | With `Run` |\n|---|--:|--:|--:|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in args.only:
            print(pool.apply(measure, (name, args.repeats)), flush=True)


if __name__ == "__main__":
    main()
