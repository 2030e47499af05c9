"""Weights go out into files that others read, and come in from files that others wrote."""

import keras
import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
from keras import layers

from checkpointing import CheckpointError, DamagedError, MismatchError, export, warm_start
from tests.checkpointing.helpers import Box, save
from tests.checkpointing.test_stock import functional, randomized, subclassed, weights


def make(classes=2, dtype="float32"):
    parts = [layers.Dense(3, dtype=dtype), layers.Dropout(0.5), layers.Normalization()]
    return randomized_floats(keras.Sequential([keras.Input((2,)), *parts, layers.Dense(classes)]))


def randomized_floats(model):
    for variable in model.weights:
        variable.assign(np.random.uniform(1, 2, variable.shape))
    model.layers[2].finalize_state()
    return model


@pytest.mark.parametrize("suffix", [".safetensors", ".npz"])
def test_an_export_holds_only_weights_and_loads_again(tmp_path, suffix):
    model, optimizer, file = (
        make(dtype="bfloat16"),
        keras.optimizers.Adam(),
        tmp_path / f"a/w{suffix}",
    )
    optimizer.build(model.trainable_weights)
    rest = {"opt": optimizer, "mean": keras.metrics.Mean(), "seeds": keras.random.SeedGenerator(0)}
    save(tmp_path, {"model": model, "box": Box(a=np.ones(1)), **rest})
    names = export(tmp_path, file)
    exported = dict(np.load(file)) if suffix == ".npz" else safetensors.numpy.load_file(file)
    assert (set(exported), len(exported)) == (set(names), len(model.weights))
    np.testing.assert_equal(exported["model/layers/3/kernel"], model.layers[3].kernel.numpy())

    fresh = make(dtype="bfloat16")
    assert warm_start({"net": fresh}, file, rename={"model": "net"}).unused == []
    np.testing.assert_equal(weights(fresh), weights(model))
    assert export(tmp_path, file, only=["box", "model/layers/3/bias"]) == [
        "box/a",
        "model/layers/3/bias",
    ]


def test_an_export_of_format_1_leaves_the_same_things_out(tmp_path, request):
    names = export(request.config.rootpath / "tests/stored/format-1", tmp_path / "w.npz")
    assert names == [f"model/layers/{n}/{name}" for n in (0, 2) for name in ("bias", "kernel")]


@pytest.mark.parametrize("steps", [0, 2])
def test_the_moving_average_loads_without_an_optimizer(tmp_path, steps):
    model = make()
    optimizer = keras.optimizers.SGD(use_ema=True, ema_momentum=0.5)
    optimizer.build(model.trainable_weights)
    for _ in range(steps):
        optimizer.apply([tf.ones(v.shape) for v in model.trainable_weights])
    save(tmp_path, {"model": model, "optimizer": optimizer})
    raw = weights(model)
    if steps:
        optimizer.finalize_variable_values(model.trainable_weights)
        assert (weights(model)[0] != raw[0]).all()
    export(tmp_path, tmp_path / "ema.npz", ema=True)
    for source, ema in ((tmp_path, True), (tmp_path / "ema.npz", False)):
        warm_start({"model": (fresh := make())}, source, ema=ema)
        np.testing.assert_equal(weights(fresh), weights(model))
    with pytest.raises(CheckpointError, match="no moving average"):
        warm_start({"model": fresh}, tmp_path / "ema.npz", ema=True)


@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5"])
def test_a_keras_file_loads_whole_or_with_layers_skipped_or_not_at_all(tmp_path, name):
    model, file, x = make(), tmp_path / name, tf.ones((1, 2))
    model.save(file) if name.endswith(".keras") else model.save_weights(file)
    result = warm_start({"model": (fresh := make()), "w": tf.Variable(0)}, file)
    np.testing.assert_equal(fresh(x).numpy(), model(x).numpy())
    assert result.missing == ["w", "model/layers/1/seed_generator/state"]

    wider = make(classes=5)
    before = wider(x).numpy()
    for skip in ((), "model/layers/0"):
        with pytest.raises(MismatchError, match="each layer that differs in `skip`") as refused:
            warm_start({"model": wider}, file, skip=skip)
        assert "value=" not in str(refused.value)
        np.testing.assert_equal(wider(x).numpy(), before)
    warm_start({"model": wider, "other": fresh}, file, skip="model/layers/3", rename={"": "model"})
    np.testing.assert_equal(weights(wider)[:-2], weights(model)[:-2])


@pytest.mark.parametrize("build", [subclassed, functional])
def test_keras_files_load_into_any_kind_of_model(tmp_path, build):
    (model := randomized(build())).save_weights(tmp_path / "a.weights.h5")
    warm_start({"model": (fresh := build())}, tmp_path / "a.weights.h5")
    np.testing.assert_equal(weights(fresh), weights(model))


def test_a_keras_2_checkpoint_loads_without_renaming(tmp_path):
    def node(**parts):
        return tf.train.Checkpoint(
            **{k: tf.Variable(v) if isinstance(v, np.ndarray) else v for k, v in parts.items()}
        )

    def build():
        parts = [layers.DepthwiseConv1D(1), layers.ReLU(), layers.GRU(2), layers.Dense(1)]
        return keras.Sequential([keras.Input((2, 2)), *parts])

    a, b, c, d, e, f, g = values = weights(randomized(build()))
    nodes = [
        node(depthwise_kernel=a, bias=b),
        node(cell=node(kernel=c, recurrent_kernel=d, bias=e)),
        node(kernel=f, bias=g),
    ]
    root = node(**{f"layer_with_weights-{n}": layer for n, layer in enumerate(nodes)})
    root.write(tmp_path / "ckpt-17")
    node(model=root).write(tmp_path / "named")
    for source in ("ckpt-17.index", "named"):
        warm_start({"model": (fresh := build())}, tmp_path / source)
        np.testing.assert_equal(weights(fresh), values)


@pytest.mark.parametrize("name", ["a.npz", "a.safetensors", "a.keras", "a.weights.h5"])
def test_a_missing_or_cut_file_is_named(tmp_path, name):
    state = {"model": make()}
    with pytest.raises(CheckpointError, match="There is no file"):
        warm_start(state, tmp_path / name)
    (tmp_path / name).write_bytes(b"PK\3\4 and no more")
    with pytest.raises(DamagedError, match=f"{name} is damaged"):
        warm_start(state, tmp_path / name)


def test_a_pickle_in_an_npz_file_is_refused(tmp_path):
    np.savez(tmp_path / "a.npz", w=np.array([{}]))
    with pytest.raises(DamagedError, match="plain arrays"):
        warm_start({"w": tf.Variable(0)}, tmp_path / "a.npz")


def test_a_published_keras_2_checkpoint_fills_every_weight(real_data):
    path = real_data / "checkpoints/tf2_keras_weights/tf_model_weights.ckpt"
    saved = [
        tf.train.load_variable(
            str(path), f"layer_with_weights-{n}/{name}/.ATTRIBUTES/VARIABLE_VALUE"
        )
        for n in range(4)
        for name in ("kernel", "bias")
    ]
    parts = []
    for kernel in saved[::2]:
        *window, inputs, outputs = kernel.shape
        layer = (
            getattr(layers, f"Conv{len(window)}D")(outputs, window)
            if window
            else layers.Dense(outputs)
        )
        layer.build((1, *window, inputs))
        parts += [layer, layers.ReLU()]
    model = keras.Sequential(parts)
    assert warm_start({"model": model}, f"{path}.index").missing == []
    np.testing.assert_equal(weights(model), saved)
