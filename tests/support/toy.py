"""A regression small enough to train in many variations."""

import numpy as np
import tensorflow as tf

from summaries import read_run
from trainers import Evaluator, Trainer, set_seed

ROWS = np.random.default_rng(0).normal(size=(22, 3)).astype(np.float32)
"""In batches of 5, an epoch has 5 steps, and its last batch has 2 rows."""


def rows():
    return tf.data.Dataset.from_tensor_slices(ROWS)


def shuffled():
    return rows().shuffle(len(ROWS)).batch(5)


def toy(logdir=None, data=shuffled, *, seed=0, **options):
    """A Trainer whose step has momentum, noise and a schedule. `data` makes its data."""
    set_seed(seed)
    w, velocity = tf.Variable(tf.random.normal([2])), tf.Variable(tf.zeros(2), trainable=False)

    def error(batch):
        return tf.reduce_mean((tf.linalg.matvec(batch[:, :2], w) - batch[:, 2]) ** 2)

    def train_step(batch):
        batch = (ROWS if batch is None else batch) + 0.1 * trainer.rng.normal([3])
        with tf.GradientTape() as tape:
            loss = error(batch)
        velocity.assign(0.5 * velocity + tape.gradient(loss, w))
        w.assign_sub(velocity / tf.cast(10 + trainer.step_tensor, tf.float32))
        return {"loss": loss, "step": trainer.step_tensor}

    evaluate = Evaluator(lambda batch: {"loss": error(batch)}, rows().batch(8))
    defaults = {"evaluate": evaluate, "log_every": 3, "quiet": True, "logdir": logdir}
    trainer = Trainer(train_step, data(), {"w": w, "velocity": velocity}, **defaults | options)
    return trainer


def weights(trainer):
    return trainer.state["w"].numpy().tobytes()


def steps_of(folder, tag="loss"):
    return read_run(folder).scalars(tag).steps.tolist()


def files(folder):
    """The content of each file that holds events or checkpoints."""
    paths = [*folder.glob("*/events.*"), *folder.glob("checkpoints/*/*")]
    return {path: path.read_bytes() for path in paths}
