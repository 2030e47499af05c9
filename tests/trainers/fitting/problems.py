"""Small models and data, made afresh from one seed, and how to compare what was trained."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from summaries import read_run
from trainers import set_seed
from trainers.fitting import fit

BACKEND = keras.backend.backend()
only_tensorflow = pytest.mark.skipif(BACKEND != "tensorflow", reason="It is TensorFlow's own.")

_rng = np.random.default_rng(0)
X = _rng.normal(size=(44, 4))
Y = (X[:, :3] + _rng.normal(size=(44, 3))).argmax(axis=1)
VALIDATION = X[:19] + 0.3, Y[:19]


def classifier(optimizer="sgd", *hidden, **options):
    set_seed(1)
    inputs = keras.Input([4])
    model = keras.Sequential([inputs, *(make() for make in hidden), layers.Dense(3, "softmax")])
    options.setdefault("metrics", ["accuracy"])
    model.compile(optimizer, "sparse_categorical_crossentropy", **options)
    return model


def dropout():
    """Without a seed, PyTorch's backend draws from the global generator, which `fit` seeds."""
    return layers.Dropout(0.3, seed=7 if BACKEND == "torch" else None)


def needs(*backends):
    if BACKEND not in backends:
        pytest.skip(f"Keras cannot do the job itself on {BACKEND}.")


def variable(value):
    """One that is no part of a model."""
    return tf.Variable(value) if BACKEND == "tensorflow" else keras.Variable(value, trainable=False)


class Stepping:
    """Gives a model the `train_step` of its backend, which calls `advance(batch)` for the logs."""

    def train_step(self, *arguments):
        if BACKEND != "jax":
            return self.advance(arguments[0])
        state, batch = arguments
        groups = self.trainable_variables, self.non_trainable_variables
        groups += self.optimizer.variables, self.metrics_variables
        pairs = list(zip(*map(keras.tree.flatten, (groups, state)), strict=True))
        with keras.StatelessScope(pairs) as scope:
            logs = self.advance(batch)
        return logs, tuple([*map(scope.get_current_value, group)] for group in groups)


def dataset(x=X, y=Y):
    return tf.data.Dataset.from_tensor_slices((x.astype("float32"), y))


def batches(x=X, y=Y, size=8):
    return [(x[i : i + size], y[i : i + size]) for i in range(0, len(x), size)]


def endless(x=X, y=Y):
    while True:
        yield from batches(x, y)


class Sequence(keras.utils.PyDataset):
    def __init__(self, x=X, y=Y, **options):
        super().__init__(**options)
        self.batches = batches(x, y)

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


def keras_fit(model, **arguments):
    with warnings.catch_warnings(action="ignore"):
        return model.fit(**{"verbose": 0, "shuffle": False, **arguments})


def our_fit(model, **arguments):
    return fit(model, **{"verbose": 0, "shuffle": False, **arguments})


def assert_close(ours, theirs, tolerance=2e-5):
    """Compares two Histories, and the weights of their models."""
    assert ours.epoch == theirs.epoch
    assert list(ours.history) == list(theirs.history)
    pairs = [(ours.history[key], theirs.history[key], key) for key in theirs.history]
    for a, b in zip(ours.model.weights, theirs.model.weights, strict=True):
        pairs.append((a.numpy(), b.numpy(), a.path))
    for a, b, name in pairs:
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, err_msg=name)


def assert_same(ours, theirs):
    assert_close(ours, theirs, tolerance=0)


def curves(logdir):
    """All scalars of a run, apart from timings."""
    found = {}
    for part in ("train", "eval"):
        run = read_run(logdir / part) if (logdir / part).exists() else None
        for tag in run.tags if run else ():
            if run.tags[tag] == "scalar" and not tag.startswith("time/"):
                series = run.scalars(tag)
                found[f"{part}/{tag}"] = list(zip(series.steps, series.values, strict=True))
    return found


class Crash(Exception):
    pass


class CrashAt(keras.callbacks.Callback):
    """Calls `action` at the nth call of one method. It keeps no state that a restart would see."""

    def __init__(self, hook, count, action=None):
        super().__init__()
        calls = iter(range(1, 10**6))

        def method(*args, **kwargs):
            if next(calls) == count:
                if action is None:
                    raise Crash
                action()

        setattr(self, hook, method)
