"""Every entry point leaves the global generators to the program, and its draws change no run."""

import contextlib
import random
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support.jobs import ROOT
from tests.support.toy import ROWS, shuffled, toy, weights
from tests.trainers.sources import jobs
from tests.trainers.sources.jobs import JOBS, cases
from trainers import Evaluator, Trainer, fit, set_seed
from trainers.testing import assert_resumable

pytestmark = pytest.mark.filterwarnings("error::trainers.ResumeWarning")


def positions():
    torch = sys.modules.get("torch")
    numpy = np.random.get_state()
    return random.getstate(), numpy[1].tolist(), numpy[2:], torch and torch.get_rng_state().tolist()


@contextlib.contextmanager
def undisturbed():
    draw()
    before = positions()
    yield
    assert positions() == before


def draw(*_):
    torch = sys.modules.get("torch")
    return {"x": random.random() + np.random.rand() + (float(torch.rand([])) if torch else 0)}


def test_a_random_search_draws_a_new_rate_for_each_trial():
    set_seed(0)
    rates = set()
    for _ in range(3):
        rates.add(np.random.rand())
        Trainer(lambda batch: {}, shuffled(), {}, quiet=True).train(epochs=2)

    assert len(rates) == 3


@pytest.mark.parametrize("name", cases(["shuffled", "loader with a position", "torch"]))
def test_each_method_of_a_trainer_leaves_the_generators_as_they_were(name, tmp_path):
    set_seed(0)
    data = JOBS[name][0]()
    with undisturbed():
        trainer = Trainer(lambda x: {}, data, {}, logdir=tmp_path, evaluate=draw, hooks=[draw])
    for call in (
        lambda: trainer.train(steps=7),
        trainer.evaluate,
        lambda: trainer.replay(6),
        lambda: trainer.explain(3),
    ):
        with undisturbed():
            call()


def test_an_error_leaves_the_generators_as_they_were():
    trainer = toy(hooks=[lambda report: 1 / 0])

    with undisturbed(), pytest.raises(ZeroDivisionError):
        trainer.train(steps=7)


@pytest.mark.parametrize("name", cases(["PyDataset", "torch"]))
def test_fit_leaves_the_generators_as_they_were(name):
    class Model(keras.Sequential):
        def train_step(self, data):
            (x,) = tf.nest.flatten(data)
            return super().train_step((x, x))

    set_seed(0)
    data, model = JOBS[name][0](), Model([keras.Input([3]), keras.layers.Dense(3)])
    model.compile("sgd", "mse")
    drawing = keras.callbacks.LambdaCallback(on_epoch_end=draw, on_train_end=draw)

    for _ in range(2):
        with undisturbed():
            fit(model, data, steps_per_epoch=3, shuffle=False, verbose=0, callbacks=[drawing])


@pytest.mark.parametrize("data", [jobs.noisy_batches, jobs.InPlace()], ids=["function", "loader"])
def test_an_evaluator_alone_leaves_the_generators_as_they_were(data):
    with undisturbed():
        Evaluator(lambda batch: {"x": tf.reduce_sum(batch)}, data, before=draw)()


def test_assert_resumable_leaves_the_generators_as_they_were():
    with undisturbed():
        assert_resumable(toy, steps=3, stops=[1])


def test_a_global_generator_in_the_state_is_restored_from_the_checkpoint(tmp_path):
    def resume(seed):
        np.random.seed(seed)
        Trainer(lambda: {}, None, {"rng": [np.random]}, logdir=tmp_path).train(steps=2)
        return np.random.rand()

    assert resume(1) == resume(2)


def endless_noise():
    while True:
        yield ROWS[np.random.randint(len(ROWS), size=4)]


DRAWING = {
    "generator": endless_noise,
    "threads": lambda: tf.data.Dataset.from_generator(endless_noise, output_signature=jobs.SPEC),
    **{name: JOBS[name][0] for name in ("function to generator", "numpy map", "noisy PyDataset")},
}


@pytest.mark.parametrize("name", DRAWING)
def test_what_the_program_draws_between_two_calls_changes_no_batch(name):
    unbroken = toy(data=DRAWING[name])
    unbroken.train(steps=12)
    trainer = toy(data=DRAWING[name])
    for steps in (2, 2, 5, 8, 12):
        with undisturbed():
            trainer.train(steps=steps)

    assert weights(trainer) == weights(unbroken)


def test_seeds_signals_and_the_source_protocol_need_no_framework():
    program = """
import sys, trainers.run.signals, trainers.sources.base
from trainers import seeding
with seeding.keeping_generators(), seeding.borrowing(seeding.global_generators(), 1):
    print(seeding.current_seed(), *{"tensorflow", "keras", "torch"} & {*sys.modules})
"""
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)

    tf.random.set_seed(None)
    assert printed.split() == [str(tf.compat.v1.random.get_seed(1)[0])]
