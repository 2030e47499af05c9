"""Runs that earlier releases wrote still open and resume. Never write a stored run again.

`python -m tests.test_stored_runs FOLDER` writes one, for a new format version.
"""

import shutil
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from checkpointing import CheckpointManager, Keep
from checkpointing.format import manifest
from summaries import read_runs
from trainers import EarlyStopping, Evaluator, Trainer, set_seed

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


def test_the_current_format_has_a_stored_run():
    assert (STORED / f"format-{manifest.FORMAT}").is_dir()


@pytest.mark.filterwarnings("ignore:The resume may not be bit-exact", "error:The data at step")
@pytest.mark.parametrize("stored", sorted(STORED.glob("format-*")), ids=lambda path: path.name)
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

    for side in ("train", "eval"):
        ours, fresh = (read_runs(f)[side].scalars("loss") for f in (logdir, tmp_path / "fresh"))
        assert ours.steps.tolist() == fresh.steps.tolist()
        # It may come from another processor, and then differs in the last bits.
        np.testing.assert_allclose(ours.values, fresh.values, rtol=1e-3)


if __name__ == "__main__":
    for steps in (5, 10):  # With a restart, and a provisional end.
        make(sys.argv[1]).train(steps=steps)
