"""Stock TensorFlow reads our checkpoints, and `warm_start` reads both kinds."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from checkpointing import (
    Checkpoint,
    CheckpointError,
    CheckpointManager,
    DamagedError,
    MismatchError,
    warm_start,
)
from checkpointing.format import bundle
from tests.checkpointing.helpers import Box, Log, contents, flip, save


class Classifier(keras.Model):
    def __init__(self, classes=3):
        super().__init__()
        self.body = keras.Sequential([layers.Dense(4), layers.BatchNormalization()])
        self.head = layers.Dense(classes)

    def call(self, x):
        return self.head(self.body(x))


def subclassed(classes=3):
    model = Classifier(classes)
    model(tf.ones((1, 2)))
    return model


def functional():
    inputs = keras.Input((2, 2))
    return keras.Model(inputs, layers.Dense(1)(layers.GRU(2)(inputs)))


def sequential():
    return keras.Sequential([keras.Input((2,)), layers.Dense(3), layers.Dense(1)])


def module():
    root = tf.Module()
    root.parts = [{"w": tf.Variable([0.0, 0.0])}, tf.Variable(0.0)]
    return root


def weights(model):
    return [v.numpy() for v in getattr(model, "weights", None) or model.variables]


def randomized(model):
    for variable in getattr(model, "weights", None) or model.variables:
        variable.assign(tf.random.normal(variable.shape))
    return model


MODELS = pytest.mark.parametrize("make", [subclassed, functional, sequential, module])


@MODELS
def test_stock_restore_loads_our_weights(tmp_path, make):
    model, fresh = randomized(make()), make()
    save(tmp_path, {"model": model, "box": Box(a=np.ones(2))})
    tf.train.Checkpoint(model=fresh).restore(tf.train.latest_checkpoint(tmp_path)).expect_partial()
    np.testing.assert_equal(weights(fresh), weights(model))


@MODELS
def test_warm_start_loads_stock_weights_without_renaming(tmp_path, make):
    model, fresh = randomized(make()), make()
    tf.train.CheckpointManager(tf.train.Checkpoint(model=model), tmp_path, 1).save()
    warm_start({"model": fresh}, tmp_path)
    np.testing.assert_equal(weights(fresh), weights(model))


def test_stock_readers_see_our_keys_across_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(bundle, "_SHARD_BYTES", 16)
    model = subclassed()
    save(tmp_path, {"model": model})
    name = "model/head/kernel/.ATTRIBUTES/VARIABLE_VALUE"
    assert (name, [4, 3]) in tf.train.list_variables(tmp_path)
    assert len(list(tmp_path.glob("step-0/state.data-*"))) > 1
    kernel = tf.train.load_checkpoint(tmp_path).get_tensor(name)
    np.testing.assert_equal(kernel, model.head.kernel.numpy())


def test_a_folder_of_stock_checkpoints_is_neither_empty_nor_ours_to_write(tmp_path):
    tf.train.Checkpoint(w=tf.Variable(1)).save(tmp_path / "ckpt")
    before = contents(tmp_path)
    with CheckpointManager(tmp_path, {"w": tf.Variable(0)}) as manager:
        for attempt in (manager.restore, lambda: manager.save(5)):
            with pytest.raises(CheckpointError, match=r"own checkpoints.*warm_start"):
                attempt()
    assert before.items() <= contents(tmp_path).items()


@pytest.mark.parametrize(
    ("source", "layer", "suffix", "shape"),
    [
        ("tf1_mnist", "dense_1", "", (512, 10)),
        ("tf1_mnist/model.ckpt-46900", "dense_1", "", (512, 10)),
        (
            "tf2_keras_weights/tf_model_weights.ckpt.index",
            "layer_with_weights-3",
            bundle.SUFFIX,
            (32, 1),
        ),
    ],
)
def test_warm_start_reads_published_checkpoints(real_data, source, layer, suffix, shape):
    head = layers.Dense(shape[1])
    head.build((None, shape[0]))
    path = real_data / "checkpoints" / source
    result = warm_start({"head": head}, path, rename={layer: "head"})
    assert result.loaded == {"head/kernel": f"{layer}/kernel", "head/bias": f"{layer}/bias"}
    expected = tf.train.load_variable(str(path).removesuffix(".index"), f"{layer}/kernel{suffix}")
    np.testing.assert_equal(head.kernel.numpy(), expected)


def test_a_stock_checkpoint_with_a_flipped_bit_is_damaged(tmp_path):
    tf.train.Checkpoint(w=tf.Variable([1.0])).write(tmp_path / "a")
    flip(next(tmp_path.glob("a.data-*")))
    with pytest.raises(DamagedError, match="does not match its checksum"):
        Checkpoint.open(tmp_path / "a").verify()


def test_warm_start_reads_a_stock_prefix_that_looks_like_a_pattern(tmp_path):
    tf.train.Checkpoint(w=tf.Variable(1)).write(tmp_path / "a[1]")
    tf.train.Checkpoint(w=tf.Variable(2)).write(tmp_path / "a1")
    state = {"w": tf.Variable(0)}
    warm_start(state, tmp_path / "a[1]")
    assert state["w"] == 1


@pytest.fixture
def source(tmp_path):
    model = randomized(subclassed())
    save(tmp_path / "checkpoints", {"model": model, "box": Box(a=np.ones(1)), "log": Log(at=1)})
    return model


def test_warm_start_skips_renames_and_says_what_it_did(tmp_path, source):
    state = {"net": subclassed(classes=5), "new": tf.Variable(0), "box": Box(), "log": Log()}
    result = warm_start(state, tmp_path, skip="net/head", rename={"model": "net"})
    np.testing.assert_equal(weights(state["net"].body), weights(source.body))
    assert (state["box"].contents, state["log"].contents) == ({"a": np.ones(1)}, {})
    assert result.loaded["net/body/layers/0/bias"] == "model/body/layers/0/bias"
    assert sorted(result.skipped) == ["net/head/bias", "net/head/kernel"]
    assert result.unused == ["log", "model/head/bias", "model/head/kernel"]
    assert str(result) == "7 loaded, 2 skipped, 1 missing, 3 unused\n  missing: new"


def test_warm_start_can_swap_two_names(tmp_path):
    save(tmp_path, {"a": tf.Variable(1), "b": tf.Variable(2)})
    state = {"a": tf.Variable(0), "b": tf.Variable(0)}
    warm_start(state, tmp_path / "step-0", rename={"a": "b", "b": "a"})
    assert (state["a"], state["b"]) == (2, 1)


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("model", {}, r"model/head/kernel: saved \(4, 3\), now \(4, 5\)"),
        ("model", {"skip": ["model/head", "modle"]}, "modle: named in `skip`"),
        ("model", {"skip": "model/head", "rename": {"x": "y"}}, "x -> y: named in `rename`"),
        ("other", {}, "no key in common"),
    ],
)
def test_warm_start_refuses_mistakes_and_changes_nothing(tmp_path, source, name, options, words):
    model = subclassed(classes=5)
    before = weights(model)
    with pytest.raises(MismatchError, match=words):
        warm_start({name: model}, tmp_path, **options)
    np.testing.assert_equal(weights(model), before)


def test_warm_start_refuses_an_unbuilt_model(tmp_path, source):
    with pytest.raises(MismatchError, match="'net' is not built yet"):
        warm_start({"net": Classifier(), "box": Box()}, tmp_path, rename={"model": "net"})
