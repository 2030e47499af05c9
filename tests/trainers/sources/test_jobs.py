"""Each data job under a Trainer: stopped at an epoch's end and within one, it is exact or told."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support.toy import ROWS, rows, shuffled, toy
from tests.trainers.sources import jobs
from tests.trainers.sources.jobs import EXACT, JOBS
from trainers import ChangedError, Evaluator, ResumeWarning, Trainer, set_seed
from trainers.testing import assert_resumable


def score(batch):
    """Depends on the order of the rows."""
    return {"score": tf.reduce_sum(tf.cumsum(ROWS if batch is None else batch))}


def maker(make_parts):
    def make(logdir):
        set_seed(0)
        parts, total = make_parts(), tf.Variable(0.0)
        extra = parts.pop("in_step", lambda: 0.0)

        def step(batch):
            return {"total": total.assign(total / 2 + score(batch)["score"] + extra())}

        state = {"total": total, **parts.pop("state", {})}
        options = {"log_every": 3, "evaluate_every": 4, "quiet": True, "logdir": logdir}
        return Trainer(step, parts.pop("data"), state, **options | parts)

    return make


def check(make_parts, expected):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ResumeWarning)
        try:
            assert_resumable(maker(make_parts), steps=14, stops=[5, 12])
        except ChangedError as error:
            assert expected in str(error)  # noqa: PT017 (most jobs raise nothing)
            return
        except AssertionError:
            if expected == EXACT:
                raise
    told = [str(warning.message) for warning in caught if warning.category is ResumeWarning]
    assert told == [] if expected == EXACT else any(expected in message for message in told)


QUICK = {"shuffled, then cached", "random map", "from_generator", "PyDataset", "no seed"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in JOBS]
)
@pytest.mark.long
def test_each_kind_of_data(name):
    """`test_seek` has the same jobs without a Trainer, which is several times as fast."""
    make, expected = JOBS[name]
    check(lambda: {"data": make()}, expected)


def hook(report):
    pass


def generator_in_the_state(**more):
    rng = tf.random.Generator.from_seed(1)
    data = shuffled().map(lambda x: x + rng.normal([3])).prefetch(3)
    parts = {"data": data, "state": {"rng": rng}, "hooks": [hook]}
    return parts | {"evaluate": lambda: {"one": 1}} | {k: v(rng, data) for k, v in more.items()}


def layer_in_the_state():
    layer = keras.layers.GaussianNoise(1)
    data = shuffled().map(lambda x: layer(x, training=True)).prefetch(3)
    return {"data": data, "state": {"layer": layer}, "evaluate": lambda: {}, "hooks": [hook]}


def layer_in_both_pipelines():
    layer = keras.layers.GaussianNoise(1)
    data = shuffled().map(lambda x: layer(x, training=True)).prefetch(3)
    return {"data": data, "evaluate": Evaluator(score, rows().batch(8).map(lambda x: layer(x)))}


def numpy_generator_in_the_state(threads):
    loader = jobs.Loader(noisy=True)
    data = tf.data.Dataset.from_generator(lambda: loader, output_signature=jobs.SPEC)
    state = {"rng": loader.rng}
    return {"data": data if threads else loader, "state": state, "evaluate": lambda: {}}


def loader_in_the_state():
    loader = jobs.Positioned()
    return {"data": loader, "state": {"loader": loader}, "evaluate": lambda: {}}


def iterated_by(who, make, repeat=False):
    data = make()

    def look(report=None):
        return score(next(iter(data)))

    parts = {"evaluate": look, "hooks": [look]}
    if who == "Evaluator":
        who, parts = "evaluate", {"evaluate": Evaluator(score, data)}
    return {"data": data.repeat() if repeat else data, who: parts[who]}


def evaluated_on(make, data=lambda: rows().batch(5)):
    return lambda: {"data": data(), "evaluate": Evaluator(score, make())}


def plain_evaluation(make):
    held_out = make()
    return {"data": rows().batch(5), "evaluate": lambda: score(next(iter(held_out)))}


def generated(batches):
    return lambda: tf.data.Dataset.from_generator(batches, output_signature=jobs.SPEC)


def built_by_the_step():
    layer = keras.layers.Dense(1)  # Building it draws from Python's generator.
    parts = {"data": jobs.noisy_batches, "state": {"layer": layer}}
    return parts | {"in_step": lambda: layer(ROWS)[0, 0]}


MID_EPOCH = "uses part of the training data in the middle of an epoch"

SHARED = {
    "generator in the state": (generator_in_the_state, EXACT),
    "evaluate iterates the data": (lambda: iterated_by("evaluate", shuffled), EXACT),
    "evaluation on one shuffled batch": (evaluated_on(lambda: shuffled().take(1)), EXACT),
    "evaluation draws from np.random": (evaluated_on(generated(jobs.noisy_batches)), EXACT),
    "evaluate iterates an endless set": (
        lambda: iterated_by("evaluate", shuffled, True),
        MID_EPOCH,
    ),
    "layer in the state": (layer_in_the_state, EXACT),
    "NumPy generator in the state": (lambda: numpy_generator_in_the_state(False), EXACT),
    "NumPy generator in threads": (lambda: numpy_generator_in_the_state(True), EXACT),
    "layer in both pipelines": (layer_in_both_pipelines, EXACT),
    "loader in the state": (loader_in_the_state, EXACT),
    "a hook iterates the data": (lambda: iterated_by("hooks", shuffled), EXACT),
    "a hook iterates a loader": (lambda: iterated_by("hooks", jobs.Loader), EXACT),
    "an Evaluator iterates the data": (lambda: iterated_by("Evaluator", shuffled), EXACT),
    "evaluate has a shuffled set": (lambda: plain_evaluation(shuffled), EXACT),
    "evaluate has a loader": (lambda: plain_evaluation(jobs.Loader), EXACT),
    "evaluation by a function": (evaluated_on(lambda: jobs.noisy_batches), EXACT),
    "evaluation on augmented data": (evaluated_on(JOBS["keras augmentation"][0]), EXACT),
    "evaluation draws beside a generator that does not": (
        evaluated_on(generated(jobs.noisy_batches), generated(lambda: np.array_split(ROWS, 5))),
        EXACT,
    ),
    "evaluation beside a generator that draws": (
        evaluated_on(generated(lambda: np.array_split(ROWS, 5)), generated(jobs.noisy_batches)),
        EXACT,
    ),
    "a model that the step builds": (built_by_the_step, EXACT),
    "the step draws from the data's generator": (
        lambda: generator_in_the_state(in_step=lambda rng, _: lambda: rng.normal([])),
        "train_step and the data both draw from",
    ),
    "evaluation on the augmented training set": (
        lambda: generator_in_the_state(evaluate=lambda _, data: Evaluator(score, data)),
        MID_EPOCH,
    ),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (i > 4)) for i, name in enumerate(SHARED)],
)
@pytest.mark.long
def test_data_that_others_use_too(name):
    check(*SHARED[name])


@pytest.mark.parametrize("stop", [5, 7], ids=["between epochs", "within an epoch"])
def test_data_that_comes_back_different_is_reported(stop, tmp_path):
    toy(tmp_path, lambda: rows().shuffle(22, seed=1).batch(5)).train(steps=stop)

    with pytest.raises(ChangedError, match=f"since step {stop}:\n  data: shuffle: seed was 1,"):
        toy(tmp_path, lambda: rows().shuffle(22, seed=2).batch(5)).train(steps=9)
    assert "ChangedError" in (tmp_path / "train.log").read_text()


def test_data_that_has_become_shorter_is_reported(tmp_path):
    toy(tmp_path, lambda: rows().batch(5)).train(steps=4)

    with pytest.raises(ChangedError, match=r"is now tensorslice\.batch\.take"):
        toy(tmp_path, lambda: rows().batch(5).take(2)).train(steps=9)
    assert toy(tmp_path, lambda: rows().batch(5).take(2), allow_changes=True).train(9).step == 9


def test_the_compiled_loop_takes_sparse_and_ragged_tensors_and_none(tmp_path):
    def step(batch):
        assert batch["sparse"].shape[1] == 3
        assert batch["none"] is None
        return {"sum": tf.sparse.reduce_sum(batch["sparse"]) + tf.reduce_sum(batch["ragged"])}

    sparse = tf.data.Dataset.from_tensor_slices(tf.sparse.from_dense(np.eye(3, dtype="int32")))
    data = sparse.batch(2).map(
        lambda x: {"sparse": x, "ragged": tf.ragged.range([3]), "none": None}
    )

    for steps in (3, 6):
        trainer = Trainer(step, data.repeat(), {}, logdir=tmp_path, quiet=True)
        report = trainer.train(steps=steps)
    assert report.train == {"sum": 4.5}
