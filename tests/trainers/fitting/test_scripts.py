"""Scripts in which callbacks, data and models share things, as people write them."""

import collections
import datetime
import pathlib
import signal

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks

from tests.trainers.fitting.problems import (
    Crash,
    CrashAt,
    Sequence,
    Stepping,
    X,
    Y,
    assert_close,
    assert_same,
    classifier,
    dataset,
    keras_fit,
    only_tensorflow,
    our_fit,
)
from trainers import TrainingError

pytestmark = pytest.mark.filterwarnings("error::trainers.ResumeWarning")


def test_what_a_callback_changes_outside_its_attributes_is_saved(tmp_path):
    def script(name, *more):
        losses, calls = [], 0

        class Decay(callbacks.Callback):
            epochs = []  # noqa: RUF012
            ends = 0

            def on_epoch_begin(self, epoch, logs=None):
                self.began = datetime.datetime(2020, 1, 1 + epoch)
                self.seen = collections.defaultdict(list)

            def on_epoch_end(self, epoch, logs=None):
                nonlocal calls
                calls += 1
                self.seen[epoch].append(calls)
                Decay.ends += 1
                losses.append(logs["loss"])
                self.epochs.append((self.began - datetime.datetime(2020, 1, 1), pathlib.Path("a")))

        run = {"epochs": 3, "batch_size": 8, "save_every": 4, "logdir": tmp_path / name}
        history = our_fit(classifier(), x=X, y=Y, callbacks=[Decay(), *more], **run)
        assert losses == history.history["loss"]
        assert calls == Decay.ends == 3
        assert Decay.epochs == [(datetime.timedelta(day), pathlib.Path("a")) for day in range(3)]

    with pytest.raises(Crash):
        script("run", CrashAt("on_train_batch_end", 10))
    script("run")
    script("run")


@pytest.mark.parametrize("where", ["closure", "loss", "step"])
def test_a_number_that_a_callback_changes_takes_effect_and_is_saved(where, tmp_path):
    def script(*more):
        weight = 1.0

        class Weighed(keras.Loss):
            def call(self, y, p):
                return 0 * p[:, 0] + self.weight

        class Model(Stepping, keras.Sequential):
            def advance(self, batch):
                return {"weight": weight}

        def double(epoch, logs):
            nonlocal weight
            weight *= 2
            vars(model)["loss"].weight = weight

        model = (Model if where == "step" else keras.Sequential)(classifier().layers)
        loss = (lambda y, p: 0 * p[:, 0] + weight) if where == "closure" else Weighed()
        loss.weight = 1.0
        model.build((None, 4))
        model.compile("sgd", loss)
        found = [callbacks.LambdaCallback(on_epoch_end=double), *more]
        run = {"epochs": 3, "validation_data": (X, Y), "logdir": tmp_path}
        return our_fit(model, x=X, y=Y, callbacks=found, **run).history

    with pytest.raises(Crash):
        script(CrashAt("on_epoch_begin", 3))
    history = script()
    assert history["weight" if where == "step" else "loss"] == [1, 2, 4]
    assert history["val_loss"] == [1, 2, 4]


class Scaled(Sequence):
    def __init__(self):
        super().__init__()
        self.scale = 1.0

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x * self.scale, y


@pytest.mark.parametrize("kind", ["dataset", "py_dataset"])
@pytest.mark.parametrize("hook", ["on_epoch_begin", "on_epoch_end"])
@pytest.mark.long
def test_a_callback_may_steer_the_data(kind, hook, tmp_path):
    def script(fit, *more, **options):
        model, scale, scaled = classifier(), tf.Variable(1.0), Scaled()

        def steer(epoch, logs):
            scaled.scale /= 2
            scale.assign(scale / 2)

        data = dataset().batch(8).map(lambda x, y: (x * scale, y)) if kind == "dataset" else scaled
        found = [callbacks.LambdaCallback(**{hook: steer}), *more]
        return fit(model, x=data, epochs=3, callbacks=found, **options)

    for crash in (CrashAt("on_train_batch_end", 5), CrashAt("on_train_batch_end", 10)):
        with pytest.raises(Crash):
            script(our_fit, crash, logdir=tmp_path, save_every=4)
    assert_close(script(our_fit, logdir=tmp_path, save_every=4), script(keras_fit))


def test_a_value_is_filled_or_replaced_as_the_callback_did_it(tmp_path):
    def script():
        whole, counts = [1, 2, 3], np.zeros(2)
        part, alias = whole, counts

        def shrink(epoch, logs):
            nonlocal part
            part, counts[epoch] = part[:-1], 1

        found = [callbacks.LambdaCallback(on_epoch_end=shrink)]
        our_fit(classifier(), x=X, y=Y, epochs=2, callbacks=found, logdir=tmp_path)
        return whole, part, alias.tolist()

    assert script() == script() == ([1, 2, 3], [1], [1, 1])


def test_a_callback_may_reshuffle_data_that_does_so_itself(tmp_path):
    class Reshuffled(Sequence):
        def on_epoch_end(self):
            np.random.shuffle(self.batches)

    def script(name, *more):
        data = Reshuffled()
        again = callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: data.on_epoch_end())
        run = {"epochs": 4, "save_every": 4, "logdir": tmp_path / name}
        return our_fit(classifier(), x=data, callbacks=[again, *more], **run)

    for count in (9, 5):
        with pytest.raises(Crash):
            script("broken", CrashAt("on_train_batch_end", count))
    assert_same(script("broken"), script("unbroken"))


class Noisy(Sequence):
    def __init__(self, rng):
        super().__init__()
        self.rng = rng

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + self.rng.normal(size=x.shape), y


def test_training_and_validation_data_may_share_a_generator(tmp_path):
    def script(name, *more):
        rng = np.random.default_rng(0)
        run = {"epochs": 4, "save_every": 4, "logdir": tmp_path / name, "callbacks": more}
        return our_fit(classifier(), x=Noisy(rng), validation_data=Noisy(rng), **run)

    with pytest.raises(Crash):
        script("broken", CrashAt("on_train_batch_end", 10))
    with pytest.raises(KeyboardInterrupt):
        script(
            "broken", CrashAt("on_test_batch_end", 8, lambda: signal.raise_signal(signal.SIGINT))
        )
    assert_same(script("broken"), script("unbroken"))


def test_a_phase_keeps_the_weights_that_it_loaded_from_a_file_which_it_overwrites(tmp_path):
    def script(name, *more):
        model, file = classifier(), tmp_path / f"{name}.weights.h5"
        saver = callbacks.ModelCheckpoint(file, save_weights_only=True)
        our_fit(model, x=X, y=Y, logdir=tmp_path / name, callbacks=[saver])
        model.load_weights(file)
        return our_fit(model, x=X, y=Y, logdir=tmp_path / name, callbacks=[saver, *more])

    with pytest.raises(Crash):
        script("broken", CrashAt("on_epoch_end", 1))
    assert_same(script("broken"), script("unbroken"))


def test_a_second_model_does_not_get_the_run_of_the_first(tmp_path):
    def trial(model, rows=slice(0, 20), **options):
        return our_fit(model, x=dataset(X[rows], Y[rows]).batch(8), logdir=tmp_path, **options)

    first = trial(classifier())
    with pytest.raises(TrainingError, match=r"data: .*tensors.* has changed"):
        trial(classifier(), slice(20, 40))
    with pytest.raises(
        TrainingError, match=r"learning_rate was 0.01 and is now 0.5, and no step remains"
    ):
        trial(classifier(keras.optimizers.SGD(0.5)))
    other = classifier()
    other.weights[1].assign([1, 2, 3])
    with pytest.raises(TrainingError, match="starting weights differ, from those of another model"):
        trial(other)
    assert_same(trial(classifier()), first)
    assert_same(trial(other, allow_changes=True), first)


@only_tensorflow
def test_a_model_with_a_ragged_input_is_trained(tmp_path):
    class Padding(keras.Layer):
        def call(self, x):
            return x.to_tensor(shape=[None, 4])

        def compute_output_shape(self, shape):
            return (None, 4)

    def script(fit, **options):
        keras.utils.set_random_seed(0)
        inputs = keras.Input([None], ragged=True)
        model = keras.Sequential([inputs, Padding(), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        x = tf.ragged.constant([list(row[: 1 + i % 4]) for i, row in enumerate(X)], tf.float32)
        return fit(model, x=x, y=Y, **options)

    assert_close(script(our_fit, logdir=tmp_path), script(keras_fit))
