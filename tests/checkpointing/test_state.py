"""Everything in a state is found, and comes back bit for bit."""

import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st
from keras import layers

from checkpointing import CheckpointError, CheckpointManager
from checkpointing.internal import Snapshot
from tests.checkpointing.helpers import Box, Log, find_variables, in_child, load, save


class Network(keras.Model):
    def __init__(self):
        super().__init__()
        self.blocks = [layers.Dense(4), layers.Dropout(0.3), layers.GaussianNoise(0.1)]
        self.named = {"norm": layers.BatchNormalization(), "again": self.blocks[0]}
        self.attention = layers.MultiHeadAttention(1, 2, dropout=0.3)
        self.rnn = layers.LSTM(3, stateful=True, dropout=0.3)
        self.head = keras.Sequential([layers.Dense(2), layers.Dropout(0.3), layers.Dense(1)])
        self.add_weight(shape=(), initializer="random_normal")  # no attribute names it

    def build(self, shape):
        pass

    def call(self, x, training=False):
        for layer in (*self.blocks, *self.named.values()):
            x = layer(x)
        return self.head(self.rnn(self.attention(x, x))) * self.weights[0]


def make_run(seed):
    keras.utils.set_random_seed(seed)
    model = Network()
    model(tf.zeros((2, 3, 4)))
    adam = keras.optimizers.Adam(0.01, use_ema=True, gradient_accumulation_steps=2, amsgrad=True)
    return {
        "model": model,
        "optimizer": keras.optimizers.LossScaleOptimizer(adam, dynamic_growth_steps=2),
        "metrics": [keras.metrics.Mean(), keras.metrics.AUC(num_thresholds=5)],
        "random": {
            "keras": keras.random.SeedGenerator(seed),
            "tf": tf.random.Generator.from_seed(seed),
            "numpy": np.random.default_rng(seed),
            "legacy": np.random.RandomState(seed),
            "python": random.Random(seed),
        },
    }


def train(run, steps):
    """Returns all that can be observed, read through Keras and not through our own walk."""
    model, optimizer, sources = run["model"], run["optimizer"], run["random"]
    for _ in range(steps):
        x = sources["tf"].normal((2, 3, 4)) + keras.random.normal((4,), seed=sources["keras"])
        x += sources["numpy"].normal() + sources["legacy"].normal() + sources["python"].gauss()
        with tf.GradientTape() as tape:
            y = model(x, training=True)
            loss = optimizer.scale_loss(tf.reduce_mean(y**2))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        run["metrics"][0].update_state(y)
        run["metrics"][1].update_state([[0], [1]], tf.sigmoid(y))
    seen = [*model.variables, *model.rnn.states, *optimizer.variables]
    seen += [variable for metric in run["metrics"] for variable in metric.variables]
    return [variable.numpy().tobytes() for variable in seen]


def resume(folder):
    run = make_run(seed=2)
    load(folder, run)
    return train(run, 3)


def test_training_continues_bit_for_bit_in_a_new_process(tmp_path):
    run = make_run(seed=1)
    train(run, 3)  # an odd number leaves gradients in the accumulators
    run["optimizer"].inner_optimizer.learning_rate = 0.002
    save(tmp_path, run)
    assert in_child(resume, tmp_path) == train(run, 3)


DTYPES = """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 qint8 float8_e4m3fn float8_e5m2
float16 bfloat16 float32 float64 complex64 complex128"""


def every_dtype(seed):
    generator = np.random.default_rng(seed)
    state = {
        "string": tf.Variable([generator.bytes(9), b""]),
        "empty": tf.Variable(tf.zeros([0, 3])),
    }
    for name in DTYPES.split():
        dtype = tf.as_dtype(name)
        noise = np.frombuffer(generator.bytes(64 * dtype.size), dtype.as_numpy_dtype)
        state[name] = tf.Variable(generator.random(64) < 0.5 if name == "bool" else noise)
    return state


def bits(state):
    return {
        k: v.numpy().tolist() if k == "string" else v.numpy().tobytes() for k, v in state.items()
    }


def load_every_dtype(folder):
    state = every_dtype(seed=2)
    load(folder, state)
    return bits(state)


def test_every_dtype_keeps_its_bits_in_a_new_process(tmp_path):
    state = every_dtype(seed=1)
    save(tmp_path, state)
    assert in_child(load_every_dtype, tmp_path) == bits(state)


def test_keys_follow_attributes_and_slots_follow_their_variable():
    run = make_run(seed=1)
    run["optimizer"].build(run["model"].trainable_weights)
    variables = find_variables(run)
    assert variables["model/blocks/0/kernel"] is run["model"].blocks[0].kernel.value
    assert variables["model/blocks/0/kernel"].trainable
    assert not variables["model/named/norm/moving_mean"].trainable
    assert {
        "model/.variables/0",
        "model/head/layers/2/bias",
        "model/rnn/states/1",
        "model/blocks/1/seed_generator/state",
        "optimizer/inner_optimizer/momentums/model/blocks/0/kernel",
        "optimizer/inner_optimizer/learning_rate",
        "optimizer/dynamic_scale",
        "random/tf/state",
    } <= set(variables)
    assert not [key for key in variables if "again" in key or "dense" in key.replace("_dense", "")]


def test_functional_and_compiled_models_add_no_keys_from_keras_bookkeeping():
    inputs = keras.Input((3,))
    shared = layers.Dense(3)
    model = keras.Model(inputs, shared(shared(inputs) + 1))
    model.compile("sgd", "mse", metrics=["mae"])
    model.train_on_batch(np.ones((2, 3)), np.ones((2, 3)))
    assert set(find_variables({"m": model})) == {
        "m/layers/1/kernel",
        "m/layers/1/bias",
        "m/optimizer/iterations",
        "m/optimizer/learning_rate",
    }


OPTIMIZERS = "Adadelta Adafactor Adagrad Adam AdamW Adamax Ftrl Lamb Lion Muon Nadam RMSprop SGD"


@pytest.mark.parametrize("name", OPTIMIZERS.split())
def test_slots_reach_their_variable_whatever_the_order_of_building(tmp_path, name):
    if name == "Muon" and keras.__version__.startswith("3.10."):
        pytest.skip("Keras 3.10's Muon cannot take a step with TensorFlow")

    def make(order):
        pair = {key: keras.Variable(np.ones((2, 2), "float32"), name=key) for key in "ab"}
        optimizer = getattr(keras.optimizers, name)(use_ema=True)
        optimizer.build([pair[key] for key in order])
        return {**pair, "optimizer": optimizer}

    def step(state):
        gradients = [tf.constant([[1.0, 2], [3, 5]]), tf.constant([[-7.0, 0], [1, 9]])]
        state["optimizer"].apply(gradients, [state["a"], state["b"]])
        return [state[key].numpy().tolist() for key in "ab"]

    first, second = make("ab"), make("ba")
    step(first)
    save(tmp_path, first)
    load(tmp_path, second)
    assert step(second) == step(first)


def test_modules_may_hold_cycles_containers_generators_and_odd_names(tmp_path):
    def make(value):
        module = tf.Module()
        module.me = module
        module.parts = {
            "a/b": (tf.Variable(value),),
            "a": {"b": [tf.Variable(value + 1)]},
            3: Box(),
        }
        module.w, module._w = tf.Variable(value + 2), tf.Variable(value + 3)
        module.grows = tf.Variable([value] * value, shape=[None])
        module.rng = np.random.default_rng(value)
        return module

    first, second = make(1), make(7)
    save(tmp_path, {"": first, "absent": None})
    load(tmp_path, {"": second})
    assert second.parts["a/b"][0] == 1
    assert (second.parts["a"]["b"][0], second.w, second._w) == (2, 3, 4)
    assert second.grows.numpy().tolist() == [1]
    assert second.rng.random() == first.rng.random()


def test_a_restored_normalization_layer_computes_with_the_saved_statistics(tmp_path):
    adapted, fresh = layers.Normalization(), layers.Normalization()
    adapted.adapt(np.array([[1.0], [5.0]]))
    fresh.build((None, 1))
    save(tmp_path, {"layer": adapted})
    load(tmp_path, {"layer": fresh})
    assert fresh(np.array([[7.0]])) == 2


def test_attributes_without_state_are_passed_over():
    class Settings(dict):
        __getattr__ = dict.__getitem__

    parts = [layers.TextVectorization(), Settings(size=1), (1, 1), object(), {object(): 1}]
    assert not [key for key in find_variables({"x": holder(parts)}) if "/0/" not in key]


def holder(part):
    module = tf.Module()
    module.part = part
    return module


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: 3, "'x', of type int"),
        (lambda: [{"a": 1.5}], "'x/0/a', of type float.*SimpleNamespace"),
        (lambda: Box, "'x', of type type"),
        (lambda: Box(a=[object()]), "type object at 'a/0'"),
        (lambda: Box(a=np.array([None])), "array of object"),
        (random.SystemRandom, "SystemRandom"),
        (lambda: iter(tf.data.Dataset.range(3)), "Iterator"),
        (lambda: holder({layers.Dense(1)}), "no stable order"),
        (lambda: holder(tf.lookup.experimental.MutableHashTable("int64", "int64", 0)), "'x/part'"),
        (lambda: {1: tf.Variable(1), "1": tf.Variable(2)}, "same key"),
    ],
)
def test_what_cannot_be_saved_is_refused_before_the_folder_is_made(tmp_path, make, words):
    with pytest.raises(CheckpointError, match=words):
        CheckpointManager(tmp_path / "run", {"x": make()})
    assert not (tmp_path / "run").exists()


names = st.sampled_from(["", "$array", "$float", ".state", "a/b", "a", "%", "é"])
arrays = numpy_st.arrays(
    numpy_st.scalar_dtypes() | st.just(np.dtype("U3")), st.sampled_from([(), 0, 2])
)
plain = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | st.binary()
documents = st.recursive(
    plain | arrays | st.just(np.float32(1.5)) | st.just(2**200),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(names | st.integers(0, 2), inner, max_size=3)
    ),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(documents)
def test_any_state_dict_comes_back_as_it_was(tmp_path_factory, document):
    folder, box = tmp_path_factory.mktemp("box"), Box(other="keys")
    save(folder, {"box": Box(value=document)})
    load(folder, {"box": box})
    assert repr(box.contents) == repr({"value": document})


def test_tensors_in_a_state_dict_come_back_as_tensors_and_variables_as_arrays():
    box = Box(a=[tf.constant([1, 2], tf.bfloat16), tf.Variable(3)])
    Snapshot({"box": box}).restore()
    first, second = box.contents["a"]
    assert (first.dtype, first.numpy().tolist()) == (tf.bfloat16, [1, 2])
    assert repr(second) == repr(np.array(3, np.int32))


@pytest.mark.parametrize("only_random", [False, True])
def test_snapshot_puts_back_what_it_was_asked_to_capture(only_random):
    dropout, weight = layers.Dropout(0.5), tf.Variable(1.0)
    state = {"dropout": dropout, "w": weight, "log": Log(items=[1]), "rng": random.Random(0)}

    def draw():
        return dropout(tf.ones(64), training=True).numpy().tolist(), state["rng"].random()

    snapshot = Snapshot(state, only_random=only_random)
    expected = draw()
    weight.assign(2.0)
    state["log"].contents["items"].append(2)
    state["late"] = tf.Variable(5)
    snapshot.restore()
    assert draw() == expected
    assert (weight, state["log"].contents["items"]) == ((2, [1, 2]) if only_random else (1, [1]))
    assert state["late"] == 5


def test_snapshot_leaves_skipped_parts_alone():
    seeds, noise = keras.random.SeedGenerator(0), tf.random.Generator.from_seed(0)
    state = {"seeds": seeds, "noise": noise, "box": Box(), "w": tf.Variable(1)}
    snapshot = Snapshot(state, skip=[seeds.state.value, noise, state["box"]])
    assert (list(snapshot.tensors()), snapshot.documents) == (["w"], {})


def test_training_on_restored_memory_never_changes_the_opened_checkpoint(tmp_path):
    size = 1 << 18  # large enough to be handed to TensorFlow without a copy
    save(tmp_path, {"w": tf.Variable(tf.ones(size))})
    weight = tf.Variable(tf.zeros(size))
    manager = CheckpointManager(tmp_path, {"w": weight}, read_only=True)
    checkpoint = manager.open()
    for update in (
        lambda: weight.assign_add(weight),
        tf.function(lambda: weight.assign_add(weight), jit_compile=True),
        lambda: weight.scatter_add(tf.IndexedSlices([1.0], [0])),
    ):
        manager.restore(checkpoint)
        update()
        assert (weight[0], checkpoint.read(["w"])["w"][0]) == (2, 1)
