"""Jobs that Keras finishes, under both `fit`s."""

import datetime
import time
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests.trainers.fitting.problems import (
    VALIDATION,
    Crash,
    CrashAt,
    Sequence,
    X,
    Y,
    assert_close,
    assert_same,
    batches,
    classifier,
    dataset,
    keras_fit,
    needs,
    only_tensorflow,
    our_fit,
)
from trainers import ChangedError, NonFiniteError, TrainingError, set_seed


def assert_like_keras_and_resumable(make, tmp_path, crash_at=7, tolerance=2e-5):
    """`make` gives a model and the arguments of fit."""

    def train(how, *more, **options):
        model, arguments = make()
        return how(model, **{"epochs": 3, **arguments}, callbacks=list(more), **options)

    whole = train(our_fit)
    if tolerance:
        assert_close(whole, train(keras_fit), tolerance)
    with pytest.raises(Crash):
        train(our_fit, CrashAt("on_train_batch_end", crash_at), logdir=tmp_path, save_every=2)
    assert_same(train(our_fit, logdir=tmp_path), whole)
    return whole


def regressor(loss="mse", optimizer="sgd", inputs=None, **options):
    set_seed(0)
    model = keras.Sequential([inputs if inputs is not None else keras.Input([4]), layers.Dense(1)])
    model.compile(optimizer, loss, **options)
    return model


def infinite_for_a_batch():
    def loss(target, guess):
        return (target - guess[:, 0]) ** 2 + keras.ops.where(target > 5, np.inf, 0)

    return regressor(loss), {"x": X, "y": np.where(np.arange(44) == 9, 9.0, Y), "batch_size": 8}


def needs_newer_keras():
    if keras.__version__.startswith("3.10."):
        pytest.skip("This Keras cannot do the job itself.")


def static_batch_size():
    needs_newer_keras()

    def loss(target, guess):
        rows = len(range(guess.shape[0]))
        return keras.ops.reshape(guess, [rows]) ** 2 + keras.ops.zeros(rows)

    data = dataset(X[:40], Y[:40]).batch(8)
    return regressor(loss), {"x": data, "validation_data": data}


def optional_input():
    needs_newer_keras()

    class Either(keras.Layer):
        def call(self, one, other=None):
            return one if other is None else one + other

    set_seed(0)
    inputs = {
        "one": keras.Input([4], name="one"),
        "other": keras.Input([4], name="other", optional=True),
    }
    model = keras.Model(inputs, layers.Dense(1)(Either()(inputs["one"], inputs["other"])))
    model.compile("sgd", "mse")
    rows = (
        ({"one": x, "other": None}, y * 1.0) for _ in range(9) for x, y in batches(X[:40], Y[:40])
    )
    return model, {"x": rows, "steps_per_epoch": 5}


def sparse(kind, generates):
    def make():
        needs("tensorflow", "jax")
        convert = tf.sparse.from_dense
        if kind == "scipy":
            convert = pytest.importorskip("scipy.sparse").csr_matrix
        elif kind == "jax":
            convert = pytest.importorskip("jax.experimental.sparse").BCOO.fromdense
        x, y = (X * (X > 0)).astype("float32")[:40], Y[:40] * 1.0
        model = regressor(inputs=keras.Input([4], sparse=True))
        if not generates:
            return model, {"x": convert(x), "y": y, "batch_size": 8}
        rows = ((convert(a), b) for _ in range(9) for a, b in batches(x, y))
        return model, {"x": rows, "steps_per_epoch": 5}

    return make


def several_optimizers():
    if not hasattr(keras.optimizers, "MultiOptimizer"):
        pytest.skip("This Keras has no MultiOptimizer.")
    mapping = keras.optimizers.OptimizerMap(
        keras.optimizers.Adam(0.02), {".*bias": keras.optimizers.SGD(0.1, 0.5)}
    )
    return regressor(optimizer=keras.optimizers.MultiOptimizer(mapping)), {
        "x": X,
        "y": Y,
        "batch_size": 8,
    }


def rounded_epochs():
    data = dataset().repeat().batch(4)
    arguments = {"steps_per_epoch": 10, "validation_data": data, "validation_steps": 3}
    return classifier(steps_per_execution=4), {"x": data, **arguments}


class Preprocessing(keras.Sequential):
    def fit(self, x, y, validation_data, **options):
        held = validation_data[0] / 2, validation_data[1]
        return super().fit(x / 2, y, 8, validation_data=held, **options)

    def evaluate(self, *args, **kwargs):
        return super().evaluate(*args, **kwargs) | {"size": float(self.weights[0][0, 0])}


def own_fit():
    set_seed(0)
    model = Preprocessing([keras.Input([4]), layers.Dense(1)])
    model.compile("sgd", "mse")
    return model, {"x": X, "y": Y, "validation_data": VALIDATION}


JOBS = {
    **{x.__name__: x for x in (infinite_for_a_batch, static_batch_size, optional_input)},
    **{x.__name__: x for x in (several_optimizers, rounded_epochs, own_fit)},
    **{f"{k} {g}": sparse(k, g) for k in ("tf", "scipy", "jax") for g in (False, True)},
}


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.long
def test_a_job_ends_as_under_keras_and_resumes(name, tmp_path):
    assert_like_keras_and_resumable(JOBS[name], tmp_path)


def test_weights_that_go_bad_still_stop_the_run():
    with pytest.raises(NonFiniteError, match="step 2"):
        our_fit(regressor(), x=np.where(np.arange(44)[:, None] == 9, np.nan, X), y=Y, batch_size=8)


@only_tensorflow
def test_a_step_may_shuffle_under_xla(tmp_path):
    class Mixup(keras.Sequential):
        def train_step(self, data):
            order = tf.random.shuffle(tf.range(tf.shape(data[0])[0]))
            logs = super().train_step(tuple(0.8 * x + 0.2 * tf.gather(x, order) for x in data))
            return logs | {"first": order[0], "sum": tf.reduce_sum(order)}

    def make():
        set_seed(0)
        model = Mixup([keras.Input([4]), layers.Dense(1)])
        model.compile("sgd", "mse", jit_compile=True)
        return model, {"x": X[:40], "y": X[:40, :1], "batch_size": 8, "epochs": 5}

    history = assert_like_keras_and_resumable(make, tmp_path, tolerance=None).history
    assert set(history["sum"]) == {28}
    assert len(set(history["first"])) > 1


def test_callbacks_get_the_batch_numbers_of_keras():
    def numbers(how):
        seen = []
        hooks = [f"on_{side}_batch_{end}" for side in ("train", "test") for end in ("begin", "end")]
        note = {hook: lambda batch, logs, hook=hook: seen.append((hook, batch)) for hook in hooks}
        arguments = {"x": X, "y": Y, "batch_size": 8, "validation_data": VALIDATION}
        how(
            classifier(steps_per_execution=4),
            **arguments,
            callbacks=[keras.callbacks.LambdaCallback(**note)],
        )
        return seen

    assert numbers(our_fit) == numbers(keras_fit)


@pytest.mark.skipif(not hasattr(keras.config, "max_epochs"), reason="This Keras has no limits.")
def test_the_limits_of_keras_apply():
    arguments = {"x": X, "y": Y, "batch_size": 4, "epochs": 9, "validation_data": VALIDATION}
    keras.config.set_max_epochs(2)
    keras.config.set_max_steps_per_epoch(3)
    try:
        with pytest.warns(UserWarning, match="Limiting"):
            assert_close(our_fit(classifier(), **arguments), keras_fit(classifier(), **arguments))
    finally:
        keras.config.set_max_epochs(None)
        keras.config.set_max_steps_per_epoch(None)


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize(
    "mistake", [{"metrics": {"c": "mae"}}, {"loss": {"c": "mse"}}, {"loss_weights": [1.0]}]
)
def test_a_mistake_in_compile_gets_the_message_of_keras(mistake, eager):
    def message(how):
        inputs = keras.Input([4])
        model = keras.Model(inputs, [layers.Dense(1, name=name)(inputs) for name in "ab"])
        model.compile("sgd", **{"loss": ["mse", "mse"], **mistake}, run_eagerly=eager)
        with pytest.raises((KeyError, ValueError)) as caught:
            how(model, x=X, y=[Y, Y])
        return str(caught.value)

    assert message(keras_fit)[:40] in message(our_fit)


def test_a_fit_that_cannot_be_honoured_is_refused():
    class Own(keras.Sequential):
        def fit(self, x, y, **options):
            return self.train_on_batch(x, y)

    model = Own([layers.Dense(1)])
    model.compile("sgd", "mse")

    with pytest.raises(TrainingError, match="does not call Keras's"):
        our_fit(model, x=X, y=Y)
    assert not model.built


@pytest.mark.slow
def test_a_task_of_keras_hub_preprocesses(tmp_path):
    hub = pytest.importorskip("keras_hub", exc_type=ImportError)
    pixels = np.random.default_rng(0).uniform(0, 255, (44, 4, 4, 3)).astype("float32")

    def make(x=pixels):
        set_seed(0)
        image = keras.Input((4, 4, 3))
        backbone = hub.models.Backbone(inputs=image, outputs=layers.Conv2D(4, 3)(image))
        converter = hub.layers.ImageConverter(image_size=(4, 4), scale=1 / 255)
        model = hub.models.ImageClassifier(
            backbone, 3, hub.models.ImageClassifierPreprocessor(converter)
        )
        model.compile(optimizer="sgd", loss=keras.losses.SparseCategoricalCrossentropy(True))
        return model, {"x": x, "y": Y, "batch_size": 8, "validation_split": 0.2}

    assert_like_keras_and_resumable(make, tmp_path)
    (model, arguments), (other, _) = make(), make()
    assert_same(
        our_fit(model, **arguments, epochs=5, logdir=tmp_path),
        our_fit(other, **arguments, epochs=5),
    )
    model, arguments = make(np.concatenate([pixels[:20], pixels[:24]]))
    with pytest.raises(ChangedError, match="data"):
        our_fit(model, **arguments, epochs=6, logdir=tmp_path)


class Noisy(Sequence):
    def __getitem__(self, index):
        time.sleep(np.random.default_rng().random() / 500)
        return self.batches[index][0] + np.random.rand(4), self.batches[index][1]


def flow():
    pytest.importorskip("scipy")
    images = tf.keras.preprocessing.image.ImageDataGenerator(
        rotation_range=40, horizontal_flip=True
    )
    return images.flow(np.tile(X.reshape(-1, 2, 2, 1), (1, 2, 2, 1)), Y, 8, seed=1)


@pytest.mark.filterwarnings("error::trainers.ResumeWarning")
@pytest.mark.parametrize("crash_at", [5, 9, 14])
@pytest.mark.parametrize("data", [lambda: Noisy(workers=3), flow], ids=["threads", "flow"])
@pytest.mark.long
def test_a_py_dataset_that_augments_is_exact(data, crash_at, tmp_path):
    def make():
        set_seed(0)
        model = keras.Sequential([layers.Flatten(), layers.Dense(1)])
        model.compile("sgd", "mse")
        return model, {"x": data(), "shuffle": True}

    assert_like_keras_and_resumable(make, tmp_path, crash_at, tolerance=None)


CLOCKS = {
    "time": (time.time, lambda hours: hours * 3600),
    "monotonic": (time.monotonic, lambda hours: hours * 3600),
    "datetime": (datetime.datetime.now, lambda hours: datetime.timedelta(hours=hours)),
}


@pytest.mark.parametrize("hook", ["on_train_begin", "on_epoch_begin"])
@pytest.mark.parametrize("name", CLOCKS)
@pytest.mark.long
def test_downtime_is_not_training_time(name, hook, tmp_path):
    read, span = CLOCKS[name]

    def train(downtime, *more):
        class Limit(keras.callbacks.Callback):
            start = None

            def note(self, *_):
                self.start = self.start or now()

            def on_epoch_end(self, epoch, logs=None):
                self.model.stop_training = now() - self.start > span(1)

        setattr(Limit, hook, Limit.note)
        now = mock.Mock(side_effect=lambda: read() + span(downtime))
        later = {k: lambda k=k: CLOCKS[k][0]() + 3600 * downtime for k in ("time", "monotonic")}
        with mock.patch.multiple(time, **later):
            arguments = {"epochs": 4, "logdir": tmp_path, "allow_changes": True}
            return our_fit(classifier(), x=X, y=Y, callbacks=[Limit(), *more], **arguments)

    with pytest.raises(Crash):
        train(0, CrashAt("on_epoch_end", 2))

    assert train(2).epoch == [0, 1, 2, 3]
