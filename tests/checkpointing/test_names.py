"""Saved state goes back to the layer that has its name, or the restore is refused."""

from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from checkpointing import Checkpoint, CheckpointManager, MismatchError, warm_start
from tests.checkpointing.helpers import load, save

DATA = {c: np.random.default_rng(n).random((4, 2), "float32") for n, c in enumerate("abc")}


def functional(columns, tower, join=layers.Add):
    inputs = {column: keras.Input((2,), name=f"in_{column}") for column in columns}
    towers = [tower(column)(x) for column, x in inputs.items()]
    model = keras.Model(list(inputs.values()), layers.Dense(1)(join()(towers)))
    return model, lambda: model([DATA[column] for column in columns])


class Towers(keras.Model):
    def __init__(self, columns, tower):
        super().__init__()
        self.towers = [(column, tower(column)) for column in columns]

    def call(self, data):
        return sum(tower(data[column]) for column, tower in self.towers)


def subclassed(columns, tower):
    (model := Towers(columns, tower))(DATA)
    return model, lambda: model(DATA)


def named(column):
    return layers.Dense(2, name=column)


def named_inside(column):
    return keras.Sequential([layers.Dense(2), named(column), layers.Dense(2)])


def unnamed(column):
    return layers.Dense(2)


def chain(columns):
    return keras.Sequential([keras.Input((2,)), *map(named, columns)])


def train(model, predict, optimizer):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(predict() ** 2)
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return predict().numpy()


@pytest.mark.parametrize(
    ("make", "tower"),
    [(functional, named), (functional, unnamed), (subclassed, named), (subclassed, named_inside)],
)
def test_layers_made_in_another_order_get_their_own_weights_and_slots(tmp_path, make, tower):
    first, second = ([*make(order, tower), keras.optimizers.Adam(0.1)] for order in ("abc", "cab"))
    train(*first)
    save(tmp_path, {"model": first[0], "optimizer": first[2]})
    with CheckpointManager(tmp_path, {"model": second[0], "optimizer": second[2]}) as manager:
        manager.restore()
        manager.save(1)
    np.testing.assert_allclose(train(*second), train(*first), atol=1e-5)
    # All checkpoints of a run have the same keys, so they can be compared and averaged.
    assert Checkpoint.open(tmp_path, 0).differences(Checkpoint.open(tmp_path, 1)) == {}


def test_warm_start_goes_by_names_too(tmp_path):
    (first, expected), (second, predict) = functional("abc", named), functional("cab", named)
    save(tmp_path, {"model": first})
    warm_start({"net": second}, tmp_path, rename={"model": "net"})
    np.testing.assert_allclose(predict(), expected(), atol=1e-6)


def test_warm_start_skips_by_the_positions_that_the_layers_have_now(tmp_path):
    save(tmp_path, {"model": (first := chain("ab"))})
    second = chain("cab")
    before = second.get_layer("b").get_weights()
    result = warm_start({"model": second}, tmp_path, skip="model/layers/2")
    np.testing.assert_equal(second.get_layer("a").get_weights(), first.get_layer("a").get_weights())
    np.testing.assert_equal(second.get_layer("b").get_weights(), before)
    assert result.loaded["model/layers/1/kernel"] == "model/layers/0/kernel"
    assert sorted(result.missing) == ["model/layers/0/bias", "model/layers/0/kernel"]


def test_warm_start_gives_a_layer_the_weights_of_another_name_only_by_a_rule(tmp_path):
    save(tmp_path, {"model": (first := chain("ab"))})
    state = {"model": chain("ac")}
    with pytest.raises(MismatchError, match="layers/1/kernel: saved from 'b', now 'c'"):
        warm_start(state, tmp_path)
    assert len(warm_start(state, tmp_path, skip="model/layers/1").loaded) == 2
    warm_start(state, tmp_path, rename={"model/layers/1": "model/layers/1"})
    np.testing.assert_equal(state["model"].get_weights(), first.get_weights())


@pytest.mark.parametrize("name", ["a.keras", "a.weights.h5"])
def test_a_keras_file_is_refused_if_named_layers_have_traded_places(tmp_path, name):
    first, swapped, renamed = chain("abc"), chain("bad"), chain("bcd")
    (first.save if name == "a.keras" else first.save_weights)(tmp_path / name)
    before = swapped.get_weights()
    with pytest.raises(MismatchError, match="layers/0: saved from 'a', now 'b'"):
        warm_start({"model": swapped}, tmp_path / name)
    np.testing.assert_equal(swapped.get_weights(), before)
    warm_start({"model": renamed}, tmp_path / name)
    np.testing.assert_equal(renamed.get_weights(), first.get_weights())


def test_named_metrics_and_variables_get_their_own_values(tmp_path):
    def make(order):
        layer = keras.Layer()
        own = {name: layer.add_weight(shape=(), initializer="zeros", name=name) for name in order}
        metrics = {name: keras.metrics.Sum(name=name) for name in order}
        variables = {name: tf.Variable(0.0, name=name) for name in order}
        record = SimpleNamespace(variables=list(variables.values()))
        state = {"layer": layer, "metrics": list(metrics.values()), "record": record}
        return state, [own["a"], metrics["a"].total, variables["a"]]

    (first, written), (second, read) = make("ab"), make("ba")
    for variable in written:
        variable.assign(1.0)
    save(tmp_path, first)
    load(tmp_path, second)
    assert [float(variable.numpy()) for variable in read] == [1, 1, 1]


def flat(columns):
    parts = [x for column in columns for x in (named(column), layers.BatchNormalization())]
    return keras.Sequential([keras.Input((2,)), *parts])


@pytest.mark.parametrize(
    ("make", "columns", "words"),
    [
        (lambda c: functional(c, named, layers.Concatenate)[0], "ba", "joined in another order"),
        (flat, "ba", r"layers/1: has no name of its own.*saved order \(a, b\)"),
        (flat, "ac", "layers/2: saved from 'b', now 'c'"),
    ],
    ids=["concatenated", "unnamed twins", "renamed"],
)
def test_what_names_cannot_settle_is_refused(tmp_path, make, columns, words):
    save(tmp_path, {"model": make("ab")})
    assert load(tmp_path, {"model": make("ab")}) == 0
    with pytest.raises(MismatchError, match=words):
        load(tmp_path, {"model": make(columns)})


def test_names_that_hold_a_counter_may_move_on(tmp_path):
    def make(start):
        blocks = [named(f"block_{n}_dense") for n in (start, start + 1)]
        rnns = [layers.Bidirectional(layers.SimpleRNN(1, return_sequences=True)) for _ in range(2)]
        return keras.Sequential([keras.Input((2, 2)), *blocks, *rnns])

    save(tmp_path, {"model": (first := make(1))})
    load(tmp_path, {"model": (second := make(2))})
    np.testing.assert_equal(second.get_weights(), first.get_weights())
