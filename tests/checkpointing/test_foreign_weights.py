"""`warm_start` and `export` on the ordinary files that Keras, PyTorch and TensorFlow write."""

import json
import struct
import uuid
import zipfile

import fsspec
import keras
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from checkpointing import (
    Checkpoint,
    CheckpointError,
    DamagedError,
    MismatchError,
    export,
    warm_start,
)
from tests.checkpointing.helpers import find_variables, save
from tests.checkpointing.test_stock import randomized, weights

TEXTS = ["the cat sat", "a dog sat down", "the dog"]
IS_KERAS_3_10 = keras.__version__.startswith("3.10.")


def compiled():
    model = keras.Sequential([keras.Input((40,)), layers.Dense(40), layers.Dense(2)])
    model.compile("adam", "mse", metrics=["mae"])
    return model


def write(model, path):
    """Saves in the way that the name stands for."""
    if path.suffix == ".json":
        model.save_weights(path, max_shard_size=6500 / 2**30)
        assert len(list(path.parent.glob("*.weights.h5"))) > 1
    elif path.name.startswith("keras2"):
        model.save(path.with_name("old.h5"))
        path.with_name("old.h5").rename(path)
    elif path.name.endswith(".weights.h5"):
        model.save_weights(path)
    else:
        model.save(path, zipped=bool(path.suffix))
    return path


def uploaded(path):
    url = f"memory://{uuid.uuid4().hex}"
    fsspec.filesystem("memory").put(f"{path.parent}/", url, recursive=True)
    return f"{url}/{path.name}"


@pytest.mark.parametrize(
    "name", ["a.keras", "a.weights.h5", "a.weights.json", "unzipped", "keras2.h5", "keras2.keras"]
)
def test_whatever_keras_saves_loads_into_a_compiled_model(tmp_path, name):
    if IS_KERAS_3_10 and name.endswith(".json"):
        pytest.skip("its own loader fails on a layer that lies in two shards")
    model = randomized(compiled())
    model.optimizer.build(model.trainable_weights)
    model.optimizer.iterations.assign(7)
    path = write(model, tmp_path / name)
    for source in (path, uploaded(path)):
        fresh = compiled()
        fresh.optimizer.build(fresh.trainable_weights)
        result = warm_start({"model": fresh}, source)
        np.testing.assert_equal(weights(fresh), weights(model))
        assert fresh.optimizer.iterations.numpy() == 0
        assert all("/optimizer/" in key for key in result.missing)


def test_a_missing_shard_is_named(tmp_path):
    path = write(compiled(), tmp_path / "a.weights.json")
    (shard := min(tmp_path.glob("*.h5"))).unlink()
    with pytest.raises(DamagedError, match=shard.name):
        warm_start({"model": compiled()}, path)


def test_a_keras_file_that_unpacks_to_a_hundred_times_its_size_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.keras", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model.weights.h5", bytes(65 << 20))
    with pytest.raises(DamagedError, match="would unpack to"):
        warm_start({"model": compiled()}, tmp_path / "a.keras")


def reader(texts=None, mode="int", **options):
    words = layers.TextVectorization(
        max_tokens=12, output_mode=mode, pad_to_max_tokens=mode != "int", **options
    )
    if texts:
        words.adapt(texts)
    head = layers.Embedding(12, 2) if mode == "int" else layers.Dense(2)
    inputs = keras.Input((), dtype="string")
    return keras.Model(inputs, head(words(inputs)))


def outputs(model):
    return model(tf.constant(TEXTS)).numpy()


@pytest.mark.parametrize("name", ["a.keras", "unzipped"])
@pytest.mark.parametrize(
    "saved", [{"texts": TEXTS}, {"vocabulary": ["dog", "cat"]}, {"texts": TEXTS, "mode": "tf_idf"}]
)
def test_a_saved_model_brings_its_vocabulary(tmp_path, name, saved):
    if IS_KERAS_3_10 and saved.get("mode") == "tf_idf":
        pytest.skip("its own loader fails on a TF-IDF layer that was not adapted")
    path = write(model := reader(**saved), tmp_path / name)
    for fresh, source in (
        (reader(mode=saved.get("mode", "int")), uploaded(path)),
        (reader(**saved), path),
    ):
        result = warm_start({"model": fresh}, source)
        np.testing.assert_equal(outputs(fresh), outputs(model))
        assert not [key for key in result.missing if key.endswith(("vocabulary", "idf_weights"))]


@pytest.mark.parametrize("mode", ["int", "tf_idf"])
def test_another_vocabulary_is_refused_unless_it_is_skipped(tmp_path, mode):
    path = write(model := reader(TEXTS, mode), tmp_path / "a.keras")
    other = reader(["down a down dog", "cat the sat"], mode)
    before, tokens = outputs(other), other.layers[1](TEXTS).numpy()
    with pytest.raises(MismatchError, match="another vocabulary"):
        warm_start({"model": other}, path)
    np.testing.assert_equal(outputs(other), before)

    warm_start({"model": other}, path, skip="model/layers/1")
    np.testing.assert_equal(other.layers[1](TEXTS).numpy(), tokens)
    np.testing.assert_equal(weights(other.layers[2]), weights(model.layers[2]))


def test_a_refused_file_leaves_a_fresh_layer_without_weights(tmp_path):
    def make(texts, width):
        return keras.Sequential([reader(texts, "tf_idf"), layers.Dense(width)])

    path, wider = write(make(TEXTS, 1), tmp_path / "a.keras"), make(None, 2)
    before = list(find_variables({"model": wider}))
    with pytest.raises(MismatchError, match="model/layers/1/kernel: not in the file"):
        warm_start({"model": wider}, path)
    assert list(find_variables({"model": wider})) == before


def test_a_file_of_weights_alone_reports_the_vocabulary_missing(tmp_path):
    path = write(reader(TEXTS), tmp_path / "a.weights.h5")
    (missing,) = warm_start({"model": reader()}, path).missing
    assert missing.endswith("/vocabulary")


def test_each_table_of_a_saved_model_goes_to_its_own_layer(tmp_path):
    def make(data=None):
        parts = [layers.IntegerLookup(), layers.IntegerLookup(), layers.Discretization(num_bins=3)]
        for part, column in zip(parts, data or (), strict=False):
            part.adapt(np.array(column))
        inputs = keras.Input((), dtype="int64")
        return keras.Model(inputs, [part(inputs) for part in parts])

    model, fresh, x = make([[5, 5, 9], [9, 9, 5], [1.0, 6, 7, 20]]), make(), np.array([5, 9, 30])
    assert warm_start({"model": fresh}, write(model, tmp_path / "a.keras")).missing == []
    np.testing.assert_equal(np.array(fresh(x)), np.array(model(x)))


def test_a_stock_checkpoint_with_an_iterator_and_a_table_exports_and_compares(tmp_path):
    table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, 0)
    table.insert("a", tf.constant(1, tf.int64))
    iterator = iter(tf.data.Dataset.range(5))
    stock = tf.train.Checkpoint(w=tf.Variable([1.0]), iterator=iterator, table=table)
    stock.write(tmp_path / "a")
    next(iterator)
    stock.write(tmp_path / "b")

    assert export(tmp_path / "a", tmp_path / "w.safetensors") == ["w"]
    first, second = Checkpoint.open(tmp_path / "a"), Checkpoint.open(tmp_path / "b")
    first.verify()
    assert not first.differences(Checkpoint.open(tmp_path / "a"))
    assert [key.partition("/")[0] for key in first.differences(second)] == ["iterator"]


def test_a_type_that_numpy_lacks_is_named_and_is_no_damage(tmp_path):
    header = json.dumps({"w": {"dtype": "F4", "shape": [2], "data_offsets": [0, 1]}}).encode()
    (tmp_path / "a.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + b"\0")
    with pytest.raises(CheckpointError, match="w has the type F4") as refused:
        warm_start({"w": np.zeros(2)}, tmp_path / "a.safetensors")
    assert not isinstance(refused.value, DamagedError)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def safetensors_torch(torch):
    return pytest.importorskip("safetensors.torch")


@pytest.mark.parametrize("kind", ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"])
def test_each_8_bit_type_is_read_loaded_and_exported(tmp_path, torch, safetensors_torch, kind):
    dtype, path = getattr(torch, f"float8_{kind}"), tmp_path / "a.safetensors"
    safetensors_torch.save_file({"w": torch.tensor([0.5, 4]).to(dtype)}, path)
    assert Checkpoint.open(path).read("w")["w"].dtype == getattr(ml_dtypes, f"float8_{kind}")

    for suffix in ("safetensors", "npz"):
        export(path, tmp_path / f"b.{suffix}")
        module = torch.nn.Module()
        module.register_buffer("w", torch.ones(2).to(dtype))
        warm_start({"model": module}, tmp_path / f"b.{suffix}")
        assert module.w.float().tolist() == [0.5, 4]


def tied(torch, view=False):
    model = torch.nn.ModuleDict({"embed": torch.nn.Embedding(4, 4), "head": torch.nn.Linear(4, 4)})
    model.head.weight = torch.nn.Parameter(model.embed.weight.t()) if view else model.embed.weight
    return model


@pytest.mark.parametrize("view", [False, True])
@pytest.mark.parametrize("stored", ["embed.weight", "head.weight"])
def test_a_tied_weight_takes_the_value_stored_under_either_name(tmp_path, torch, stored, view):
    value, model = np.arange(16, dtype="float32").reshape(4, 4), tied(torch, view)
    np.savez(tmp_path / "a.npz", **{stored: value})
    result = warm_start({"model": model}, tmp_path / "a.npz")
    np.testing.assert_equal(model.state_dict()[stored].numpy(), value)
    assert result.loaded == {"model/embed.weight": stored, "model/head.weight": stored}
    assert result.missing == ["model/head.bias"]


def test_two_values_for_one_tied_weight_are_refused_unless_one_is_skipped(tmp_path, torch):
    values = {"embed.weight": np.ones((4, 4), "float32"), "head.weight": np.eye(4, dtype="float32")}
    np.savez(tmp_path / "a.npz", **values)
    model = tied(torch)
    with pytest.raises(MismatchError, match=r"head\.weight: is tied to model/embed\.weight"):
        warm_start({"model": model}, tmp_path / "a.npz")
    result = warm_start({"model": model}, tmp_path / "a.npz", skip="model/head")
    assert (model.embed.weight == 1).all()
    assert result.skipped == ["model/head.bias"]


@pytest.mark.parametrize(
    ("source", "rename", "others"),
    [
        ("a.npz", {"module.": ""}, {}),
        ("a.npz", {"module": ""}, {}),
        ("a.npz", {"module.": "model"}, {"count": np.zeros(1)}),
        ("run", {"module.": ""}, {"count": np.zeros(1)}),
        ("run", {"model/module.": "model/"}, {}),
    ],
)
def test_rename_strips_a_wrappers_prefix(tmp_path, torch, source, rename, others):
    plain, wrapped = torch.nn.Linear(2, 2), torch.nn.ModuleDict({"module": torch.nn.Linear(2, 2)})
    np.savez(tmp_path / "a.npz", **wrapped.state_dict())
    save(tmp_path / "run", {"model": wrapped})
    result = warm_start({"model": plain, **others}, tmp_path / source, rename=rename)
    assert torch.equal(plain.weight, wrapped.module.weight)
    assert (result.missing, result.unused) == (list(others), [])


def test_rename_adds_a_wrappers_prefix(tmp_path, torch):
    plain, wrapped = torch.nn.Linear(2, 2), torch.nn.ModuleDict({"module": torch.nn.Linear(2, 2)})
    np.savez(tmp_path / "a.npz", **plain.state_dict())
    warm_start({"model": wrapped}, tmp_path / "a.npz", rename={"": "module."})
    assert torch.equal(plain.weight, wrapped.module.weight)
