"""Workers that each have rows of their own. Row i alone moves weight i."""

import os
import signal

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support.jobs import exit_code, forked, run_isolated
from tests.trainers.distribution.test_cluster import LOST_A_PEER, join
from trainers import Arrays, Evaluator, Trainer, TrainingError, fit, replica_loss, set_seed
from trainers.cli.setup import make_strategy
from trainers.testing import curve_differences

ROWS = 36


def shard_of(kind, strategy, index, count):
    """The first worker has more rows than the others."""
    own = np.array_split(np.arange(12, ROWS), count)[index].tolist() + [*range(12)] * (not index)
    rows = np.eye(ROWS, dtype="float32")[own], np.ones((len(own), 1), "float32")
    dataset = tf.data.Dataset.from_tensor_slices(rows).shuffle(ROWS).batch(4)
    if kind == "function":
        return strategy.distribute_datasets_from_function(lambda context: dataset)
    return Arrays(rows, 4) if kind == "arrays" else dataset


def train(index, count, folder, dies):
    join({"worker": [f"127.0.0.1:{2001 + i}" for i in range(count)]}, "worker", index)
    strategy = make_strategy("multi-worker", peer_timeout=100)

    def suffer(step):
        if dies and index and step == 9:
            os.kill(os.getpid(), signal.SIGKILL)

    for kind in ["dataset"] if "killed" in folder else ["dataset", "arrays", "function"]:
        set_seed(0)
        data = shard_of(kind, strategy, index, count)
        with strategy.scope():
            uses = tf.Variable(
                tf.zeros(ROWS), trainable=False, aggregation=tf.VariableAggregation.SUM
            )
            w = tf.Variable(tf.zeros([ROWS, 1]))
            optimizer = keras.optimizers.SGD(0.1, 0.5)

        def step(x, y, uses=uses, w=w, optimizer=optimizer):
            with tf.GradientTape() as tape:
                scaled = replica_loss(loss := tf.reduce_mean((x @ w - y) ** 2))
            optimizer.apply(tape.gradient(scaled, [w]), [w])
            uses.assign_add(tf.reduce_sum(x, 0))
            return {"loss": loss}

        evaluate = Evaluator(
            lambda x, y: {"row": tf.reduce_mean(x @ tf.range(float(ROWS))[:, None])}, data
        )
        state, hooks = {"uses": uses, "w": w, "optimizer": optimizer}, [lambda x: suffer(x.step)]
        options = {"evaluate": evaluate, "hooks": hooks, "log_every": 1, "save_every": 4}
        trainer = Trainer(
            step, data, state, logdir=f"{folder}/{kind}", strategy=strategy, **options
        )
        try:
            report = trainer.train(epochs=2)
        except TrainingError:
            os._exit(LOST_A_PEER)
        assert uses.numpy().tolist() == [2] * ROWS
        assert report.eval["row"] == pytest.approx((ROWS - 1) / 2)

    for kind in [] if "killed" in folder else ["dataset", "function"]:
        with strategy.scope():
            dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
            (model := keras.Sequential([keras.Input([ROWS]), dense])).compile("sgd", "mse")
        data = shard_of(kind, strategy, index, count)
        fit(model, data, validation_data=data, verbose=0, logdir=f"{folder}/fit {kind}")
        assert np.count_nonzero(model.get_weights()[0]) == ROWS


def job(folder, dies=False):
    with forked(train, 0, 2, folder, dies) as chief, forked(train, 1, 2, folder, dies) as other:
        return [exit_code(chief), exit_code(other)]


def train_on_shards(folder):
    assert job(f"{folder}/whole") == [0, 0]
    assert job(f"{folder}/killed", dies=True) == [LOST_A_PEER, -signal.SIGKILL]
    assert job(f"{folder}/killed") == [0, 0]
    assert not curve_differences(f"{folder}/whole/dataset", f"{folder}/killed/dataset")


@pytest.mark.slow
def test_each_row_of_unequal_shards_is_used_once_an_epoch(tmp_path):
    run_isolated(train_on_shards, tmp_path)
