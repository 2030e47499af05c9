"""A compiled model's own steps, under a Trainer and an Evaluator."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.trainers.fitting.problems import (
    X,
    Y,
    classifier,
    curves,
    dataset,
    keras_fit,
    only_tensorflow,
)
from trainers import Evaluator, Trainer

DATA = dataset().batch(8)
pytestmark = only_tensorflow


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model.test_step,
        lambda model: lambda batch: model.test_step(batch),
        lambda model: functools.partial(tf.function(model.test_step)),
    ],
)
def test_an_evaluator_gives_what_evaluate_does(wrap):
    model = classifier()
    expected = model.evaluate(X[::-1], Y[::-1], verbose=0, return_dict=True)
    assert Evaluator(wrap(model), DATA)() == pytest.approx(expected)


def test_a_metric_with_one_class_is_a_number():
    model = keras.Sequential([keras.Input([4]), keras.layers.Dense(1, "sigmoid")])
    model.compile("sgd", "mse", metrics=[keras.metrics.F1Score(threshold=0.5)])
    data = dataset(y=(Y[:, None] > 0).astype("float32")).batch(8)
    expected = float(np.squeeze(model.evaluate(data, verbose=0)[1]))
    assert Evaluator(model.test_step, data)()["f1_score"] == pytest.approx(expected)


def test_a_step_that_returns_the_mean_of_each_batch_is_still_averaged():
    class Plain(keras.Model):
        def test_step(self, batch):
            return {"loss": tf.reduce_mean(batch[0])}

    model = Plain()
    model.compile()
    assert Evaluator(model.test_step, DATA)() == pytest.approx({"loss": X.mean()})


@pytest.mark.parametrize("mode", ["graph", pytest.param("eager", marks=pytest.mark.slow)])
def test_a_trainer_gives_the_history_of_fit_although_it_is_restarted(mode, tmp_path):
    def train(steps, **options):
        model = classifier(**options)
        evaluate = Evaluator(model.test_step, DATA)
        run = {"logdir": tmp_path, "log_every": 3, "mode": mode, "quiet": True}
        run["allow_changes"] = bool(options)
        return Trainer(model.train_step, DATA, {"model": model}, evaluate=evaluate, **run).train(
            steps
        )

    history = keras_fit(classifier(), x=DATA, validation_data=DATA, epochs=2).history
    train(8)
    report = train(12)
    assert report.train == pytest.approx({key: history[key][1] for key in ("loss", "accuracy")})
    found = curves(tmp_path)
    assert [value for _, value in found["train/loss"][1::2]] == pytest.approx(history["loss"])
    assert [value for _, value in found["eval/loss"]] == pytest.approx(history["val_loss"])
    assert list(train(13, metrics=None).train) == ["loss"]  # They need not fit.
