"""Runs that earlier releases wrote still open and resume. Never write a stored run again.

`python -m tests.test_stored_runs` writes those of a new format version.
"""

import contextlib
import dataclasses
import shutil
import sys
from collections import Counter, deque, namedtuple
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

from checkpointing import CheckpointManager, Keep
from checkpointing.format import manifest
from summaries import read_runs
from trainers import Arrays, EarlyStopping, Evaluator, Run, Trainer, fit, set_seed

STORED = Path(__file__).with_name("stored")


def make(logdir):
    set_seed(3)
    layers = [keras.layers.Dense(3), keras.layers.Dropout(0.3), keras.layers.Dense(1)]
    model, optimizer = keras.Sequential([keras.Input((2,)), *layers]), keras.optimizers.Adam(0.1)
    rows = tf.data.Dataset.from_tensor_slices(np.arange(30, dtype="float32").reshape(10, 3) / 32)

    def error(batch, training=False):
        return {
            "loss": tf.reduce_mean((model(batch[:, :2], training=training) - batch[:, 2:]) ** 2)
        }

    def train_step(batch):
        with tf.GradientTape() as tape:
            results = error(batch + trainer.rng.uniform([], 0, 0.1), training=True)
        optimizer.apply(tape.gradient(results, model.trainable_weights), model.trainable_weights)
        return results

    def show(report):
        report.writer.histogram("kernel", layers[0].kernel, buckets=3)
        report.writer.image("picture", layers[0].kernel)

    trainer = Trainer(
        train_step,
        rows.shuffle(10).batch(3),
        {"model": model, "optimizer": optimizer},
        logdir=logdir,
        evaluate=Evaluator(error, rows.batch(10)),
        hooks=[EarlyStopping("loss", 99), show],
        log_every=3,
        keep=Keep(last=2, best=1, metric="loss"),
        config={"rate": 0.1},
    )
    return trainer


def fit_until(logdir, epochs):
    set_seed(3)
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dropout(0.3), keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.1), "mse")
    rows = np.arange(60, dtype="float32").reshape(20, 3) / 64
    callbacks = [
        keras.callbacks.ReduceLROnPlateau(patience=2, min_delta=9),
        keras.callbacks.EarlyStopping(patience=99, restore_best_weights=True),
    ]
    options = {"validation_split": 0.2, "callbacks": callbacks, "logdir": logdir, "verbose": 0}
    return fit(model, rows[:, :2], rows[:, 2:], 3, epochs, **options).history


def loop_until(logdir, epochs, **options):
    w, totals = np.zeros(2), []
    data = Arrays(np.arange(20.0).reshape(10, 2), 3)
    with Run(logdir, {"w": w}, log_every=3, **options) as run:
        for _ in run.epochs(epochs):
            total = 0.0
            for batch in run.batches(data):
                w += (batch.mean(0) - w) / 4
                total += float(w.sum())
                run.log(size=w.sum())
            totals.append(total)
    return totals


Transition = namedtuple("Transition", "observation action")


@dataclasses.dataclass
class Agent:
    rng: np.random.Generator = dataclasses.field(default_factory=lambda: np.random.default_rng(0))
    # So long a sequence is stored by columns.
    replay: deque = dataclasses.field(default_factory=lambda: deque(maxlen=1001))
    visits: Counter = dataclasses.field(default_factory=Counter)
    latest: Transition | None = None

    def play(self, steps):
        for _ in range(steps):
            self.latest = Transition(self.rng.random(1, "float32"), int(self.rng.integers(3)))
            self.replay.append(self.latest)
            self.visits[self.latest.action] += 1
        return self


def stored_as(kind):
    folders = sorted(STORED.glob(f"{kind}-*"))
    return pytest.mark.parametrize("stored", folders, ids=lambda path: path.name)


@pytest.mark.parametrize("kind", ["format", "fit", "loop", "agent"])
def test_the_current_format_has_a_stored_run(kind):
    assert (STORED / f"{kind}-{manifest.FORMAT}").is_dir()


@pytest.mark.filterwarnings("ignore:The resume may not be bit-exact", "error:The data at step")
@stored_as("format")
def test_a_stored_run_opens_whole_and_resumes(stored, tmp_path):
    logdir = shutil.copytree(stored, tmp_path / "stored")
    runs = read_runs(logdir)
    assert runs["."].hparams == {"rate": 0.1}
    assert runs["train"].scalars("loss").steps.tolist() == [3, 6, 9, 10]
    assert runs["train"].histograms("kernel").values[-1].counts.sum() == 6
    assert runs["train"].images("picture").values[-1].numpy().shape == (2, 3, 1)
    best = runs["eval"].scalars("loss")
    manager = CheckpointManager(logdir / "checkpoints", {}, read_only=True)
    assert manager.best_step == best.steps[best.values.argmin()]

    make(logdir).train(steps=16)
    make(tmp_path / "fresh").train(steps=16)

    hparams = {name: run.hparams for name, run in read_runs(logdir).items()}
    assert hparams == {"train": {}, "eval": {"rate": 0.1}}
    for side in ("train", "eval"):
        ours, fresh = (read_runs(f)[side].scalars("loss") for f in (logdir, tmp_path / "fresh"))
        assert ours.steps.tolist() == fresh.steps.tolist()
        # It may come from another processor, and then differs in the last bits.
        np.testing.assert_allclose(ours.values, fresh.values, rtol=1e-3)


@pytest.mark.filterwarnings("ignore:The resume may not be bit-exact", "error:The data at step")
@stored_as("fit")
def test_a_stored_fit_goes_on_with_its_history_and_callbacks(stored, tmp_path):
    logdir = shutil.copytree(stored, tmp_path / "stored")
    before = read_runs(logdir)["train"].scalars("epoch_loss").wall_times

    ours, fresh = fit_until(logdir, 6), fit_until(tmp_path / "fresh", 6)

    assert read_runs(logdir)["train"].scalars("epoch_loss").wall_times[0] == before[0]
    assert ours.keys() == fresh.keys()
    assert fresh["learning_rate"][-1] < fresh["learning_rate"][0]
    for key in fresh:
        np.testing.assert_allclose(ours[key], fresh[key], rtol=1e-3)


@pytest.mark.filterwarnings("ignore:The resume may not be bit-exact")
@stored_as("loop")
def test_a_stored_loop_goes_on_in_the_middle_of_its_epoch(stored, tmp_path):
    logdir = shutil.copytree(stored, tmp_path / "stored")
    set_seed(3)

    assert loop_until(logdir, 3) == pytest.approx(loop_until(tmp_path / "fresh", 3))
    assert "Resumed at step 5, in epoch 2" in (logdir / "train.log").read_text()


@stored_as("agent")
def test_stored_plain_state_comes_back_with_its_types(stored):
    agent, expected = Agent().play(1), Agent().play(1100)
    assert CheckpointManager(stored, {"agent": agent}, read_only=True).restore() == 1100
    np.testing.assert_equal(list(agent.replay), list(expected.replay))
    assert {type(item) for item in agent.replay} == {Transition}
    assert (agent.replay.maxlen, agent.visits) == (1001, expected.visits)
    assert agent.rng.random() == expected.rng.random()


if __name__ == "__main__":
    sys.argv = sys.orig_argv = ["train.py"]  # The runs then name no path and no machine.
    with contextlib.chdir(STORED), mock.patch("socket.gethostname", return_value="host"):
        Path(f"format-{manifest.FORMAT}").mkdir()
        for steps in (5, 10):  # With a restart, and a provisional end.
            make(f"format-{manifest.FORMAT}").train(steps=steps)
        fit_until(f"fit-{manifest.FORMAT}", 2)
        set_seed(3)
        loop_until(f"loop-{manifest.FORMAT}", 1)
        loop_until(f"loop-{manifest.FORMAT}", 3, max_seconds=0)
        state = {"agent": Agent().play(1100)}
        with CheckpointManager(f"agent-{manifest.FORMAT}", state) as manager:
            manager.save(1100)
        for path in [*Path().rglob(".owner"), *Path().rglob(".lock")]:
            path.unlink()  # They name the machine.
