"""What differs between Keras's backends. `scripts/test --backend` runs this folder on another."""

import os
from unittest import mock

import keras
import numpy as np
import pytest
from keras import layers, ops

from checkpointing import CheckpointManager, export, warm_start
from tests.trainers.fitting.problems import (
    BACKEND,
    VALIDATION,
    Crash,
    CrashAt,
    Sequence,
    X,
    Y,
    assert_close,
    assert_same,
    classifier,
    curves,
    dataset,
    keras_fit,
    needs,
    our_fit,
    variable,
)
from trainers import (
    Arrays,
    ChangedError,
    Evaluator,
    ResumeWarning,
    Run,
    Trainer,
    TrainingError,
    log_gradient_norm,
    set_seed,
)

ARRAYS = {"x": X, "y": Y, "batch_size": 8}
pytestmark = pytest.mark.filterwarnings("error::trainers.ResumeWarning")


def assert_resumes(script, tmp_path, crash_at=9):
    """`script` takes fit's arguments, and returns its History."""

    def train(name, *more):
        return script(list(more), logdir=tmp_path / name, epochs=3, save_every=4, log_every=2)

    whole = train("whole")
    with pytest.raises(Crash):
        train("broken", CrashAt("on_train_batch_end", crash_at))
    for _ in range(2):
        assert_same(train("broken"), whole)
    assert curves(tmp_path / "broken") == curves(tmp_path / "whole")
    return whole


def own_gradient_step():
    """A model with the `train_step` that its backend's guide would have."""

    class OnJax(keras.Sequential):
        def train_step(self, state, batch):
            import jax

            weights, others, slots, metrics = state

            def loss_of(weights):
                guess, updated = self.stateless_call(weights, others, batch[0], training=True)
                return ops.mean(guess**2), updated

            (loss, others), gradients = jax.value_and_grad(loss_of, has_aux=True)(weights)
            weights, slots = self.optimizer.stateless_apply(slots, gradients, weights)
            return {"latest": loss}, (weights, others, slots, metrics)

    class OnTorch(keras.Sequential):
        def train_step(self, batch):
            self.zero_grad()
            (loss := ops.mean(self(batch[0], training=True) ** 2)).backward()
            self.optimizer.apply([w.value.grad for w in self.trainable_weights])
            return {"latest": loss}

    set_seed(0)
    model = (OnJax if BACKEND == "jax" else OnTorch)([layers.Dropout(0.3, seed=1), layers.Dense(2)])
    model.compile("adam", "mse")
    return model


def test_a_step_in_the_backends_own_terms_is_that_of_keras(tmp_path):
    needs("jax", "torch")
    data = {"x": X, "y": X[:, :2], "batch_size": 8}

    def script(more, **run):
        return our_fit(own_gradient_step(), **data, callbacks=more, **run)

    theirs = keras_fit(own_gradient_step(), **data, epochs=3)
    assert_close(assert_resumes(script, tmp_path), theirs)


def test_unshuffled_the_weights_are_those_of_keras_to_the_bit():
    needs("jax", "torch")

    def make():
        return classifier("adam", layers.BatchNormalization, lambda: layers.Dropout(0.3, seed=1))

    theirs = keras_fit(make(), **ARRAYS, epochs=3)
    assert_same(our_fit(make(), **ARRAYS, epochs=3), theirs)
    assert_same(our_fit(make(), x=Sequence(workers=2), epochs=3), theirs)


def test_draws_from_global_generators_resume(tmp_path):
    class Noise(keras.Layer):
        def call(self, x, training=False):
            return x + keras.random.normal(ops.shape(x)) + np.random.normal() if training else x

    def script(more, **run):
        model = classifier("adam", Noise, lambda: layers.Dropout(0.3), run_eagerly=True)
        return our_fit(model, **ARRAYS, shuffle=True, callbacks=more, **run)

    assert_resumes(script, tmp_path)


def test_dropout_without_a_seed_resumes_beside_a_pipeline_that_draws_in_python(tmp_path):
    import tensorflow as tf

    def shake(x):
        return x + np.random.normal(size=x.shape).astype("float32")

    def augment(x, y):
        return tf.ensure_shape(tf.numpy_function(shake, [x], tf.float32), x.shape), y

    def script(more, **run):
        model = classifier("adam", lambda: layers.Dropout(0.3))
        return our_fit(model, x=dataset().batch(8).map(augment), callbacks=more, **run)

    assert_resumes(script, tmp_path)


def test_torch_compile_is_said_to_be_inexact(tmp_path):
    needs("torch")
    with pytest.raises(ResumeWarning, match="jit_compile=False"):
        our_fit(classifier(jit_compile=True), **ARRAYS, logdir=tmp_path)


def test_keras_layers_that_augment_in_tf_data_resume(tmp_path):
    def script(more, **run):
        model = classifier("sgd", lambda: layers.Reshape([2, 2, 1]), layers.Flatten)
        flip = layers.RandomFlip()

        def augment(x, y):
            import tensorflow as tf

            return tf.reshape(flip(tf.reshape(x, [-1, 2, 2, 1])), [-1, 4]), y

        data = dataset().shuffle(44).batch(8).map(augment, num_parallel_calls=2)
        return our_fit(model, x=data, callbacks=more, **run)

    assert_resumes(script, tmp_path)


@pytest.mark.parametrize("precision", ["float32", "mixed_float16"])
@pytest.mark.long
def test_a_callback_may_freeze_and_thaw(precision, tmp_path):
    def script(more, **run):
        keras.config.set_dtype_policy(precision)
        try:
            model = classifier("adam", lambda: layers.Dense(4), lambda: layers.Dense(4))
            model.layers[0].trainable = False
            model.compile(keras.optimizers.Adam(0.01), model.loss)
        finally:
            keras.config.set_dtype_policy("float32")

        def switch(epoch, logs):
            model.layers[0].trainable, model.layers[1].trainable = epoch >= 1, epoch != 2
            kernels.append([layer.kernel.numpy().tolist() for layer in model.layers[:2]])

        kernels, switching = [], keras.callbacks.LambdaCallback(on_epoch_begin=switch)
        history = our_fit(model, **ARRAYS, callbacks=[switching, *more], **run)
        switch(3, {})
        moved = [[a != b for a, b in zip(*kernels[n : n + 2], strict=True)] for n in range(3)]
        assert moved == [[False, True], [True, True], [True, False]]
        return history

    assert_resumes(script, tmp_path, crash_at=15)


def test_a_variable_in_the_loss_is_read_at_each_step_and_saved(tmp_path):
    def script(more, **run):
        model, weight = classifier(), variable(1.0)
        model.compile("sgd", lambda y, p: 0 * p[:, 0] + weight)
        double = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: weight.assign(weight * 2))
        return our_fit(
            model, **ARRAYS, validation_data=VALIDATION, callbacks=[double, *more], **run
        )

    history = assert_resumes(script, tmp_path).history
    assert history["loss"] == history["val_loss"] == [1, 2, 4]


def wrapping(slope=0.1, rate=0.5):
    torch = pytest.importorskip("torch")

    class Wrapping(keras.Model):
        def __init__(self):
            super().__init__()
            parts = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.LeakyReLU(slope)
            self.body = torch.nn.Sequential(*parts, torch.nn.Dropout(rate))
            self.head = layers.Dense(3, "softmax")
            self.register_buffer("seen", torch.zeros(()))

        def call(self, x, training=False):
            self.seen += bool(training)
            return self.head(self.body(x, training=training) + self.seen.to(x.device) / 100)

    set_seed(0)
    model = Wrapping()
    model.compile("adam", "sparse_categorical_crossentropy")
    return model


def test_modules_and_buffers_of_torch_resume_and_are_part_of_the_run(tmp_path):
    needs("torch")

    def script(more, **run):
        return our_fit(wrapping(), **ARRAYS, validation_data=VALIDATION, callbacks=more, **run)

    assert not assert_resumes(script, tmp_path).model.training
    with pytest.raises(ChangedError, match=r"negative_slope was 0\.1, and is now 0\.2"):
        our_fit(
            wrapping(0.2), **ARRAYS, validation_data=VALIDATION, logdir=tmp_path / "whole", epochs=4
        )


def edited(activation="relu", rate=0.3, momentum=0.9, x=X, power=2):
    hidden = lambda: layers.Dense(4, activation), lambda: layers.Dropout(rate)
    model = classifier("sgd", *hidden)
    model.compile(keras.optimizers.SGD(0.1, momentum), lambda y, p: p[:, 0] ** power)
    return model, ARRAYS | {"x": x}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"activation": "tanh"}, "activation was relu, and is now tanh"),
        ({"rate": 0.2}, "rate was 0.3, and is now 0.2"),
        ({"momentum": 0.8}, "momentum was 0.9, and is now 0.8"),
        ({"x": X + 1}, "data"),
        ({"power": 3}, "power was 2, and is now 3"),
    ],
)
@pytest.mark.long
def test_an_edit_is_refused_by_name(edit, message, tmp_path):
    def train(epochs, **edit):
        model, data = edited(**edit)
        return our_fit(model, **data, epochs=epochs, logdir=tmp_path)

    train(1)
    with pytest.raises(ChangedError, match=message):
        train(2, **edit)
    assert train(2).epoch == [0, 1]


def test_the_gradient_norm_is_logged(tmp_path):
    model = classifier(log_gradient_norm(keras.optimizers.SGD(0.1)))
    before = model.get_weights()
    our_fit(model, x=X, y=Y, batch_size=44, logdir=tmp_path, log_every=1)

    moves = [np.ravel(a - b) for a, b in zip(before, model.get_weights(), strict=True)]
    ((step, norm),) = curves(tmp_path)["train/gradient_norm/optimizer"]
    assert (step, norm) == (1, pytest.approx(np.linalg.norm(np.concatenate(moves)) / 0.1, 1e-4))


def test_the_export_of_a_run_has_the_models_weights_alone(tmp_path):
    our_fit(classifier(), **ARRAYS, logdir=tmp_path)

    names = export(tmp_path, tmp_path / "w.npz")

    assert sorted(names) == ["model/layers/0/bias", "model/layers/0/kernel"]


def test_the_manager_takes_a_model_and_its_optimizer(tmp_path):
    def make():
        return classifier("adam", layers.BatchNormalization, lambda: layers.Dropout(0.3, seed=1))

    keras_fit(model := make(), **ARRAYS)
    saved = model.get_weights()
    with CheckpointManager(tmp_path / "saved", {"model": model}) as manager:
        manager.save(1)
        keras_fit(model, **ARRAYS)  # The save may still be under way.
    with CheckpointManager(tmp_path / "saved", {"model": (other := make())}) as manager:
        manager.restore()
    np.testing.assert_equal(other.get_weights(), saved)
    keras_fit(other, **ARRAYS)
    np.testing.assert_equal(other.get_weights(), model.get_weights())

    export(tmp_path / "saved", tmp_path / "w.safetensors")
    other.set_weights(saved)
    other.save(tmp_path / "w.keras")
    for source in ("saved", "w.safetensors", "w.keras"):
        (fresh := make()).optimizer = None
        warm_start({"model": fresh}, tmp_path / source)
        np.testing.assert_equal(fresh.get_weights(), saved)


def crash_if_told(step):
    if os.environ.get("CRASH_AT") == str(step):
        raise Crash


def loop_on_batches(logdir):
    model = classifier("adam", layers.BatchNormalization, lambda: layers.Dropout(0.3))
    with Run(logdir, {"model": model}, save_every=4, log_every=2, quiet=True) as run:
        for _ in run.epochs(3):
            for x, y in run.batches(Arrays((X.astype("float32"), Y), 8)):
                noisy = x + keras.random.normal(x.shape)
                run.log(**model.train_on_batch(noisy, y, return_dict=True))
                crash_if_told(run.step)
    return model


def loop_of_torch(logdir, make_optimizer=None):
    needs("torch")
    model = classifier("sgd", lambda: layers.Dense(4), lambda: layers.Dropout(0.3))
    optimizer = make_optimizer(model) if make_optimizer else keras.optimizers.Adam(0.01)
    state = {"model": model, "optimizer": optimizer}
    with Run(logdir, state, save_every=4, log_every=2, quiet=True) as run:
        for _ in run.epochs(3):
            for x, _ in run.batches(Arrays((X.astype("float32"), Y), 8)):
                (loss := model(x, training=True)[:, 0].mean()).backward()
                if run.step % 3 == 0 and make_optimizer:
                    optimizer.step()
                elif run.step % 3 == 0:
                    weights = model.trainable_weights
                    optimizer.apply([weight.value.grad for weight in weights], weights)
                if run.step % 3 == 0:
                    model.zero_grad()
                run.log(loss=loss)
                crash_if_told(run.step)
    return model


def loop_with_an_optimizer_of_torch(logdir):
    torch = pytest.importorskip("torch")
    return loop_of_torch(logdir, lambda model: torch.optim.Adam(model.parameters(), 0.01))


@pytest.mark.parametrize("loop", [loop_on_batches, loop_of_torch, loop_with_an_optimizer_of_torch])
def test_a_loop_of_ones_own_resumes(loop, tmp_path):
    whole = loop(tmp_path / "whole")
    with pytest.raises(Crash), mock.patch.dict(os.environ, CRASH_AT="10"):
        loop(tmp_path / "broken")
    resumed = loop(tmp_path / "broken")

    np.testing.assert_equal(resumed.get_weights(), whole.get_weights())
    assert curves(tmp_path / "broken") == curves(tmp_path / "whole")


def test_what_only_tensorflow_can_do_says_so():
    needs("jax", "torch")
    for make in (lambda: Trainer(print, None, {}), lambda: Evaluator(print, [])):
        with pytest.raises(TrainingError, match=f"backend is '{BACKEND}'.*with fit or Run"):
            make()
