"""What a step or a hook changes outside the state is saved, or the first attempt is refused."""

import collections
import dataclasses
import hashlib
import itertools
import types

import keras
import numpy as np
import pytest
import tensorflow as tf

from trainers import Trainer, TrainingError, set_seed
from trainers.testing import assert_resumable

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@dataclasses.dataclass(slots=True)
class Walk:
    position: np.ndarray
    rng: np.random.Generator
    visits: list

    def step(self):
        self.position += self.rng.normal()
        self.visits.append(Visit(float(self.position[0])))
        return self.position[0] + self.visits[len(self.visits) // 2].place


class Visit:
    def __init__(self, place):
        self.place = place


def counter():
    count = 0

    def read():
        nonlocal count
        count += 1
        return count

    return read


def buffer():
    replay = collections.deque(maxlen=5)
    return lambda: replay.append(len(replay)) or sum(replay)


def ring():
    table, at = np.zeros(300_000), types.SimpleNamespace(index=0)

    def read():
        at.index += 1
        table[at.index] = at.index
        return table.sum()

    return read


def second_iterator():
    numbers = iter(list(range(99)))
    return lambda: next(numbers)


def array_on_a_layer():
    class Carry(keras.Layer):
        def __init__(self):
            super().__init__()
            self.carry = np.zeros(1)

        def advance(self):
            self.carry = self.carry + 1
            return self.carry[0]

    layer = Carry()
    return lambda: layer.advance()


KINDS = {
    "counter": counter,
    "generator": lambda: (lambda rng: lambda: rng.normal())(np.random.default_rng(0)),
    "buffer": buffer,
    "one row of a large array": ring,
    "environment": lambda: Walk(np.zeros(1), np.random.default_rng(0), []).step,
    "iterator": second_iterator,
    "array on a layer": array_on_a_layer,
}


@pytest.mark.parametrize("who", ["step", "hook", "evaluation"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.long
def test_it_is_saved(kind, who):
    def make(logdir):
        set_seed(0)
        w, read = tf.Variable(0.0), KINDS[kind]()
        options = {"logdir": logdir, "log_every": 1, "quiet": True}
        if who == "step":
            return Trainer(
                lambda: {"w": w.assign_add(read())}, None, {"w": w}, mode="eager", **options
            )
        if who == "hook":
            options["hooks"] = [lambda report: w.assign_add(read())]
        else:
            options |= {"evaluate": lambda: {"score": read()}, "evaluate_every": 2}
        return Trainer(lambda: {"w": w.assign_add(1)}, None, {"w": w}, **options)

    assert_resumable(make, steps=9, stops=[5])


def test_a_number_that_a_hook_sets_for_a_compiled_step_is_saved():
    def make(logdir):
        w, settings = tf.Variable(0.0), {"beta": 1.0}

        def anneal(report):
            settings["beta"] *= 0.5

        options = {"logdir": logdir, "log_every": 3, "hooks": [anneal], "quiet": True}
        return Trainer(lambda: {"w": w.assign_add(settings["beta"])}, None, {"w": w}, **options)

    assert_resumable(make, steps=9, stops=[4])


def endless():
    numbers = itertools.count()
    return lambda: {"n": next(numbers)}


def dataset():
    numbers = iter(tf.data.Dataset.range(99))
    return lambda: {"n": next(numbers)}


def table():
    counts = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)
    one = tf.constant(1, tf.int64)
    return lambda: counts.insert(one, counts.lookup(one) + 1) and None


def opaque():
    box = types.SimpleNamespace(hash=hashlib.md5())

    def step():
        box.hash = hashlib.md5(box.hash.digest())

    return step


@pytest.mark.parametrize(
    ("make", "mode", "message"),
    [
        (endless, "eager", r"an iterator of its own \(numbers\)"),
        (dataset, "graph", "an iterator of its own"),
        (table, "eager", "mutable lookup table"),
        (opaque, "eager", "changes box.hash, which no checkpoint can hold"),
    ],
)
def test_what_cannot_be_saved_is_refused_before_a_checkpoint(make, mode, message, tmp_path):
    with pytest.raises(TrainingError, match=message):
        Trainer(make(), None, {}, logdir=tmp_path, mode=mode).train(10**6)

    assert not list(tmp_path.glob("checkpoints/step-*"))
    assert Trainer(make(), None, {}, mode=mode).train(2).step == 2, "Nothing is lost without one."


def test_a_number_that_changes_only_in_a_trace_is_refused():
    agent = types.SimpleNamespace(epsilon=1.0)

    def train_step():
        agent.epsilon *= 0.9
        return {"epsilon": agent.epsilon}

    with pytest.raises(TrainingError, match="changes agent in Python"):
        Trainer(train_step, None, {"agent": agent}).train(2)
