"""A script that calls `fit` is stopped, and run again."""

import os
import pickle
import signal

import keras
import numpy as np
import pytest
from keras import layers

from checkpointing import Checkpoint, Keep
from summaries import read_events, read_run
from tests.support.jobs import exit_code, forked
from tests.trainers.fitting.problems import (
    BACKEND,
    VALIDATION,
    Crash,
    CrashAt,
    Sequence,
    Stepping,
    X,
    Y,
    assert_same,
    classifier,
    curves,
    dataset,
    dropout,
    our_fit,
)
from trainers import TrainingError

ARRAYS = {"x": X, "y": Y, "batch_size": 8}
pytestmark = [
    pytest.mark.filterwarnings("error::trainers.ResumeWarning"),
    pytest.mark.filterwarnings("ignore:`shuffle=True` was passed"),
]


class Reshuffled(Sequence):
    def on_epoch_end(self):
        order = np.random.permutation(len(X))
        self.batches = Sequence(X[order], Y[order]).batches


def sampled():
    while True:
        rows = np.random.randint(len(X), size=8)
        yield X[rows], Y[rows]


def torch_loader():
    torch = pytest.importorskip("torch")
    rows = list(zip(X, Y, strict=True))
    return torch.utils.data.DataLoader(rows, 8, True, generator=torch.Generator().manual_seed(0))


DATA = {
    "arrays": lambda: ARRAYS | {"validation_data": VALIDATION},
    "dataset": lambda: {
        "x": dataset().shuffle(44).batch(8),
        "validation_data": dataset().shuffle(44).batch(8),
        "validation_steps": 3,
    },
    "endless": lambda: {
        "x": dataset().shuffle(44).repeat().batch(8),
        "steps_per_epoch": 6,
        "validation_data": VALIDATION,
    },
    "generator": lambda: {
        "x": sampled(),
        "steps_per_epoch": 6,
        "validation_data": sampled(),
        "validation_steps": 3,
    },
    "py_dataset": lambda: {"x": Reshuffled(), "validation_data": Sequence()},
    "torch": lambda: {"x": torch_loader(), "validation_data": VALIDATION},
}


def fine_tune(logdir, kind="arrays", first=(), second=(), epochs=2, **options):
    """Two phases on the same data. Returns both Histories, and the weights between them."""
    model = classifier("adam", lambda: layers.Dense(4), dropout)
    data = DATA[kind]() | {"shuffle": True, "logdir": logdir, "log_every": 2, "save_every": 4}
    model.layers[0].trainable = False
    model.compile("adam", model.loss, metrics=["accuracy"], **options)
    before = our_fit(model, **data, epochs=epochs, callbacks=first)
    between = model.get_weights()
    model.layers[0].trainable = True
    model.layers[1].rate /= 2
    model.compile(keras.optimizers.SGD(0.05, 0.9), model.loss, **options)
    after = our_fit(model, **data, epochs=4, initial_epoch=2, callbacks=second)
    return before, between, after


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("dataset", {}),
        *(slow(kind, {}) for kind in DATA if kind != "dataset"),
        slow("arrays", {"run_eagerly": True}),
        slow("arrays", {"jit_compile": True}),
    ],
)
def test_two_phases_survive_a_restart_in_either(kind, options, tmp_path):
    if BACKEND == "torch" and "jit_compile" in options:
        pytest.skip("torch.compile is not exact, and fit says so.")
    expected = fine_tune(tmp_path / "unbroken", kind, **options)
    run = tmp_path / "broken"
    with pytest.raises(Crash):
        fine_tune(run, kind, first=[CrashAt("on_test_begin", 2)], **options)
    with pytest.raises(Crash):
        fine_tune(run, kind, second=[CrashAt("on_train_batch_end", 9)], **options)
    before, between, after = fine_tune(run, kind, **options)
    assert before.history == expected[0].history
    assert before.epoch == [0, 1]
    np.testing.assert_equal(between, expected[1])
    assert_same(after, expected[2])
    for part in (".", "fit-2"):
        assert curves(run / part) == curves(tmp_path / "unbroken" / part)
    assert [step for step, _ in curves(run / "fit-2")["train/epoch"]] == [18, 24]


def test_a_later_phase_does_not_go_on_from_an_earlier_one_that_has_changed(tmp_path):
    def script(epochs):
        model = classifier()
        our_fit(model, **ARRAYS, epochs=epochs, logdir=tmp_path)
        return our_fit(model, **ARRAYS, logdir=tmp_path)

    assert script(1).epoch == [0]  # As in Keras, it trains further.
    assert Checkpoint.open(tmp_path / "fit-2").step == 12
    with pytest.raises(TrainingError, match=r"fit-2 went on from an earlier call"):
        script(2)


def killed_script(logdir, hook=None, count=0, number=0):
    model = classifier(keras.optimizers.Adam(0.01, use_ema=True), dropout)
    callbacks = [keras.callbacks.SwapEMAWeights(), keras.callbacks.CSVLogger(f"{logdir}.csv")]
    if hook:
        callbacks.append(CrashAt(hook, count, lambda: os.kill(os.getpid(), number)))
    data = ARRAYS | {"validation_data": VALIDATION, "shuffle": True, "epochs": 4}
    history = our_fit(model, **data, callbacks=callbacks, logdir=logdir, log_every=2, save_every=5)
    logdir.with_suffix(".result").write_bytes(pickle.dumps((history.history, model.get_weights())))


@pytest.mark.parametrize(
    "kills",
    [
        [("on_train_batch_end", 9, signal.SIGKILL), ("on_test_batch_end", 5, signal.SIGTERM)],
        slow(
            [
                ("on_train_batch_begin", 2, signal.SIGTERM),
                ("on_test_batch_end", 5, signal.SIGKILL),
                ("on_epoch_end", 2, signal.SIGKILL),
                ("on_epoch_end", 1, signal.SIGTERM),
                ("on_train_end", 1, signal.SIGKILL),
            ]
        ),
    ],
)
def test_real_kills_change_nothing(kills, tmp_path):
    broken, unbroken = tmp_path / "broken", tmp_path / "unbroken"
    for hook, count, number in kills:
        with forked(killed_script, broken, hook, count, number) as process:
            assert exit_code(process) == -number
    for logdir in (broken, unbroken):
        killed_script(logdir)
    results = [pickle.loads(x.with_suffix(".result").read_bytes()) for x in (broken, unbroken)]
    np.testing.assert_equal(*results)
    assert curves(broken) == curves(unbroken)
    assert broken.with_suffix(".csv").read_text() == unbroken.with_suffix(".csv").read_text()


def test_max_seconds_returns_and_the_next_call_goes_on(tmp_path):
    data = ARRAYS | {"epochs": 2, "shuffle": True, "logdir": tmp_path}
    model = classifier()
    history = our_fit(model, **data, max_seconds=1e-9)
    assert not history.finished
    assert history.epoch == []
    history = our_fit(model, **data, max_seconds=1000)
    assert history.finished
    assert_same(history, our_fit(classifier(), **data | {"logdir": None}))


def test_a_phase_waits_for_the_one_whose_time_ran_out(tmp_path, capsys):
    model = classifier()
    our_fit(model, **ARRAYS, logdir=tmp_path, max_seconds=1e-9)
    model.compile("adam", model.loss)
    assert not our_fit(model, **ARRAYS, logdir=tmp_path).finished
    assert "waits" in capsys.readouterr().err
    assert not model.optimizer.built


@pytest.mark.parametrize("kind", ["arrays", slow("dataset"), slow("py_dataset")])
def test_each_epoch_of_each_call_has_its_own_order(kind):
    class Hashing(Stepping, keras.Model):
        def call(self, x):
            return x

        def advance(self, data):
            self.order.assign(self.order * 0.5 + keras.ops.cast(data[0][0, 0], "float32"))
            return {"order": self.order.value}

    model = Hashing()
    model.order = model.add_weight(shape=(), initializer="zeros")
    model.compile()
    reset = [keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: model.order.assign(0))]
    data = DATA[kind]() if kind == "dataset" else ARRAYS if kind == "arrays" else {"x": Sequence()}
    data = data | {"validation_data": None, "validation_steps": None}
    calls = [our_fit(model, **data, epochs=3, shuffle=True, callbacks=reset) for _ in range(2)]
    assert len({order for call in calls for order in call.history["order"]}) == 6


def test_the_run_has_curves_a_graph_and_its_best_checkpoint(tmp_path):
    model = classifier(keras.optimizers.SGD(keras.optimizers.schedules.PolynomialDecay(0.5, 24, 0)))
    data = ARRAYS | {"validation_data": (X, (Y + 1) % 3), "validation_freq": 2, "epochs": 4}
    keep = Keep(last=1, best=1, metric="val_loss")
    history = our_fit(model, **data, logdir=tmp_path, log_every=3, keep=keep).history

    found = curves(tmp_path)
    assert found["train/epoch_loss"] == list(zip([6, 12, 18, 24], history["loss"], strict=True))
    assert found["train/loss"][1::2] == found["train/epoch_loss"]
    assert found["eval/epoch_accuracy"] == list(zip([12, 24], history["val_accuracy"], strict=True))
    rates = read_run(tmp_path / "train").scalars("learning_rate")
    np.testing.assert_allclose(rates.values, 0.5 - 0.5 * rates.steps / 24, atol=1e-6)
    events = [event for file in (tmp_path / "train").glob("events*") for event in read_events(file)]
    assert any(b"Softmax" in event.graph_def for event in events) == (BACKEND == "tensorflow")
    assert Checkpoint.open(tmp_path, "best").step == 12 * (1 + np.argmin(history["val_loss"]))

    with pytest.raises(TrainingError, match="batch_size was 8 and is now 4"):
        our_fit(classifier(), **data | {"batch_size": 4}, logdir=tmp_path)
