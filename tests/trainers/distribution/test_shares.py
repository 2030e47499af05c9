"""Workers that divide the files of one dataset. Row i alone moves weight i."""

import os
import shutil
import signal
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from scripts.benchmarks import shares
from scripts.campaigns.crash import saved_tensors
from tests.support.jobs import exit_code, forked, run_forked, run_isolated
from tests.trainers.distribution.test_cluster import LOST_A_PEER, WORKERS, join
from trainers import ResumeWarning, Trainer, TrainingError, fit, replica_loss, set_seed
from trainers.cli.setup import make_strategy
from trainers.testing import curve_differences

pytestmark = pytest.mark.slow
LENGTHS = [19, 5, 10]
ROWS, BATCH = sum(LENGTHS), 6


def dataset(folder):
    noise = keras.layers.GaussianNoise(0.1)

    def parse(record):
        row = tf.one_hot(tf.strings.to_number(record, tf.int32), ROWS)
        return row, noise(tf.ones([1]), training=True)

    paths = tf.data.Dataset.list_files(f"{folder}/*.tfrecord")
    return paths.interleave(tf.data.TFRecordDataset, 2).map(parse).shuffle(8).batch(BATCH)


def with_trainer(folder, logdir, strategy, suffer):
    with strategy.scope():
        uses = tf.Variable(tf.zeros(ROWS), trainable=False, aggregation=tf.VariableAggregation.SUM)
        w = tf.Variable(tf.zeros([ROWS, 1]))
        optimizer = keras.optimizers.SGD(0.1, 0.5)

    def step(x, y):
        with tf.GradientTape() as tape:
            scaled = replica_loss(loss := tf.reduce_mean((x @ w - y) ** 2))
        optimizer.apply(tape.gradient(scaled, [w]), [w])
        uses.assign_add(tf.reduce_sum(x, 0))
        return {"loss": loss}

    state = {"uses": uses, "w": w, "optimizer": optimizer}
    options = {"hooks": [lambda report: suffer(report.step)], "log_every": 1, "save_every": 4}
    trainer = Trainer(step, dataset(folder), state, logdir=logdir, strategy=strategy, **options)
    assert trainer.train(epochs=3).step == 3 * -(-ROWS // BATCH)
    assert uses.numpy().tolist() == [3] * ROWS


def with_fit(folder, logdir, strategy, suffer):
    with strategy.scope():
        dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        (model := keras.Sequential([keras.Input([ROWS]), dense])).compile("sgd", "mse")
    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 / (epoch + 1)),
        keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda *_: suffer(int(model.optimizer.iterations.numpy()))
        ),
    ]
    data = {"x": dataset(folder).repeat(), "steps_per_epoch": 5, "validation_data": dataset(folder)}
    data["shuffle"] = False
    fit(model, **data, epochs=3, callbacks=callbacks, verbose=0, logdir=logdir, save_every=4)
    assert np.count_nonzero(model.get_weights()[0]) == ROWS


def suffer(step):
    if os.environ.get("DIES_AT") == str(step):
        os.kill(os.getpid(), signal.SIGKILL)


def work(index, folder, name, programs, dies):
    join(WORKERS, "worker", index)
    os.environ["DIES_AT"] = "11" if dies and index else ""
    strategy = make_strategy("multi-worker", peer_timeout=100)
    try:
        for program in programs:
            set_seed(0)
            program(folder, f"{folder}/{name}/{program.__name__}", strategy, suffer)
    except TrainingError:
        os._exit(LOST_A_PEER)


def job(*arguments, dies=False):
    with forked(work, 0, *arguments, dies) as chief, forked(work, 1, *arguments, dies) as other:
        return [exit_code(chief), exit_code(other)]


def go_on_alone(folder):
    strategy = tf.distribute.MirroredStrategy()
    set_seed(0)
    with pytest.warns(ResumeWarning, match="replicas was 2"):
        with_trainer(folder, f"{folder}/alone", strategy, suffer)


def kill_and_resume(folder):
    for number, rows in enumerate(np.split(np.arange(ROWS), np.cumsum(LENGTHS)[:-1])):
        with tf.io.TFRecordWriter(f"{folder}/{number}.tfrecord") as writer:
            for row in rows:
                writer.write(str(row))
    programs = [with_trainer, with_fit]
    assert job(folder, "unbroken", programs) == [0, 0]
    for program in programs:
        assert job(folder, "killed", [program], dies=True) == [LOST_A_PEER, -signal.SIGKILL]
    shutil.copytree(f"{folder}/killed/with_trainer", f"{folder}/alone")

    assert job(folder, "killed", programs) == [0, 0]
    run_forked(go_on_alone, folder)

    for program in programs:
        unbroken, killed = (Path(folder, x, program.__name__) for x in ("unbroken", "killed"))
        assert not list(curve_differences(unbroken, killed))
        assert saved_tensors(killed) == saved_tensors(unbroken)


def test_unequal_shares_use_each_row_once_an_epoch_and_resume_exactly(tmp_path):
    run_isolated(kill_and_resume, tmp_path)


def count_rows(folder):
    shares.write_files(folder, 64)
    kinds = ["`TFRecordDataset`", "`list_files`, `interleave`", "NumPy arrays"]
    for count in (1, 2, 4):
        assert shares.measure(count, folder, kinds) == [dict.fromkeys(kinds, 64 // count)] * count


def test_each_of_one_two_and_four_workers_reads_only_its_share(tmp_path):
    run_isolated(count_rows, tmp_path)
