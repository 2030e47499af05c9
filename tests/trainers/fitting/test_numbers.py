"""`fit` against Keras's own, over models, data and arguments."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests.trainers.fitting.problems import (
    BACKEND,
    VALIDATION,
    Sequence,
    X,
    Y,
    assert_close,
    batches,
    classifier,
    dataset,
    dropout,
    endless,
    keras_fit,
    needs,
    our_fit,
)
from trainers import set_seed

WEIGHTS = {0: 0.5, 2: 3.0}
ARRAYS = {"x": X, "y": Y, "batch_size": 8}


def arrays(**more):
    return classifier(), ARRAYS | more


def regularized_with_validation_split():
    model = classifier("adam", layers.BatchNormalization, dropout)
    return model, ARRAYS | {"validation_split": 0.25, "class_weight": WEIGHTS}


def endless_dataset():
    data = {"x": dataset().batch(8).repeat(), "validation_data": dataset().batch(8).repeat()}
    return classifier(), data | {"steps_per_epoch": 4, "validation_steps": 2, "validation_freq": 2}


def two_inputs_and_outputs():
    set_seed(1)
    inputs = {"a": keras.Input([3], name="a"), "b": keras.Input([1], name="b")}
    both = layers.Concatenate()([inputs["a"], inputs["b"]])
    outputs = [layers.Dense(3, "softmax", name="kind")(both), layers.Dense(1, name="size")(both)]
    model = keras.Model(inputs, outputs)
    metrics = [[keras.metrics.F1Score()], ["mae"]]  # F1 has a value for each class.
    model.compile("sgd", ["categorical_crossentropy", "mse"], [1.0, 0.5], weighted_metrics=metrics)
    x, y = {"a": X[:, :3], "b": X[:, 3:]}, [np.eye(3)[Y], X[:, :1]]
    return model, {"x": x, "y": y, "sample_weight": 1 + X[:, 0] ** 2, "validation_split": 0.2}


class Autoencoder(keras.Model):
    """Makes its layers late, and has its own step, tracker and noise."""

    def __init__(self):
        super().__init__()
        self.error = keras.metrics.Mean(name="error")
        self.seeds = keras.random.SeedGenerator(5)

    def build(self, shape):
        self.network = keras.Sequential([layers.Dense(2), layers.Dense(shape[-1])])

    def call(self, x):
        return self.network(x)

    def train_step(self, x):
        with tf.GradientTape() as tape:
            noisy = x + keras.random.normal(tf.shape(x), seed=self.seeds)
            loss = tf.reduce_mean((self(noisy) - x) ** 2)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.error.update_state(loss)
        return {"error": self.error.result(), "latest": loss}

    def test_step(self, data):
        return {"latest": tf.reduce_mean((self(data[0]) - data[1]) ** 2)}


def own_step():
    needs("tensorflow")  # test_backends.py has one for each of the others.
    set_seed(1)
    model = Autoencoder()
    model.compile("sgd")
    return model, {"x": X, "batch_size": 8, "validation_data": (X, X)}


def own_loss():
    class Penalized(keras.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight=None):
            return keras.ops.mean(abs(y_pred - x[:, :1])) + sum(self.losses)

    set_seed(1)
    model = Penalized([layers.Dense(1, kernel_regularizer="l2")])
    model.compile("rmsprop")
    return model, {"x": X, "y": Y, "validation_data": VALIDATION}


def recurrent_dropout_and_state():
    set_seed(1)
    recurrent = layers.GRU(2, dropout=0.3, stateful=True, seed=7 if BACKEND == "torch" else None)
    model = keras.Sequential([keras.Input([4, 1], batch_size=4), recurrent, layers.Dense(1)])
    model.compile("sgd", "mse")
    x = X[..., None]
    return model, {"x": x, "y": Y, "batch_size": 4, "validation_data": (x[:8], Y[:8])}


def sequences_of_many_lengths():
    set_seed(1)
    pooled = [keras.Input([None, 1]), layers.GlobalAveragePooling1D(), layers.Dense(1)]
    model = keras.Sequential(pooled)
    model.compile("sgd", "mse")
    data = ((X[i : i + 4, : 1 + i % 4, None], Y[i : i + 4]) for i in range(40))
    return model, {"x": data, "steps_per_epoch": 5}


def data_frame():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(X, index=range(100, 56, -1))
    return classifier(), {"x": frame, "y": pandas.Series(Y), "validation_split": 0.25}


def torch_loader():
    data = pytest.importorskip("torch.utils.data")
    loader = data.DataLoader(list(zip(X, Y, strict=True)), batch_size=8)
    return classifier(), {"x": loader, "validation_data": loader, "validation_steps": 2}


def sparse_matrix():
    needs("tensorflow", "jax")
    sparse = pytest.importorskip("scipy.sparse")
    set_seed(1)
    model = keras.Sequential([keras.Input([4], sparse=True), layers.Dense(1)])
    model.compile("sgd", "mse")
    return model, {"x": sparse.csr_matrix(X * (X > 0)), "y": Y, "validation_split": 0.25}


def strings():
    needs("tensorflow")
    set_seed(1)
    lookup = layers.StringLookup(vocabulary=["a", "b"], output_mode="one_hot")
    model = keras.Sequential([keras.Input([1], dtype="string"), lookup, layers.Dense(1)])
    model.compile("sgd", "mse")
    return model, {"x": np.array(list("abc"), object)[Y], "y": Y}


def half_precision():
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        return classifier("sgd"), ARRAYS
    finally:
        keras.mixed_precision.set_global_policy("float32")


def optimized(**options):
    return classifier(keras.optimizers.SGD(**options)), ARRAYS | {"validation_data": VALIDATION}


def compiled(**options):
    return classifier("sgd", dropout, **options), ARRAYS | {"validation_data": VALIDATION}


def fed(x, validation_data=None, **more):
    return classifier(), {"x": x, "validation_data": validation_data, **more}


def workers():
    needs("tensorflow")  # Elsewhere, Keras's own order depends on what it has read to build.
    return fed(Sequence(workers=2), Sequence(*VALIDATION, workers=2))


QUICK = [regularized_with_validation_split, endless_dataset, two_inputs_and_outputs, own_step]
SLOW = {
    **{
        case.__name__: case
        for case in (
            *(own_loss, recurrent_dropout_and_state, sequences_of_many_lengths, data_frame),
            *(torch_loader, sparse_matrix, strings, half_precision),
        )
    },
    "xla": lambda: compiled(jit_compile=True),
    "eager": lambda: compiled(run_eagerly=True),
    "steps_per_execution": lambda: compiled(steps_per_execution=4),
    "average": lambda: optimized(use_ema=True, ema_momentum=0.7),
    "accumulation": lambda: optimized(gradient_accumulation_steps=4),
    "schedule": lambda: optimized(learning_rate=keras.optimizers.schedules.CosineDecay(0.1, 20)),
    "tensors": lambda: arrays(x=tf.constant(X), y=tf.constant(Y), validation_split=0.3),
    "initial_epoch": lambda: arrays(
        initial_epoch=1, validation_data=VALIDATION, validation_freq=[3]
    ),
    "no_epoch_left": lambda: arrays(initial_epoch=3),
    "batch_size_from_steps": lambda: arrays(batch_size=None, steps_per_epoch=4),
    "arrays_run_out": lambda: arrays(steps_per_epoch=4),
    "validation_steps": lambda: arrays(
        validation_data=(*VALIDATION, X[:19, 0] ** 2), validation_steps=2, validation_batch_size=5
    ),
    "class_weight": lambda: fed(dataset().batch(8), dataset().batch(7), class_weight=WEIGHTS),
    "unknown_length": lambda: fed(dataset().filter(lambda x, y: y > 0).batch(8)),
    "py_dataset": lambda: fed(Sequence(), Sequence(), class_weight=WEIGHTS, validation_steps=2),
    "workers": workers,
    # Keras drops what it has read ahead of a validation, so each of its batches is the same.
    "generator": lambda: fed(endless(), endless(X[:8]), steps_per_epoch=4, validation_steps=2),
    "finite_generator": lambda: fed((batch for batch in batches()), epochs=1),
}


@pytest.mark.filterwarnings("ignore:Your input ran out")
@pytest.mark.parametrize(
    "case",
    [*QUICK, *(pytest.param(case, id=name, marks=pytest.mark.slow) for name, case in SLOW.items())],
)
def test_history_and_weights_are_those_of_keras(case, tmp_path):
    def run(train, **more):
        model, arguments = case()
        return train(model, **{"epochs": 3, **arguments, **more})

    theirs = run(keras_fit)
    assert_close(run(our_fit, logdir=tmp_path), theirs)
    if case in (own_step, two_inputs_and_outputs) or case not in QUICK:
        assert_close(run(our_fit, logdir=tmp_path), theirs)  # Restored, and not trained again.
