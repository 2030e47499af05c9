"""A restarted run equals one that was never stopped."""

import functools
import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.toy import ROWS, rows, shuffled, toy, weights
from trainers import EarlyStopping, Evaluator, ReduceLROnPlateau, Trainer, schedule, set_seed
from trainers.testing import assert_resumable, curve_differences

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def noisy_batches(epoch=None):
    for batch in np.array_split(np.random.permutation(ROWS), 5):
        yield batch + np.float32(random.random())


def endless():
    rng = np.random.default_rng(1)
    while True:
        yield ROWS[rng.integers(len(ROWS), size=4)]


class Loader:
    """Shuffles with a generator of its own, as PyTorch's DataLoader can."""

    def __init__(self):
        self.rng = np.random.default_rng(2)

    def __iter__(self):
        yield from np.array_split(self.rng.permutation(ROWS), 5)


def augmentation():
    layers = [keras.layers.GaussianNoise(stddev) for stddev in (0.1, 0.5, 1)]
    return lambda batch: functools.reduce(lambda x, layer: layer(x, training=True), layers, batch)


def augmented(augment, epoch):
    return shuffled().map(augment)


DATA = {
    "shuffled": shuffled,
    "repeated for ever": lambda: shuffled().repeat(),
    "repeated before batching": lambda: rows().shuffle(22).repeat().batch(5),
    "repeated twice": lambda: rows().shuffle(22).batch(11).repeat(2),
    "unknown length": lambda: shuffled().filter(lambda batch: batch[0, 0] < 1).prefetch(2),
    "random map": lambda: shuffled().map(lambda x: x + tf.random.normal([])),
    "keras augmentation": lambda: shuffled().map(augmentation()).prefetch(2),
    "function to augmentation": lambda: functools.partial(augmented, augmentation()),
    "interleaved": lambda: tf.data.Dataset.range(2).interleave(lambda _: shuffled().take(2)),
    "function to dataset": lambda: lambda epoch: shuffled().map(lambda x: x + tf.random.normal([])),
    "function to generator": lambda: noisy_batches,
    "from_generator": lambda: tf.data.Dataset.from_generator(
        noisy_batches, output_signature=tf.TensorSpec([None, 3])
    ).prefetch(2),
    "generator": endless,
    "re-iterable": Loader,
    "list": lambda: np.array_split(ROWS, 5),
    "array": lambda: ROWS[:20].reshape(5, 4, 3),
    "none": lambda: None,
}


@pytest.mark.parametrize("kind", DATA)
def test_each_kind_of_data_resumes(kind):
    def make(logdir):
        return toy(logdir, DATA[kind], evaluate_every=4)

    assert_resumable(make, steps=17, stops=[5, 12])


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_each_mode_resumes_a_keras_model_that_is_built_by_the_step(mode):
    def make(logdir):
        set_seed(1)
        layers = keras.layers
        model = keras.Sequential(
            [layers.Dense(4), layers.BatchNormalization(), layers.Dropout(0.5), layers.Dense(1)]
        )
        optimizer = keras.optimizers.Adam(0.1)

        def error(batch, training=False):
            return {
                "loss": tf.reduce_mean((model(batch[:, :2], training=training) - batch[:, 2:]) ** 2)
            }

        def train_step(batch):
            with tf.GradientTape() as tape:
                results = error(batch, training=True)
            optimizer.apply(
                tape.gradient(results, model.trainable_weights), model.trainable_weights
            )
            return results

        return Trainer(
            train_step,
            shuffled(),
            {"model": model, "optimizer": optimizer},
            logdir=logdir,
            evaluate=Evaluator(error, shuffled()),
            hooks=[ReduceLROnPlateau(optimizer, "loss", 0.5, 1, "max"), EarlyStopping("loss", 9)],
            log_every=3,
            mode=mode,
        )

    assert_resumable(make, steps=16, stops=[10])


@settings(max_examples=6, deadline=None, derandomize=True)
@given(
    stops=st.lists(st.integers(1, 15), min_size=1, max_size=2),
    log_every=st.none() | st.integers(1, 7),
    evaluate_every=st.none() | st.integers(1, 7),
    save_every=st.none() | st.integers(1, 7),
)
def test_any_cadences_resume_at_any_step(stops, **cadences):
    assert_resumable(lambda logdir: toy(logdir, **cadences), steps=16, stops=stops)


@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_where_the_loop_is_cut_changes_nothing(mode, tmp_path, monkeypatch):
    long = toy(tmp_path / "long", lambda: shuffled().repeat(), log_every=40, mode=mode)
    long.train(steps=80)
    monkeypatch.setattr(schedule, "LOOP_SECONDS", 0)
    short = toy(tmp_path / "short", lambda: shuffled().repeat(), log_every=40, mode=mode)
    short.train(steps=80)

    assert weights(short) == weights(long)
    assert not list(curve_differences(tmp_path / "long", tmp_path / "short"))


def test_evaluating_logging_and_saving_do_not_change_the_weights(tmp_path):
    def train(logdir, every):
        set_seed(0)
        lstm = keras.layers.LSTM(2, dropout=0.5, unroll=True)
        carry = tf.Variable(0.0, trainable=False)

        def train_step(batch):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(lstm(batch[:, :, None] + carry, training=True) ** 2)
            for weight, gradient in zip(
                lstm.weights, tape.gradient(loss, lstm.weights), strict=True
            ):
                weight.assign_sub(gradient)
            carry.assign(loss + trainer.rng.normal([]))

        def meddle(report=None):  # Advances the LSTM's seed, and every other generator.
            lstm(ROWS[:, :, None])
            return {"draws": trainer.rng.normal([]) + np.random.rand() + random.random()}

        def evaluate():
            carry.assign(0.0)
            return meddle()

        trainer = Trainer(
            train_step,
            lambda epoch: (batch[:4] for batch in noisy_batches()),
            {"lstm": lstm, "carry": carry},
            logdir=logdir,
            evaluate=evaluate,
            hooks=[meddle],
            **dict.fromkeys(["log_every", "evaluate_every", "save_every"], every),
        )
        trainer.train(steps=8)
        return [weight.tobytes() for weight in lstm.get_weights()]

    assert train(tmp_path / "often", 1) == train(tmp_path / "never", 1000)


def test_the_same_trainer_continues_as_if_it_had_never_ended(tmp_path):
    unbroken = toy(tmp_path / "unbroken")
    unbroken.train(steps=17)
    staged = toy(tmp_path / "staged")
    for steps in (1, 6, 10, 17):
        staged.train(steps=steps)

    assert weights(staged) == weights(unbroken)
    assert not list(curve_differences(tmp_path / "unbroken", tmp_path / "staged"))


def test_a_late_resume_replays_only_the_current_epoch(tmp_path):
    drawn = []

    def data(epoch):
        for index, batch in enumerate(np.array_split(ROWS, 5)):
            drawn.append((epoch, index))
            yield batch

    toy(tmp_path, lambda: data, save_every=1000, evaluate=None).train(steps=102)
    drawn.clear()
    toy(tmp_path, lambda: data, save_every=1000, evaluate=None).train(steps=103)

    assert drawn == [(20, 0), (20, 1), (20, 2), (20, 3)]


@pytest.mark.parametrize("augments", [False, True])
def test_a_late_resume_does_not_read_the_earlier_epochs_of_a_dataset(augments, tmp_path):
    read = []

    def counted():
        data = shuffled().map(augmentation()) if augments else shuffled()
        return data.filter(lambda _: tf.numpy_function(lambda: not read.append(1), [], tf.bool))

    toy(tmp_path, counted, save_every=1000, evaluate=None).train(steps=102)
    read.clear()
    toy(tmp_path, counted, save_every=1000, evaluate=None).train(steps=103)

    assert 0 < len(read) < 60


def test_a_damaged_newest_checkpoint_costs_only_time(tmp_path):
    unbroken = toy(tmp_path / "unbroken")
    unbroken.train(steps=17)
    toy(tmp_path / "damaged").train(steps=12)
    newest = max(
        (tmp_path / "damaged/checkpoints").glob("*/*.data-*"), key=lambda p: p.stat().st_mtime_ns
    )
    newest.write_bytes(newest.read_bytes()[:-1])

    resumed = toy(tmp_path / "damaged")
    with pytest.warns(UserWarning, match="Restored step 10"):
        resumed.train(steps=17)

    assert weights(resumed) == weights(unbroken)
    assert not list(curve_differences(tmp_path / "unbroken", tmp_path / "damaged"))
