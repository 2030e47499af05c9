"""What `fit` cannot honour, it refuses or names."""

import inspect

import keras
import numpy as np
import pytest

from tests.trainers.fitting.problems import X, Y, batches, classifier, dataset, our_fit
from trainers import TrainingError
from trainers.fitting import fit

ARRAYS = {"x": X, "y": Y}


def test_it_takes_the_arguments_of_keras_in_their_order():
    def described(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind is not p.KEYWORD_ONLY][1:]

    assert described(fit) == described(keras.Model.fit)


def test_a_model_that_cannot_be_fitted_is_refused(monkeypatch):
    with pytest.raises(ValueError, match=r"call model\.compile"):
        fit(keras.Sequential([keras.layers.Dense(1)]), X, Y)
    with pytest.raises(TypeError, match="give a Keras 3 model first"):
        fit(X, Y)
    model = classifier()
    monkeypatch.setattr(keras.backend, "backend", lambda: "numpy")
    with pytest.raises(ValueError, match="cannot train on 'numpy'; set KERAS_BACKEND"):
        fit(model, X, Y)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: {}, "x is None"),
        (lambda: ARRAYS | {"epochs": 2.5}, "epochs is 2.5"),
        (lambda: ARRAYS | {"steps_per_epoch": 0}, "steps_per_epoch is 0"),
        (lambda: ARRAYS | {"validation_freq": 0}, "validation_freq is 0"),
        (lambda: ARRAYS | {"validation_split": 20}, "between 0 and 1"),
        (lambda: ARRAYS | {"max_seconds": 5}, "needs a logdir"),
        (lambda: ARRAYS | {"y": Y[:5]}, "same number of samples"),
        (lambda: ARRAYS | {"callbacks": [print]}, "give keras.callbacks.Callback"),
        (lambda: ARRAYS | {"callbacks": [keras.callbacks.BackupAndRestore("b")]}, "by logdir="),
        (
            lambda: ARRAYS | {"callbacks": [keras.callbacks.TensorBoard("run/")], "logdir": "run"},
            "another log_dir",
        ),
        (lambda: {"x": dataset().batch(8), "y": Y}, "`y` should not be passed"),
        (lambda: {"x": dataset().batch(8).repeat()}, "give steps_per_epoch"),
        (lambda: ARRAYS | {"validation_data": dataset().repeat()}, "give validation_steps"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_is_written(
    arguments, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((TypeError, ValueError), match=message):
        our_fit(classifier(), **arguments())
    assert not list(tmp_path.iterdir())


def test_arguments_without_effect_are_named(tmp_path):
    backup = keras.callbacks.BackupAndRestore(str(tmp_path / "backup"))
    unused = {"batch_size": 4, "validation_steps": 2, "callbacks": [backup]}
    model = classifier()
    with pytest.warns(UserWarning, match="no effect|not used") as caught:
        our_fit(model, x=dataset().batch(8), epochs=0, logdir=tmp_path, **unused)
    said = " ".join(str(warning.message) for warning in caught)
    assert all(name in said for name in ("batch_size=4", "validation_steps", "BackupAndRestore"))


def test_a_generator_that_runs_out_is_explained_and_the_scripts_draws_are_left_alone():
    model = classifier()
    before = np.random.get_state()
    with pytest.raises(TrainingError, match="generator has run out"):
        our_fit(model, x=(batch for batch in batches()), epochs=2)
    np.testing.assert_equal(np.random.get_state(), before)
