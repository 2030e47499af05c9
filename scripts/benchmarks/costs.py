"""Measures costs that must grow no faster than the job, at a usual size and at ten times that.

    scripts/benchmark costs [NAME ...]

Times are CPU times. Memory is the peak of what Python and NumPy allocate, beyond what was there.
"""

import argparse
import collections
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import checkpointing
from checkpointing import CheckpointManager
from summaries import SummaryWriter
from trainers import Run

MIB = 1 << 20
Figures = dict[str, float]


def peak_bytes(work: Callable[[], Any]) -> int:
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def seconds(work: Callable[[], Any]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def save(folder: Path, state: dict, step: int = 1) -> None:
    with CheckpointManager(folder, state) as manager:
        manager.save(step)


def restore(folder: Path, state: dict) -> None:
    CheckpointManager(folder, state, read_only=True).restore()


def shared_frames(folder: Path, transitions: int) -> Figures:
    """A buffer in which eight transitions hold each frame."""
    frames = [np.full((84, 84), i % 255, "u1") for i in range(transitions + 4)]
    stacks = [tuple(frames[i : i + 4]) for i in range(transitions + 1)]
    buffer = collections.deque((stacks[i], 1, 1.0, stacks[i + 1]) for i in range(transitions))
    save(folder, {"buffer": buffer})
    restore(folder, {"buffer": (back := collections.deque())})
    held = sum({id(f): f.nbytes for item in back for f in item[0] + item[3]}.values())
    live = sum(frame.nbytes for frame in frames)
    on_disk = checkpointing.list_checkpoints(folder)[0].size
    return {"x on disk": on_disk / live, "x in memory after a restore": held / live}


def episodes(folder: Path, transitions: int) -> Figures:
    """The same transitions in one deque, and in episodes of 200."""
    items = [(np.zeros(4, "f4"), 1, 1.0, np.zeros(4, "f4"), False) for _ in range(transitions)]
    flat = collections.deque(items)
    nested = collections.deque(items[i : i + 200] for i in range(0, transitions, 200))
    return {
        "s flat": seconds(lambda: save(folder / "flat", {"buffer": flat})),
        "s in episodes": seconds(lambda: save(folder / "nested", {"buffer": nested})),
    }


def rows(folder: Path, count: int) -> Figures:
    """Restores arrays that are the rows of one."""
    save(folder, {"rows": list(np.ones((count, 8)))})
    return {"s": seconds(lambda: restore(folder, {"rows": list(np.zeros((count, 8)))}))}


def memory(folder: Path, mebibytes: int) -> Figures:
    """Extra memory as a multiple of the state, which is NumPy's arrays of 1 MiB."""
    state = {"model": {f"w{i}": np.ones(MIB // 4, "f4") for i in range(mebibytes)}}
    run, file = folder / "run", folder / "weights.safetensors"

    def loop() -> None:
        with Run(folder / "loop", state, quiet=True) as own:
            for _ in own.steps(1):
                own.log(loss=0)

    loop()
    for step in (1, 2):
        save(run, state, step)
    works = {
        "x restore": lambda: restore(run, state),
        "x restore under Run": loop,
        "x export": lambda: checkpointing.export(run, file),
        "x export as npz": lambda: checkpointing.export(run, file.with_suffix(".npz")),
        "x average": lambda: checkpointing.average(run, folder / "mean", [1, 2]),
        "x warm_start": lambda: checkpointing.warm_start(state, file),
    }
    return {name: peak_bytes(work) / (mebibytes * MIB) for name, work in works.items()}


def log_restart(folder: Path, points: int) -> Figures:
    """Takes a log back by one point."""
    with SummaryWriter(folder, max_queue=10_000) as writer:
        for step in range(points):
            writer.scalar("loss", 1.0, step=step)
        state = writer.state_dict()
        writer.scalar("loss", 2.0, step=points)

    def restart() -> None:
        with SummaryWriter(folder) as writer:
            writer.load_state_dict(state)
            writer.scalar("loss", 3.0, step=points)

    return {"MiB": peak_bytes(restart) / MIB}


def train_calls(folder: Path, calls: int) -> Figures:
    """A script that sets a rate before each call of `train`."""
    import tensorflow as tf

    from trainers import Trainer, set_seed

    set_seed(0)
    w, rate = tf.Variable(0.0), tf.Variable(1.0)
    state = {"w": w, "rate": rate}
    trainer = Trainer(lambda: {"w": w.assign_add(rate)}, None, state, logdir=folder, quiet=True)
    for call in range(1, calls + 1):
        rate.assign(1 / call)
        trainer.train(call)
    return {
        "kB of manifest": (folder / f"checkpoints/step-{calls}/manifest.json").stat().st_size / 1e3
    }


def first_step(folder: Path, count: int) -> Figures:
    """The time until a step that updates many variables has run once."""
    import tensorflow as tf

    from trainers import Trainer, set_seed

    def make() -> tuple[Callable[[], dict], list]:
        def step() -> dict:
            for variable in variables:
                variable.assign_add([1.0, 1.0])
            return {"w": variables[0][0]}

        variables = [tf.Variable([0.0, 0.0]) for _ in range(count)]
        return step, variables

    set_seed(0)
    plain = seconds(tf.function(make()[0]))
    step, variables = make()
    ends: list[float] = []
    options = {
        "logdir": folder,
        "quiet": True,
        "hooks": [lambda _: ends.append(time.process_time())],
    }
    start = time.process_time()
    Trainer(step, None, {"variables": variables}, **options).train(1)
    return {"s": ends[0] - start, "s as a tf.function": plain}


def epoch_overhead(folder: Path, epochs: int) -> Figures:
    """The median of the last ten epochs of a `fit` that has one small batch."""
    import keras

    from trainers import fit, set_seed

    set_seed(0)
    x, begins = np.ones((8, 4), "f4"), []
    model = keras.Sequential([keras.Input([4]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    clock = keras.callbacks.LambdaCallback(lambda *_: begins.append(time.process_time()))
    fit(model, x, x[:, 0], epochs=epochs, callbacks=[clock], verbose=0, logdir=folder)
    return {"ms": 1e3 * float(np.median(np.diff(begins[-11:])))}


def gauges(folder: Path, epochs: int) -> Figures:
    """The wall time that the unasked readings add to a linear model, after its first epoch."""
    from scripts.benchmarks.trainer import BATCH, LINEAR, table
    from trainers import Arrays
    from trainers.run.gauges import Gauges

    def timed(*args: Any, read: Callable = Gauges.read) -> Any:
        started, readings = time.perf_counter(), read(*args)
        spans.append(time.perf_counter() - started)
        return readings

    figures, spans = {}, []
    for mode in ("graph", "xla"):
        data = Arrays(table(), BATCH, shuffle=True)
        train = LINEAR.trainer(data, folder, mode)
        train()
        spans.clear()
        started = time.perf_counter()
        with mock.patch.object(Gauges, "read", timed):
            for _ in range(epochs):
                train()
        figures[f"% in {mode} mode"] = (
            100 * sum(spans) / (time.perf_counter() - started - sum(spans))
        )
    return figures


def callback_rows(folder: Path, count: int) -> Figures:
    """Takes the state of a callback that keeps a row for each batch, as each save of `fit` does."""
    import keras

    from trainers.fitting.callback_state import CallbackState

    class Rows(keras.callbacks.Callback):
        def __init__(self) -> None:
            self.rows: list[dict] = []

    state = CallbackState(callback := Rows(), "Rows", matters=False)
    state.begin({})
    callback.rows += [{"batch": i, "loss": 1 / (i + 1)} for i in range(count)]
    state.state_dict(())
    return {"s": seconds(lambda: state.state_dict(()))}


USUAL_SIZES = {
    shared_frames: 5_000,
    episodes: 40_000,
    rows: 1_000,
    memory: 50,
    log_restart: 100_000,
    train_calls: 30,
    first_step: 500,
    epoch_overhead: 100,
    gauges: 2,
    callback_rows: 10_000,
}


def main() -> None:
    cases = {case.__name__: case for case in USUAL_SIZES}
    parser = argparse.ArgumentParser(prog="scripts/benchmark costs", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(cases)}")
    names = parser.parse_args().names or list(cases)
    if unknown := set(names) - cases.keys():
        parser.error(f"there is no case {unknown.pop()!r}; choose from {', '.join(cases)}")
    print("| Work | Size | Cost |\n|---|--:|---|")
    for name in names:
        for size in (usual := USUAL_SIZES[cases[name]], 10 * usual):
            with tempfile.TemporaryDirectory() as folder:
                figures = cases[name](Path(folder), size)
            cost = ", ".join(f"{value:.3g} {unit}" for unit, value in figures.items())
            print(f"| {name} | {size:,} | {cost} |", flush=True)


if __name__ == "__main__":
    main()
