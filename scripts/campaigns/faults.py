"""Puts a kill, a power cut and an error at each file operation of a job in turn. Needs Linux.

The job is then restarted at the call that the fault hit, so what earlier calls did must have
lasted. Its state, its curves and its callbacks' files must equal those of an unbroken job.
"""

import argparse
import contextlib
import errno
import functools
import gc
import importlib
import itertools
import multiprocessing
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import filelock  # noqa: F401 (each attempt would import it again)
import numpy as np

import trainers
from checkpointing import Checkpoint, Keep
from scripts.campaigns.disk import Disk, Image, lay_out
from summaries import read_runs
from trainers.folders.diff import diff
from trainers.folders.rewind import rewind

Call = Callable[[Path], Any]
CADENCES = {"log_every": 1, "save_every": 2, "quiet": True}


def _own_loop(root: Path, name: str = "run", steps: int = 6, last: int = 2) -> None:
    w, rng = np.zeros(3), np.random.default_rng(0)
    state = {"w": w, "rng": rng}
    with trainers.Run(root / name, state, config={"a": 1}, keep=Keep(last), **CADENCES) as run:
        for step in run.steps(steps):
            w += rng.normal(size=3)
            run.log(loss=w.sum())
            if step % 2:
                run.log_eval(error=w.max())


def _trainer(root: Path) -> None:
    import tensorflow as tf

    trainers.set_seed(0)
    w, data = tf.Variable(0.0), trainers.Arrays(np.arange(8, dtype="f4"), batch_size=2)
    trainers.Trainer(
        lambda x: {"loss": w.assign(w / 2 + tf.reduce_sum(x))},
        data,
        {"w": w},
        logdir=root / "run",
        evaluate=lambda: {"error": float(w)},
        keep=Keep(2),
        **CADENCES,
    ).train(6)


def _fit(root: Path) -> None:
    import keras

    trainers.set_seed(0)
    x = np.random.normal(size=(8, 2)).astype("f4")
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    best = str(root / "best.weights.h5")
    callbacks = [
        keras.callbacks.CSVLogger(root / "epochs.csv"),
        keras.callbacks.ModelCheckpoint(best, "loss", save_best_only=True, save_weights_only=True),
    ]
    options = {"callbacks": callbacks, "save_every": 2, "verbose": 0}
    trainers.fit(model, x, x[:, 0], 4, epochs=3, logdir=root / "run", **options)


def _fork(root: Path) -> None:
    trainers.fork(root / "parent", root / "run", 4)


def _parent_and_empty_folder(root: Path) -> None:
    _own_loop(root, "parent")
    (root / "run").mkdir()


class Job(NamedTuple):
    """`prepare` meets no fault. `module` is imported once, for all attempts."""

    calls: list[Call]
    prepare: Call = lambda root: None
    module: str = "trainers.own.run"


JOBS = {
    "run": Job([_own_loop]),
    "fork": Job([_fork, _own_loop], functools.partial(_own_loop, name="parent")),
    "fork-in-place": Job([_fork, _own_loop], _parent_and_empty_folder),
    "rewind": Job(
        [lambda root: rewind(root / "run", 2), functools.partial(_own_loop, steps=4, last=3)],
        functools.partial(_own_loop, last=3),
    ),
    # These come last, since the others are quicker without TensorFlow.
    "trainer": Job([_trainer], module="trainers.trainer"),
    "fit": Job([_fit], module="trainers.fitting.interface"),
}


class Fault(NamedTuple):
    """What a fault has left, and the number of the job's call that it hit."""

    name: str
    call: int
    image: Image


def _record(job: str, root: Path) -> tuple[list[Fault], list[str]]:
    """Runs a job unbroken. Returns what kills and power cuts could leave, and its operations."""
    faults: dict[object, Fault] = {}
    operations: list[str] = []

    def note(operation: str) -> None:
        operations.append(operation)
        for name, image in disk.images():
            faults.setdefault(
                (number, *image.items()), Fault(f"{name} at {operation}", number, image)
            )

    disk = Disk(root, note)
    for number, call in enumerate(JOBS[job].calls):
        disk.announce(f"the start of call {number + 1}")
        call(root)
    disk.announce("the end")
    return list(faults.values()), [name for name in operations if not name.startswith("the ")]


def _fail(job: str, root: Path, at: int) -> tuple[str, int]:
    """Runs a job in which one operation fails. Returns that, and the call to go on from."""
    count, failed = itertools.count(), ["no operation"]

    def fail(operation: str) -> None:
        if next(count) == at:
            failed[0] = operation
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    Disk(root, fail)
    number = 0
    with contextlib.suppress(OSError, RuntimeError), warnings.catch_warnings(action="ignore"):
        for number in range(len(JOBS[job].calls)):
            JOBS[job].calls[number](root)
    return failed[0], number


def _prepare(job: str, root: Path) -> None:
    JOBS[job].prepare(root)


def _restart(job: str, root: Path, call: int, unbroken: Path) -> list[str]:
    """Finishes a job, and returns how it differs from the unbroken one."""
    try:
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as warned:
            for each in JOBS[job].calls[call:]:
                each(root)
        found = [str(x.message) for x in warned if issubclass(x.category, UserWarning)]
        return found + list(_differences(unbroken, root))
    except Exception as error:
        return [repr(error)]


def _differences(unbroken: Path, root: Path) -> Iterator[str]:
    ours, theirs = unbroken / "run", root / "run"
    last = Checkpoint.open(ours).step
    if (step := Checkpoint.open(theirs).step) != last:
        yield f"it ends at step {step}"
    difference = diff(ours, theirs, step=last)
    for part in (difference.settings, difference.curves, difference.unpaired, difference.variables):
        yield from (f"{key}: {how}" for key, how in part.items())
    hparams = [{name: run.hparams for name, run in read_runs(x).items()} for x in (ours, theirs)]
    if hparams[0] != hparams[1]:
        yield f"the hparams are {hparams[1]}"
    for name in ("epochs.csv", "best.weights.h5", "run/config.json", "run/fork.json"):
        contents = [path.exists() and path.read_bytes() for path in (unbroken / name, root / name)]
        if contents[0] != contents[1]:
            yield f"{name} differs"


def _in_child(function: Callable, *args: Any) -> Any:
    """Forks, which saves the imports. So this process must never have run TensorFlow."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), gc.freeze) as pool:
        return pool.submit(function, *args).result()


def trials(job: str, folder: Path, every: int = 1) -> Iterator[tuple[str, list[str]]]:
    """Yields each fault's name, and what differs after the restart. It tries one in `every`."""
    root, start, unbroken = (folder.resolve() / name for name in ("root", "start", "unbroken"))
    root.mkdir()
    importlib.import_module(JOBS[job].module)
    _in_child(_prepare, job, root)
    shutil.copytree(root, start)
    faults, operations = _in_child(_record, job, root)
    root.rename(unbroken)
    for name, call, image in faults[::-every][::-1]:
        lay_out(image, root)
        yield name, _in_child(_restart, job, root, call, unbroken)
    for at in range(0, len(operations), every):
        shutil.rmtree(root)
        shutil.copytree(start, root)
        operation, call = _in_child(_fail, job, root, at)
        yield f"an error at {operation}", _in_child(_restart, job, root, call, unbroken)


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/fault-campaign", description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(JOBS)}")
    parser.add_argument("--every", type=int, default=1, help="try only one fault in so many")
    flags = parser.parse_args()
    if unknown := set(flags.jobs) - JOBS.keys():
        parser.error(f"there is no job {unknown.pop()!r}; choose from {', '.join(JOBS)}")
    total = 0
    for job in flags.jobs or JOBS:
        count = bad = 0
        with tempfile.TemporaryDirectory() as folder:
            for name, differences in trials(job, Path(folder), flags.every):
                count, bad = count + 1, bad + bool(differences)
                if differences:
                    print(f"{job}, after {name}: {'; '.join(differences)}", flush=True)
        print(f"{job}: {bad} of {count} restarts differ from the unbroken job.", flush=True)
        total += bad
    return bool(total)


if __name__ == "__main__":
    raise SystemExit(main())
