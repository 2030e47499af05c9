"""Callbacks see what Keras shows them, and keep their state over a restart."""

import collections
import csv
import hashlib
import logging
import types

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks

from tests.trainers.fitting.problems import (
    VALIDATION,
    Crash,
    CrashAt,
    X,
    Y,
    assert_close,
    assert_same,
    classifier,
    keras_fit,
    our_fit,
)
from trainers import ChangedError, NonFiniteError, TrainingError
from trainers.stepper import Stepper

DATA = {"x": X, "y": Y, "batch_size": 8, "validation_data": VALIDATION}
pytestmark = pytest.mark.filterwarnings("error::trainers.ResumeWarning")


class Diary(callbacks.Callback):
    """Notes every call, and stops in the middle of the second epoch."""

    def __init__(self):
        super().__init__()
        self.calls, self.values = [], []
        for hook in dir(self):
            if hook.startswith("on_"):
                setattr(self, hook, self._noting(hook))

    def _noting(self, hook):
        def note(*args, logs=None):
            *numbers, logs = (*args, logs) if logs is not None else args
            self.calls.append((hook, *numbers, list(logs)))
            self.values += logs.values()
            if (hook, *numbers) == ("on_train_batch_end", 3) and len(self.calls) > 16:
                self.model.stop_training = True

        return note


@pytest.mark.parametrize("group", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_callback_gets_the_calls_and_logs_that_keras_gives_it(group):
    ours, theirs = Diary(), Diary()
    data = DATA | {"validation_data": (X[:16], Y[:16]), "epochs": 3}
    for train, diary in ((our_fit, ours), (keras_fit, theirs)):
        train(classifier(steps_per_execution=group), **data, callbacks=[diary])
    assert ours.calls == theirs.calls
    assert ours.calls.count(("on_epoch_begin", 2, [])) == 0
    np.testing.assert_allclose(ours.values, theirs.values, rtol=1e-5)
    assert ours.params == theirs.params


def test_steps_run_in_blocks_unless_a_callback_wants_each(tmp_path, monkeypatch):
    counts, run = [], Stepper.blocks
    monkeypatch.setattr(Stepper, "blocks", lambda *args: counts.append(args[-1]) or run(*args))
    idle = [
        callbacks.ModelCheckpoint(tmp_path / "last.weights.h5", save_weights_only=True),
        callbacks.TensorBoard(tmp_path / "board", write_graph=False),
    ]
    our_fit(classifier(), x=X, y=Y, batch_size=1, epochs=2, verbose=1, callbacks=idle)
    assert 0 < len(counts) < 30


def everything(folder):
    """Validation gets worse after a while, so that each of these has something to do."""
    return [
        callbacks.SwapEMAWeights(swap_on_epoch=True),
        callbacks.LearningRateScheduler(lambda epoch, rate: rate * 1.1),
        callbacks.ReduceLROnPlateau(patience=1, factor=0.5, min_delta=0.02, cooldown=2),
        callbacks.EarlyStopping(patience=3, min_delta=0.01, restore_best_weights=True),
        callbacks.ModelCheckpoint(
            folder / "best.weights.h5", save_best_only=True, save_weights_only=True
        ),
        callbacks.CSVLogger(folder / "log.csv"),
    ]


def train_with_everything(train, folder, *more, **arguments):
    folder.mkdir(exist_ok=True)
    model = classifier(keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5))
    data = DATA | {"validation_data": (X, np.where(np.arange(44) % 2, Y, 0)), "epochs": 20}
    return train(model, **data | arguments, callbacks=[*more, *everything(folder)])


def best_weights(folder):
    model = classifier()
    model.optimizer = None
    model.load_weights(folder / "best.weights.h5")
    return model.get_weights()[0]


def rows(file):
    return list(csv.DictReader(file.read_text().splitlines()))


def test_the_callbacks_of_keras_do_the_same_and_survive_restarts(tmp_path):
    theirs = train_with_everything(keras_fit, tmp_path / "keras")
    assert 5 < len(theirs.epoch) < 20
    folder = tmp_path / "ours"
    ours = {"logdir": folder / "run", "save_every": 10}
    train_with_everything(our_fit, folder, epochs=2, **ours)  # Its end must leave no trace.
    crash = CrashAt("on_test_end", len(theirs.epoch) - 3)
    with pytest.raises(Crash):
        train_with_everything(our_fit, folder, crash, **ours)
    for _ in range(2):  # The second time, there is nothing left to train.
        assert_close(train_with_everything(our_fit, folder, **ours), theirs)
        np.testing.assert_allclose(best_weights(folder), best_weights(tmp_path / "keras"), 1e-4)
        found, expected = rows(folder / "log.csv"), rows(tmp_path / "keras" / "log.csv")
        assert [(row["epoch"], *row) for row in found] == [(row["epoch"], *row) for row in expected]


def test_model_checkpoint_ends_with_the_best_file_of_an_unbroken_run(tmp_path):
    def train(name, *more, save_every=13):
        file, model = tmp_path / f"{name}.weights.h5", classifier(keras.optimizers.SGD(3.0))
        saver = callbacks.ModelCheckpoint(file, save_best_only=True, save_weights_only=True)
        run = {"logdir": tmp_path / name, "save_every": save_every}
        our_fit(model, **DATA, epochs=5, callbacks=[saver, *more], **run)
        model.load_weights(file)
        return saver.best, model.get_weights()[0].tolist()

    with pytest.raises(Crash):
        train("broken", CrashAt("on_train_batch_end", 19), save_every=20)  # Nothing is saved yet.
    with pytest.raises(Crash):
        train("broken", CrashAt("on_train_batch_end", 25))

    assert train("broken") == train("whole")


def test_a_csv_file_that_runs_share_has_each_epoch_once(tmp_path):
    file = tmp_path / "all.csv"

    def train(name, *more):
        logger = callbacks.CSVLogger(file, append=True)
        arguments = {"epochs": 2, "logdir": tmp_path / name, "callbacks": [logger, *more]}
        our_fit(classifier(), x=X, y=Y, **arguments)

    for name in "ab":
        with pytest.raises(Crash):
            train(name, CrashAt("on_epoch_end", 1))  # The row is written, the checkpoint is not.
        train(name)
    train("a")
    assert [row["epoch"] for row in rows(file)] == ["0", "1", "0", "1"]


class Noise(callbacks.Callback):
    """Has many kinds of state, and no `state_dict`."""

    def __init__(self, scale, strength):
        super().__init__()
        self.settings, self.strength = types.SimpleNamespace(scale=scale), strength
        self.seen = types.SimpleNamespace(batches=0)
        self.log = logging.getLogger("noise")
        self.rng = np.random.default_rng(0)
        self.recent = collections.deque(maxlen=4)
        self.by_epoch = collections.defaultdict(list)
        self.total = np.zeros(3)

    def on_train_begin(self, logs=None):
        self.first_bias = self.model.weights[1].numpy()
        self.model.weights[1].assign(self.first_bias + 1)

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch
        self.strength.assign(0.1 * epoch)

    def on_train_batch_end(self, batch, logs=None):
        self.seen.batches += 1
        self.log.debug("batch %d", batch)
        self.recent.append(logs["loss"])
        self.by_epoch[self.epoch].append((batch, tf.constant(1.0)))
        self.total += self.rng.normal(size=3) + np.random.normal() + self.first_bias
        self.model.weights[1].assign_add(self.settings.scale * self.total * np.mean(self.recent))


class Doubling(callbacks.Callback):
    def on_train_begin(self, logs=None):
        self.inner = types.SimpleNamespace(value=1.0, unsavable=object())

    def on_epoch_end(self, epoch, logs=None):
        self.inner.value *= 2
        logs["doubled"] = self.inner.value


class SavedDoubling(Doubling):
    def state_dict(self):
        return {"value": self.inner.value}

    def load_state_dict(self, state):
        self.inner.value = state["value"]


def test_a_users_callback_is_saved_by_its_state_dict_or_its_attributes(tmp_path):
    def train(name, *more, scale=0.01):
        model, strength = classifier(), tf.Variable(0.0)
        model.compile("sgd", lambda y, p: tf.reduce_mean(p[:, 0] ** 2) * strength)
        noise = Noise(scale, strength)
        arguments = {"epochs": 3, "logdir": tmp_path / name, "save_every": 4, "batch_size": 8}
        return our_fit(
            model, x=X, y=Y, callbacks=[noise, SavedDoubling(), *more], **arguments
        ), noise

    expected, _ = train("unbroken")
    with pytest.raises(Crash):
        train("broken", CrashAt("on_train_batch_end", 10))
    history, noise = train("broken")
    assert_same(history, expected)
    assert noise.seen.batches == 18
    assert history.history["doubled"] == [2, 4, 8]
    assert [len(found) for found in noise.by_epoch.values()] == [6, 6, 6]
    with pytest.raises(ChangedError, match=r"Noise.settings.scale was 0.01, and is now 0.5"):
        train("broken", scale=0.5)


def test_a_callback_that_is_used_again_after_a_failure_keeps_its_state(tmp_path):
    class First(callbacks.Callback):
        def __init__(self):
            super().__init__()
            self.loss = None

        def on_epoch_end(self, epoch, logs=None):
            self.loss = self.loss or logs["loss"]

    model, first, run = classifier(), First(), {"x": X, "y": Y, "epochs": 2, "logdir": tmp_path}
    with pytest.raises(Crash):
        our_fit(model, **run, callbacks=[first, CrashAt("on_epoch_begin", 2)])
    history = our_fit(model, **run, callbacks=[first])
    our_fit(classifier(), **run, callbacks=[restarted := First()])
    assert restarted.loss == history.history["loss"][0]


def test_a_callback_that_steers_by_what_cannot_be_saved_is_refused(tmp_path):
    class Opaque(callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.stop_training = hasattr(self, "hash") and self.hash.digest()[0] == 0
            self.hash = hashlib.sha256(repr(logs).encode())

    with pytest.raises(TrainingError, match="The callback Opaque changes hash"):
        our_fit(classifier(), x=X, y=Y, epochs=2, callbacks=[Opaque()], logdir=tmp_path)

    seen = []
    reporting = callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: seen.append(object()))
    our_fit(classifier(), x=X, y=Y, epochs=2, callbacks=[reporting], logdir=tmp_path)
    assert len(seen) == 2


def test_a_loss_that_is_not_finite_is_an_error_unless_a_callback_stops(tmp_path):
    x = X.copy()
    x[17] = np.nan
    with pytest.raises(NonFiniteError, match="step 3"):
        our_fit(classifier(), x=x, y=Y, batch_size=8, logdir=tmp_path)
    stop = [callbacks.TerminateOnNaN()]
    history = our_fit(
        classifier(), x=x, y=Y, batch_size=8, epochs=3, logdir=tmp_path, callbacks=stop
    )
    assert history.epoch == [0]
    assert np.isnan(history.history["loss"][0])
    assert not list(tmp_path.glob("checkpoints/step-*"))
