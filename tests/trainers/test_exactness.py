"""A restarted run equals one that was never stopped."""

import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.toy import ROWS, shuffled, toy, weights
from tests.trainers.sources.jobs import noisy_batches
from trainers import Arrays, EarlyStopping, Evaluator, ReduceLROnPlateau, Trainer, set_seed
from trainers.run import schedule
from trainers.testing import assert_resumable, curve_differences

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize(
    "mode", ["graph", *(pytest.param(x, marks=pytest.mark.long) for x in ("eager", "xla"))]
)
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
@pytest.mark.long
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


@pytest.mark.long
def test_a_step_with_too_many_variables_for_a_compiled_loop_resumes_exactly():
    def make(logdir):
        set_seed(0)
        weights = [tf.Variable([0.0, 1.0]) for _ in range(401)]

        def step(batch):
            change = tf.reduce_mean(batch) * tf.random.normal([2])
            return {"loss": tf.reduce_sum([weight.assign_add(change) for weight in weights])}

        data = Arrays(np.arange(6, dtype="float32"), 2, shuffle=True)
        return Trainer(step, data, {"w": weights}, logdir=logdir, log_every=2, quiet=True)

    assert_resumable(make, steps=5, stops=[2])
