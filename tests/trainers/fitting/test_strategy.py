"""`fit` under the strategy in whose scope the model was made."""

import keras
import pytest
import tensorflow as tf

from tests.support.jobs import run_forked
from tests.trainers.fitting.problems import (
    Crash,
    CrashAt,
    X,
    Y,
    assert_close,
    assert_same,
    classifier,
    dropout,
    keras_fit,
    our_fit,
)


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

    hidden, saving = (keras.layers.BatchNormalization, dropout), {"logdir": folder, "save_every": 4}
    with pytest.raises(Crash):
        run(our_fit, *hidden, **saving, callbacks=[CrashAt("on_train_batch_end", 9)])
    assert_same(run(our_fit, *hidden, **saving), run(our_fit, *hidden))


@pytest.mark.slow
def test_mirrored_replicas_give_the_numbers_of_keras_and_resume(tmp_path):
    run_forked(on_two_replicas, tmp_path)
