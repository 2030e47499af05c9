"""`fit` under the strategy in whose scope the model was made."""

import os
import pickle
import signal
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support.jobs import exit_code, forked, run_forked, run_isolated
from tests.trainers.distribution.test_cluster import WORKERS, join
from tests.trainers.fitting.problems import (
    Crash,
    CrashAt,
    X,
    Y,
    assert_close,
    assert_same,
    classifier,
    dataset,
    dropout,
    keras_fit,
    our_fit,
)
from trainers.cli.setup import make_strategy


def on_two_replicas(folder):
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])

    def run(train, *hidden, **more):
        with strategy.scope():
            model = classifier("adam", *hidden)
        # The last batch of the validation has fewer rows than there are replicas.
        data = {"x": X, "y": Y, "batch_size": 8, "validation_data": (X[:17], Y[:17]), "epochs": 2}
        return train(model, **data, **more)

    assert_close(run(our_fit), run(keras_fit))

    def distributed(how):
        with strategy.scope():
            model = classifier(jit_compile=how is our_fit)
        data = strategy.distribute_datasets_from_function(
            lambda _: dataset(X[:40], Y[:40]).batch(4)
        )
        return how(model, x=data, epochs=2)

    assert_close(distributed(our_fit), distributed(keras_fit))

    hidden, saving = (keras.layers.BatchNormalization, dropout), {"logdir": folder, "save_every": 4}
    with pytest.raises(Crash):
        run(our_fit, *hidden, **saving, callbacks=[CrashAt("on_train_batch_end", 9)])
    assert_same(run(our_fit, *hidden, **saving), run(our_fit, *hidden))


@pytest.mark.slow
def test_mirrored_replicas_give_the_numbers_of_keras_and_resume(tmp_path):
    run_forked(on_two_replicas, tmp_path)


DATA = {"x": X, "y": Y, "batch_size": 8, "validation_data": (X[:17], Y[:17]), "epochs": 2}


def worker(index, logdir, stop_at):
    join(WORKERS, "worker", index)
    with make_strategy("multi-worker", peer_timeout=100).scope():
        model = classifier("adam")
    count = stop_at if index == 1 else 0
    stop = CrashAt("on_train_batch_end", count, lambda: os.kill(os.getpid(), signal.SIGTERM))
    history = our_fit(model, **DATA, logdir=logdir, callbacks=[stop])
    Path(f"{logdir}.{index}").write_bytes(pickle.dumps((history.history, model.get_weights())))


def on_two_workers(folder):
    def job(name, stop_at=0):
        logdir = Path(folder, name)
        with (
            forked(worker, 0, logdir, stop_at) as chief,
            forked(worker, 1, logdir, stop_at) as other,
        ):
            return [exit_code(chief), exit_code(other)]

    assert job("unbroken") == [0, 0]
    assert job("broken", stop_at=8) == [-signal.SIGTERM] * 2
    assert job("broken") == [0, 0]
    first, *others = (pickle.loads(file.read_bytes()) for file in Path(folder).glob("*.[01]"))
    np.testing.assert_equal(others, [first] * 3)
    for key, values in keras_fit(classifier("adam"), **DATA).history.items():
        np.testing.assert_allclose(first[0][key], values, rtol=1e-5)


@pytest.mark.slow
def test_workers_agree_with_one_device_and_resume(tmp_path):
    run_isolated(on_two_workers, tmp_path)
