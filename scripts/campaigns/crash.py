"""Kills a training job at seeded moments, and compares each finished run with an unbroken one.

Attempts are forked from a process that has imported TensorFlow, which saves seconds on each. They
report the phases that they enter and leave, so that a kill can be aimed and its hit recorded.
"""

import argparse
import collections
import contextlib
import functools
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

PHASES = ("start-up", "restoring", "steps", "evaluation", "saving", "pruning")
STEPS = 200


def train(logdir: Path, reports: Connection) -> None:
    """One attempt: a job with shuffling, dropout, batch statistics and a hook that acts."""
    reports.send(("start-up", True))
    import keras
    import numpy as np
    import tensorflow as tf

    import trainers

    _report_phases(reports)
    trainers.set_seed(0)
    x = np.random.normal(size=(250, 8)).astype(np.float32)
    data = tf.data.Dataset.from_tensor_slices((x, np.sin(x.sum(axis=1, keepdims=True))))
    layers = keras.layers
    hidden = [layers.Dense(32, "relu"), layers.BatchNormalization(), layers.Dropout(0.2)]
    model = keras.Sequential([keras.Input((8,)), *hidden, layers.Dense(1)])
    optimizer = keras.optimizers.Adam(0.03)

    def error(batch: tuple, training: bool = False) -> dict:
        return {"loss": tf.reduce_mean((model(batch[0], training=training) - batch[1]) ** 2)}

    def train_step(batch: tuple) -> dict:
        with tf.GradientTape() as tape:
            results = error(batch, training=True)
        optimizer.apply(tape.gradient(results, model.trainable_weights), model.trainable_weights)
        return results

    trainers.Trainer(
        train_step,
        data.shuffle(250).batch(16),
        {"model": model, "optimizer": optimizer},
        logdir=logdir,
        evaluate=trainers.Evaluator(error, data.batch(16)),
        hooks=[
            trainers.ReduceLROnPlateau(optimizer, "loss", 0.5, patience=1, min_delta=0.01),
            trainers.WeightHistograms(model),
        ],
        log_every=7,
        save_every=11,
        quiet=True,
    ).train(steps=STEPS)


def _report_phases(reports: Connection) -> None:
    from checkpointing import CheckpointManager
    from checkpointing.saver import Saver
    from trainers import Evaluator, Trainer

    def wrap(owner: type, name: str, phase: str) -> None:
        method = getattr(owner, name)

        @functools.wraps(method)
        def reporting(*args: Any, **kwargs: Any) -> Any:
            reports.send((phase, True))  # Short enough to be atomic between threads.
            try:
                return method(*args, **kwargs)
            finally:
                reports.send((phase, False))

        setattr(owner, name, reporting)

    wrap(CheckpointManager, "restore", "restoring")
    wrap(Trainer, "_run_steps", "steps")
    wrap(Evaluator, "__call__", "evaluation")
    wrap(Saver, "commit", "saving")
    wrap(Saver, "prune", "pruning")


class Campaign:
    def __init__(self, folder: Path, seed: int) -> None:
        self._folder = folder
        self._random = random.Random(seed)
        self._processes = multiprocessing.get_context("forkserver")
        self._processes.set_forkserver_preload(["trainers.testing", "trainers.hooks"])
        self._durations: dict[str, list[float]] = collections.defaultdict(list)
        self.hits: collections.Counter[str] = collections.Counter()
        self.kills = self.runs = 0
        self.differences: list[str] = []

    def run(self, kills: int) -> None:
        self._attempt(self._folder / "unbroken", aim=None)
        while self.kills < kills:
            logdir = self._folder / f"run{self.runs}"
            while not self._attempt(logdir, PHASES[self.kills % 6] if self.kills < kills else None):
                self.kills += 1
            self.runs += 1
            self.differences += [f"{logdir.name}: {found}" for found in self._compare(logdir)]

    def _attempt(self, logdir: Path, aim: str | None) -> bool:
        """Starts the job, and kills it in the phase `aim`. Returns whether it finished first."""
        reports, sender = self._processes.Pipe(duplex=False)
        process = self._processes.Process(target=train, args=(logdir, sender))
        process.start()
        sender.close()
        to_pass = self._random.randrange({"start-up": 1, "restoring": 2, "steps": 12}.get(aim, 4))
        delay = self._random.random() * statistics.median(self._durations[aim] or [0])
        entered: dict[str, float] = {}
        with reports, contextlib.suppress(EOFError):
            while True:
                phase, enters = reports.recv()
                if phase == "steps" and "start-up" in entered:
                    self._durations["start-up"].append(time.monotonic() - entered.pop("start-up"))
                if not enters:
                    self._durations[phase].append(time.monotonic() - entered.pop(phase))
                    continue
                entered[phase] = time.monotonic()
                if phase == aim and (to_pass := to_pass - 1) == -1:
                    time.sleep(delay)
                    process.kill()
        process.join()
        if process.exitcode > 0:
            raise RuntimeError(f"An attempt in {logdir} failed by itself.")
        if process.exitcode:
            # Saving and pruning run beside the steps; the rarer phase gets the credit.
            self.hits[max(entered, key=PHASES.index, default="between phases")] += 1
        return process.exitcode == 0

    def _compare(self, logdir: Path) -> list[str]:
        from trainers.testing import curve_differences

        ours, theirs = saved_tensors(self._folder / "unbroken"), saved_tensors(logdir)
        unequal = [f"{key} differs" for key in ours | theirs if ours.get(key) != theirs.get(key)]
        return unequal + list(curve_differences(self._folder / "unbroken", logdir))


def saved_tensors(logdir: Path) -> dict[str, bytes]:
    """The last checkpoint's variables, by TensorFlow's own reader."""
    import numpy as np
    import tensorflow as tf

    reader = tf.train.load_checkpoint(tf.train.latest_checkpoint(logdir / "checkpoints"))
    keys = [key for key in reader.get_variable_to_shape_map() if key.endswith("VARIABLE_VALUE")]
    return {key: np.asarray(reader.get_tensor(key)).tobytes() for key in keys}


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/crash-campaign", description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with tempfile.TemporaryDirectory() as folder:
        campaign = Campaign(Path(folder), flags.seed)
        campaign.run(flags.kills)
    hits = ", ".join(f"{phase} {count}" for phase, count in campaign.hits.most_common())
    print(f"{campaign.kills} kills in {campaign.runs} runs: {hits}.")
    print(*campaign.differences or ["No difference from the unbroken run."], sep="\n")
    return bool(campaign.differences)


if __name__ == "__main__":
    raise SystemExit(main())
