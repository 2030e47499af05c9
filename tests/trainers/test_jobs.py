"""Steps, evaluations and hooks as people write them. Each resumes exactly, or is told why not.

Jobs that differ in their data are in `sources/test_jobs.py`.
"""

import itertools
import random
import re

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support.toy import ROWS, rows, shuffled
from trainers import (
    Arrays,
    Evaluator,
    ReduceLROnPlateau,
    ResumeWarning,
    Trainer,
    TrainingError,
    set_seed,
)
from trainers.testing import assert_resumable

JOBS = {}


def job(name, make, modes="graph", told=None):
    """`make` returns the parts of a job that differ from `build`'s defaults."""
    for mode in modes.split():
        JOBS[f"{name}, {mode}"] = make, mode, told


def build(logdir, mode, noise=lambda: 0.0, state=None, data=None, evaluation=None, **options):
    """Each step moves a weight by its batch and by `noise()`. An epoch has 5 steps."""
    w = tf.Variable([1.0, 2.0, 3.0])

    def train_step(batch):
        w.assign(0.5 * w + tf.reduce_mean(batch, axis=0) + tf.cast(noise(), tf.float32))
        return {"loss": tf.reduce_sum(w)}

    if evaluation:
        score = lambda batch: {"loss": tf.reduce_sum(w) + tf.cast(evaluation(), tf.float32)}  # noqa: E731
        options["evaluate"] = Evaluator(score, rows().batch(11))
    data = Arrays(ROWS[:20], 4) if data is None else data
    options = {"log_every": 3, "mode": mode, "quiet": True} | options
    return Trainer(train_step, data, {"w": w, **(state or {})}, logdir=logdir, **options)


def noisy(noise, **parts):
    return lambda: {"noise": noise, **parts}


def evaluated(noise, **parts):
    return lambda: {"evaluation": noise, **parts}


def normal():
    return tf.random.normal([])


def augment():
    image = tf.image.random_flip_left_right(tf.reshape(tf.range(16.0), [4, 4, 1]))
    return tf.image.random_crop(tf.image.random_brightness(image, 0.5), [2, 2, 1])[0, 0, 0]


def other_distributions():
    draws = [
        tf.random.truncated_normal([]),
        tf.random.uniform([], 0, 1000, tf.int32),
        tf.random.categorical([[0.0] * 50], 1)[0, 0],
        tf.random.shuffle(tf.range(50))[0],
        tf.random.gamma([1], [2.0, 3.0])[0, 1],
        tf.random.poisson([], 20.0),
        tf.image.sample_distorted_bounding_box([99, 99, 3], [[[0, 0, 1, 1]]], seed=1)[1][0],
    ]
    return sum(tf.cast(draw, tf.float32) for draw in draws)


def in_a_loop():
    return tf.reduce_sum(tf.map_fn(lambda x: x * normal(), tf.range(3.0)))


def on_the_host():
    return np.float32(np.random.rand() + random.random())


def called_back():
    return tf.numpy_function(on_the_host, [], tf.float32)


def drawing_data():
    def batches():
        yield from np.array_split(np.random.permutation(ROWS), 5)

    signature = tf.TensorSpec([None, 3])
    return tf.data.Dataset.from_generator(batches, output_signature=signature).prefetch(2)


job("tf.random.normal", noisy(normal), "eager graph xla")
job("tf.random with a seed", noisy(lambda: tf.random.uniform([], seed=7)), "eager graph")
job("tf.nn.dropout", noisy(lambda: tf.nn.dropout(tf.ones(3), 0.5)), "graph xla")
job("tf.image.random", noisy(augment))
job("other distributions", noisy(other_distributions), "eager graph")
job("tf.random in a loop", noisy(in_a_loop))
job("tf.random in a nested function", lambda: {"noise": tf.function(normal)}, "eager graph")
job("tf.random on a dataset", lambda: {"noise": normal, "data": shuffled()})
job("keras.random", noisy(lambda: keras.random.normal([])), "eager graph xla")
job("host generators", noisy(on_the_host), "eager")
job("host generators in a callback", noisy(called_back))
job("a random evaluation", evaluated(normal), "eager graph")
job("keras.random in an evaluation", evaluated(lambda: keras.random.normal([])))
job("host generators in an evaluation", evaluated(called_back))
job("only the data draws", lambda: {"data": drawing_data()}, "eager graph")
job("a plain random evaluation", lambda: {"evaluate": tf.function(lambda: {"x": normal()})})
job("a random hook", lambda: {"hooks": [lambda report: report.writer.scalar("x", normal())]})


def host_draws_in_step_and_data():
    return {
        "noise": on_the_host,
        "data": lambda epoch: (batch + on_the_host() for batch in np.array_split(ROWS, 5)),
    }


def plateau():
    optimizer = keras.optimizers.SGD(1.0)
    return {
        "noise": lambda: optimizer.learning_rate.value,
        "evaluation": lambda: 100 * normal(),
        "state": {"optimizer": optimizer},
        "hooks": [ReduceLROnPlateau(optimizer, "loss", 0.5, patience=1)],
        "evaluate_every": 1,
    }


def generator(saved):
    rng = np.random.default_rng(0)
    return {"noise": lambda: rng.random(), "state": {"rng": rng} if saved else {}}


def hooked_variable(saved):
    beta = tf.Variable(1.0, name="beta")
    hooks = [lambda report: beta.assign(0.5 * beta)]
    return {"noise": lambda: beta, "hooks": hooks, "state": {"beta": beta} if saved else {}}


def hook_with_scratch_space():
    mean = keras.metrics.Mean()

    def hook(report):
        mean.reset_state()
        mean.update_state(report.step)
        report.writer.scalar("mean", mean.result())

    return {"hooks": [hook]}


class Annealed(tf.Module):
    def __init__(self, value):
        self.temperature = value

    def cool(self, report=None):
        self.temperature = self.temperature * 0.9
        return self.temperature


def attribute(value, by):
    module = Annealed(value)
    if by == "step":
        return {"noise": module.cool, "state": {"module": module}}
    hooks = [module.cool]
    return {"noise": lambda: module.temperature, "state": {"module": module}, "hooks": hooks}


class Remembering(keras.Layer):
    def __init__(self):
        super().__init__()
        self.size, self.last = 0, None

    def call(self, x):
        self.size, self.last = x.shape[0], x
        return x


def scratch_attributes():
    layer = Remembering()
    hooks = [lambda report: layer(tf.ones(5))]
    return {"noise": lambda: layer(tf.ones(3)), "state": {"layer": layer}, "hooks": hooks}


class Epsilon:
    def __init__(self):
        self.value = 1.0

    def decay(self, report=None):
        self.value *= 0.99
        return self.value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def epsilon(by):
    schedule = Epsilon()
    if by == "step":
        return {"noise": schedule.decay, "state": {"epsilon": schedule}}
    parts = {"state": {"epsilon": schedule}, "hooks": [schedule.decay]}
    return {"noise": lambda: schedule.value, **parts}


def hooked_dict():
    settings = {"beta": 1.0}
    hooks = [lambda report: settings.update(beta=settings["beta"] / 2)]
    return {"noise": lambda: settings["beta"], "hooks": hooks}


class Patient:
    waited = 0

    def __call__(self, report):
        self.waited += 1
        report.writer.scalar("waited", self.waited)


class SavedPatient(Patient):
    def state_dict(self):
        return {"waited": self.waited}

    def load_state_dict(self, state):
        self.waited = state["waited"]


def history(reads):
    losses, seen = [], {}

    def collect(report):
        losses.append(report.train["loss"])
        seen["last"] = report.step
        report.writer.scalar("latest", report.train["loss"])

    def smooth(report):
        losses.append(report.train["loss"])
        report.writer.scalar("smooth", np.mean(losses[-3:]))

    return {"hooks": [smooth if reads else collect]}


def hook_with_a_generator():
    rng = np.random.default_rng(0)
    return {"hooks": [lambda report: report.writer.scalar("x", rng.random())]}


def evaluation_with_a_generator():
    rng = tf.random.Generator.from_seed(0)
    return {"evaluate": lambda: {"x": rng.normal([])}}


def second_iterator(iterator):
    return {"noise": lambda: next(iterator)}


def mutable_table():
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)
    key = tf.constant(1, tf.int64)

    def noise():
        table.insert(key, table.lookup(key) + 1)
        return table.lookup(key)

    return {"noise": noise}


def traced_before():
    function = tf.function(normal)
    function()
    return {"noise": function}


def sampled_softmax():
    sampler = tf.random.uniform_candidate_sampler
    return sampler(tf.constant([[1]], tf.int64), 1, 1, False, 100).sampled_candidates[0]


def counter():
    calls = []
    return {"noise": lambda: len(calls.append(None) or calls)}


def reading_the_step():
    trainers = []
    return {"evaluation": lambda: trainers[0].step_tensor, "hooks": [], "made": trainers.append}


job("host generators in the step and the data", host_draws_in_step_and_data, "eager")
job("a random evaluation that lowers the rate", plateau)
job("a generator in the state", lambda: generator(saved=True), "eager")
job("a saved variable that a hook changes", lambda: hooked_variable(saved=True))
job("a hook's scratch metric", hook_with_scratch_space)
job("a number that the step changes", lambda: attribute(1.0, "step"), "eager")
job("a number that a hook changes", lambda: attribute(1.0, "hook"), "eager graph")
job("scratch attributes", scratch_attributes, "eager graph")
job("an object that the step changes", lambda: epsilon("step"), "eager")
job("an object that a hook changes", lambda: epsilon("hook"))
job("step_tensor in an evaluation", reading_the_step)
job("a hook that saves its count", lambda: {"hooks": [SavedPatient()]})
job("a hook that only collects", lambda: history(reads=False))
job("an evaluation with its own generator", evaluation_with_a_generator)

job("an unsaved generator", lambda: generator(saved=False), "eager")
job(
    "host generators beside the data",
    lambda: {"noise": on_the_host, "data": drawing_data()},
    "eager",
)
job("a callback beside the data", lambda: {"noise": called_back, "data": drawing_data()})
job("an array", lambda: attribute(np.ones(3), "step"), "eager")
job("a hooked array", lambda: attribute(np.ones(3), "hook"))
job("a hook that counts", lambda: {"hooks": [Patient()]})
job("a hook that reads its history", lambda: history(reads=True))
job("a hook with its own generator", hook_with_a_generator)
job("a dict that a hook changes", hooked_dict)
job("a Python counter", counter, "eager")
job("a function that was traced before", traced_before)

job("np.random in a trace", noisy(lambda: np.random.rand()), told="np.random only while it is")
job("random in a trace", noisy(lambda: random.random()), told="random only while it is traced")
job("a generator in a trace", lambda: generator(saved=True), told="rng only while it is traced")

job("a function that was traced before the eager step", traced_before, "eager", "traced before")
job(
    "a box that ignores the seed",
    noisy(lambda: tf.image.sample_distorted_bounding_box([999, 999, 3], [[[0, 0, 1, 1]]])[1][0]),
    "eager",
    "ignores the global seed",
)
job("sampled softmax", noisy(sampled_softmax), told="pass sampled_values")

job(
    "refused: an unsaved variable that a hook changes",
    lambda: hooked_variable(saved=False),
    "eager graph",
    r"A hook changes beta \(\)",
)
job("refused: a number", lambda: attribute(1.0, "step"), told="module/temperature in Python")
job("refused: an object", lambda: epsilon("step"), told="changes epsilon in Python")
job(
    "refused: a second dataset",
    lambda: second_iterator(iter(tf.data.Dataset.counter())),
    "eager graph",
    "an iterator of its own",
)
job("refused: an iterator", lambda: second_iterator(itertools.count()), "eager", "iterator of its")
job("refused: a mutable table", mutable_table, "eager graph", "mutable lookup table")

TOLD = [name for name, (*_, told) in JOBS.items() if told]


def maker(name):
    make, mode, _ = JOBS[name]

    def make_trainer(logdir):
        set_seed(0)
        parts = make()
        made = parts.pop("made", lambda trainer: None)
        made(trainer := build(logdir, mode, **parts))
        return trainer

    return make_trainer


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", [name for name, (*_, told) in JOBS.items() if not told])
@pytest.mark.long
def test_the_job_resumes_exactly_with_no_warning(name):
    assert_resumable(maker(name), steps=11, stops=[5, 7])


@pytest.mark.parametrize("name", [name for name in TOLD if "refused" in name])
def test_the_first_attempt_is_refused(name, tmp_path):
    with pytest.raises(TrainingError, match=JOBS[name][2]):
        maker(name)(tmp_path).train(steps=11)


@pytest.mark.parametrize("name", [name for name in TOLD if "in a trace" in name])
def test_a_draw_in_a_trace_is_pointed_out_and_resumes_exactly(name):
    with pytest.warns(UserWarning, match=JOBS[name][2]):
        assert_resumable(maker(name), steps=11, stops=[7])


@pytest.mark.parametrize("name", [x for x in TOLD if not re.search("refused|in a trace", x)])
def test_the_job_is_told_why_chance_makes_it_differ(name):
    warns = pytest.warns(ResumeWarning, match=JOBS[name][2])
    with warns, pytest.raises(AssertionError, match="differs"):  # Or the warning would be false.
        assert_resumable(maker(name), steps=11, stops=[7])


@pytest.mark.parametrize("mode", ["graph", "eager", "xla"])
@pytest.mark.long
def test_a_step_may_take_the_parts_of_a_batch_and_build_its_model(mode):
    class Network(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.norm = keras.layers.Dense(2), keras.layers.BatchNormalization()

        def call(self, x, training=False):
            return self.norm(self.dense(x), training=training)

    def make(logdir, rows=None):
        set_seed(0)
        model, optimizer = Network(), keras.optimizers.Adam()
        x = np.random.rand(12, 2).astype("float32")
        data = Arrays((x, 2 * x) if rows is None else rows, 4)

        def score(images, labels, training=False):
            return {"loss": tf.reduce_mean((model(images, training=training) - labels) ** 2)}

        def train_step(images, labels):
            with tf.GradientTape() as tape:
                results = score(images, labels, True)
            optimizer.apply(
                tape.gradient(results, model.trainable_weights), model.trainable_weights
            )
            return results

        state, evaluate = {"model": model, "optimizer": optimizer}, Evaluator(score, data)
        return Trainer(train_step, data, state, logdir=logdir, evaluate=evaluate, mode=mode)

    assert_resumable(make, steps=7)
    with pytest.raises(TrainingError, match="takes images, labels, but a batch"):
        make(None, np.ones((8, 2), "float32")).train(1)
