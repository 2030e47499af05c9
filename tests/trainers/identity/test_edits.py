"""An edit that changes what a run computes is refused, and no other edit is."""

import shutil
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support.toy import files
from tests.trainers.identity.scripts import FIT, TRAINER, bits, edited, start
from trainers import ChangedError, Trainer, fork
from trainers.cli import main

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

BOTH = [
    ('"relu"', '"tanh"', r"model/layers/\d: activation was relu, and is now tanh"),
    ("PENALTY = 0.01", "PENALTY = 0.02", "PENALTY was 0.01, and is now 0.02"),
    ("+ PENALTY", "- PENALTY", "(loss|train_step) has changed"),
    ("y = x[:, :1] * 2", "y = x[:, :1] * 2; y[3] = 0", r"data: arrays\[1\] has changed"),
    ("x[16:], y[16:]", "x[8:16], y[8:16]", r"data: arrays\[0\] has changed"),
    ("Dense(1)", 'Dense(1, bias_initializer="ones")', "bias_initializer was Zeros|in .*bias"),
    ("# Ready.", "model.weights[0].assign(model.weights[0] * 1.01)", "starting weights"),
]
EDITS = {
    "fit": [
        *BOTH,
        ("beta_1=0.9", "beta_1=0.8", "optimizer: beta_1 was 0.9, and is now 0.8"),
        ("hidden + inputs", "hidden * inputs", "the wiring has changed"),
        ("inputs * 1.25", "inputs * 1.75", "call has changed"),
        ('["mae"]', '["mse"]', "metrics.* was mae, and is now mse"),
        ("0.1 / (1 + epoch)", "0.1 / (2 + epoch)", "LearningRateScheduler: schedule has changed"),
        ("callbacks = [", "callbacks = [keras.callbacks.EarlyStopping(), ", "EarlyStopping is new"),
    ],
    "Trainer": [
        *BOTH,
        ("(0.1, 100)", "(0.1, 200)", "learning_rate: decay_steps was 100, and is now 200"),
        ("tf.reduce_max", "tf.reduce_min", "evaluate: step has changed"),
        ('"error", 50', '"error", 1', "EarlyStopping: patience was 50, and is now 1"),
        ("y[:16]), 8)", "y[:16]), 4)", "data: batch_size was 8, and is now 4"),
    ],
}
SCRIPTS = {"fit": FIT, "Trainer": TRAINER}
MODES = ["graph", "eager", pytest.param("xla", marks=pytest.mark.slow)]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("way", SCRIPTS)
def test_each_edit_is_named_and_touches_nothing(way, mode, tmp_path):
    start(tmp_path, SCRIPTS[way], mode=mode)
    before = files(tmp_path / "run")

    for index, (old, new, phrase) in enumerate(EDITS[way]):
        with pytest.raises(ChangedError, match=phrase) as caught:
            start(tmp_path, edited(SCRIPTS[way], old, new), 1 + index % 2, mode)
        assert len(caught.value.changes) <= 2, old

    assert all(way in str(caught.value) for way in ("logdir", "{id}", "fork", "allow_changes=True"))
    assert files(tmp_path / "run") == before


HARMLESS = [
    *("PENALTY", "WEIGHT", "error", "miss", '"miss"', '"error"'),
    *("set_seed(0)", "keras.layers.Dense(1, name=None)  # Shifts the names.\n\nset_seed( 0 )"),
    *("result =", "print('Starting'); result ="),
]
REPORTING = {
    "fit": ["callbacks = [", "callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=print), "],
    "Trainer": ["hooks = [", "hooks = [WeightHistograms(model), lambda r: print(r.step), "],
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("way", SCRIPTS)
def test_a_harmless_edit_resumes_exactly(way, mode, tmp_path):
    unbroken = start(tmp_path, SCRIPTS[way], 2, mode, "unbroken")
    start(tmp_path, SCRIPTS[way], 1, mode)
    moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    pairs = [*HARMLESS[: 4 if way == "fit" else 6], *HARMLESS[6:], *REPORTING[way]]

    script = edited(SCRIPTS[way], *pairs) + "model.summary()"

    assert bits(start(tmp_path, script, 2, mode, moved)) == bits(unbroken)


def test_code_that_is_rewritten_to_the_same_graph_is_no_change(tmp_path):
    start(tmp_path, TRAINER)
    script = edited(TRAINER, "tf.square(model(batch[0]) - batch[1])", "squared(*batch)")
    helper = "def squared(x, y):\n    return tf.square(model(x) - y)\n"

    assert start(tmp_path, helper + script, 2)["result"].epoch == 2


def test_upgraded_libraries_are_no_change_and_hide_none(tmp_path, monkeypatch):
    start(tmp_path, FIT)
    monkeypatch.setattr(keras, "__version__", "3.11.9")

    with pytest.raises(ChangedError, match="activation"), pytest.warns(match="bit-exact"):
        start(tmp_path, edited(FIT, '"relu"', '"tanh"'), 2)
    with pytest.warns(match="may not be bit-exact"):
        assert start(tmp_path, FIT, 2)["result"].epoch == [0, 1]


@pytest.mark.parametrize("way", SCRIPTS)
def test_an_allowed_change_is_recorded_and_needs_the_flag_once(way, tmp_path, capsys):
    changed = edited(SCRIPTS[way], '"relu"', '"tanh"')
    start(tmp_path, SCRIPTS[way])
    shutil.copytree(tmp_path / "run", tmp_path / "before")

    start(tmp_path, changed, allow_changes=True)  # The run is finished, so nothing is saved.
    start(tmp_path, changed, 2)
    start(tmp_path, changed, 3)

    with pytest.raises(ChangedError, match="was tanh, and is now relu"):
        start(tmp_path, SCRIPTS[way], 3)
    capsys.readouterr()
    assert main(["diff", str(tmp_path / "before"), str(tmp_path / "run")]) == 1
    said = capsys.readouterr().out
    assert "in the second, after step 2: model/layers/" in said
    assert said.count("activation was relu, and is now tanh") == 2


def test_a_fork_takes_changes_until_it_has_trained(tmp_path):
    start(tmp_path, TRAINER)
    fork(tmp_path / "run", tmp_path / "fork")

    start(tmp_path, edited(TRAINER, "= 0.01", "= 0.02"), 2, logdir="fork")

    with pytest.raises(ChangedError, match=r"PENALTY was 0.02"):
        start(tmp_path, edited(TRAINER, "= 0.01", "= 0.03"), 3, logdir="fork")


def test_a_new_rate_needs_steps_that_remain(tmp_path):
    script = edited(FIT, "0, callbacks,", "0, [],")
    slower = edited(script, "Adam(0.01", "Adam(0.001")
    start(tmp_path, script)

    with pytest.raises(ChangedError, match=r"was 0\.01 and is now 0\.001, and no step remains"):
        start(tmp_path, slower)

    assert float(start(tmp_path, slower, 2)["model"].optimizer.learning_rate) == pytest.approx(1e-3)


@pytest.mark.parametrize(
    "saving",
    [
        "keras.callbacks.ModelCheckpoint(OWN, save_weights_only=True)",
        "keras.callbacks.ModelCheckpoint(OWN, save_weights_only=True, save_freq=3)",
        "",
    ],
    ids=["each epoch", "some batches", "after fit"],
)
@pytest.mark.long
def test_a_script_that_loads_its_own_save_resumes(saving, tmp_path):
    loading = "OWN = FOLDER / 'own.weights.h5'\nif OWN.exists(): model.load_weights(OWN)\n"
    script = edited(
        FIT, "model.compile", f"{loading}model.compile", "(rate)]", f"(rate), {saving}]"
    )
    script += "" if saving else "model.save_weights(OWN)"
    start(tmp_path, script, 2)

    resumed = start(tmp_path, script, 3)

    assert bits(resumed) == bits(start(tmp_path, FIT, 3, logdir="unbroken"))


@pytest.mark.parametrize("way", SCRIPTS)
@pytest.mark.long
def test_each_version_of_a_script_gets_a_folder_and_finds_it_again(way, tmp_path):
    def folder(script, target=1):
        names = start(tmp_path, script, target, logdir="runs/{id}")
        return names.get("trainer", names["result"]).logdir

    versions = [SCRIPTS[way], *(edited(SCRIPTS[way], *edit[:2]) for edit in (BOTH[0], *BOTH[3::3]))]
    folders = list(map(folder, versions))

    assert len(set(folders)) == len(list((tmp_path / "runs").iterdir())) == 4
    assert [folder(f"# A comment.\n{version}", 2) for version in versions] == folders


def test_many_weights_that_a_step_names_are_not_taken_for_its_constants(tmp_path):
    def train(steps):
        def step():
            return {"w": sum(weight.assign_add(1.0) for weight in weights)}

        weights = [tf.Variable(np.random.default_rng().random(dtype="f4")) for _ in range(200)]
        return Trainer(step, None, {"w": weights}, mode="eager", logdir=tmp_path).train(steps)

    with mock.patch("trainers.changes.identify.is_seeded", return_value=False):
        first = train(1)
        assert train(2).train["w"] > first.train["w"]
