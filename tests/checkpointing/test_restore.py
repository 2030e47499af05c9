"""Restoring is strict, all-or-nothing, and tells a resume from a look at an older step."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from checkpointing import CheckpointError, CheckpointManager, Keep, MismatchError
from tests.checkpointing.helpers import Box, Log, data_file, flip, load, save


def test_mismatch_lists_every_difference_and_changes_nothing(tmp_path):
    v = tf.Variable
    save(tmp_path, {"ok": v(1), "shape": v([1, 2]), "type": v(1), "gone": v(1), "box": Box(a=1)})
    state = {"ok": v(0), "shape": v([0]), "type": v(0.0), "new": v(0), "box": Box(a=0), "b": Box()}
    with pytest.raises(MismatchError) as raised:
        load(tmp_path, state)
    assert str(raised.value).splitlines()[:-1] == [
        f"Checkpoint 0 in {tmp_path} does not fit this state; nothing was restored.",
        "  new: missing from the checkpoint",
        "  shape: saved (2,), now (1,)",
        "  type: saved as int32, now float32",
        "  b: missing from the checkpoint",
        "  gone: unexpected, saved but not in this state",
    ]
    assert (state["ok"], state["box"].contents) == (0, {"a": 0})


def test_an_object_that_refuses_its_state_undoes_the_others(tmp_path):
    save(tmp_path, {"a": Box(x=1), "rng": np.random.PCG64(), "w": tf.Variable(1)})
    state = {"a": Box(x=0), "rng": np.random.Philox(), "w": tf.Variable(0)}
    with pytest.raises(MismatchError, match="'rng' refused"):
        load(tmp_path, state)
    assert (state["a"].contents, state["w"]) == ({"x": 0}, 0)


def test_a_layer_of_another_class_at_the_same_position_is_refused(tmp_path):
    def model(norm):
        return {"model": keras.Sequential([keras.Input((4,)), norm])}

    save(tmp_path, model(layers.LayerNormalization()))
    with pytest.raises(MismatchError, match="layers/0: saved from a LayerNormalization, now a Gr"):
        load(tmp_path, model(layers.GroupNormalization(2)))


def test_an_unbuilt_model_is_refused_with_how_to_build_it(tmp_path):
    save(tmp_path, {"model": keras.Sequential([keras.Input((4,)), layers.Dense(2)])})
    with pytest.raises(MismatchError, match=r"'model' is not built yet\. Call its build\(input"):
        load(tmp_path, {"model": keras.Sequential([layers.Dense(2)])})


def test_an_unbuilt_optimizer_is_built_if_its_variables_are_in_the_state(tmp_path):
    weight, optimizer = tf.Variable([1.0]), keras.optimizers.SGD(0.5, momentum=0.9)
    optimizer.apply([tf.constant([2.0])], [weight])
    save(tmp_path / "both", {"w": weight, "optimizer": optimizer})
    save(tmp_path / "alone", {"optimizer": optimizer})

    fresh = keras.optimizers.SGD(momentum=0.9)
    with pytest.raises(MismatchError, match=r"build\(model.trainable_variables\)"):
        load(tmp_path / "alone", {"optimizer": fresh})
    with pytest.raises(MismatchError, match="w: saved"):
        load(tmp_path / "both", {"w": tf.Variable([0.0, 0.0]), "optimizer": fresh})
    assert not fresh.built
    load(tmp_path / "both", {"w": tf.Variable([0.0]), "optimizer": fresh})
    assert fresh.momentums[0].numpy() == [-1.0]


def test_only_ignores_the_rest_on_both_sides(tmp_path):
    v = tf.Variable
    save(tmp_path, {"net": {"a": v(1), "ab": v(2)}, "gone": v(3), "box": Box(x=np.ones(2))})
    state = {"net": {"a": v(0), "ab": v(0.0)}, "new": v(0), "box": Box()}
    assert load(tmp_path, state, only=["net/a", "box"]) == 0
    assert (state["net"]["a"], state["box"].contents["x"].tolist()) == (1, [1, 1])
    with pytest.raises(MismatchError, match="nett: named in `only`"):
        load(tmp_path, state, only="nett")


def test_only_finds_shared_weights_that_were_stored_under_another_name(tmp_path):
    model = keras.Sequential([keras.Input((2,)), layers.Dense(2), layers.Dense(1)])
    save(tmp_path, {"encoder": model.layers[0], "model": model})
    other = keras.Sequential([keras.Input((2,)), layers.Dense(2), layers.Dense(1)])
    load(tmp_path, {"model": other}, only=["model"])
    np.testing.assert_equal(other.get_weights(), model.get_weights())


def test_weights_that_are_no_longer_shared_are_a_mismatch(tmp_path):
    shared = tf.Variable(1)
    save(tmp_path, {"a": shared, "b": shared})
    with pytest.raises(MismatchError, match="b: was shared with a"):
        load(tmp_path, {"a": tf.Variable(0), "b": tf.Variable(0)})


@pytest.fixture
def run(tmp_path):
    """Steps 1 to 3, of which 2 is the best, and a log that has gone on."""
    state = {"w": tf.Variable(0), "log": Log()}
    with CheckpointManager(tmp_path, state, Keep(best=1, metric="loss")) as manager:
        for step, loss in ((1, 0.5), (2, 0.1), (3, 0.3)):
            state["w"].assign(step)
            state["log"].contents = {"at": step}
            manager.save(step, {"loss": loss})
        state["log"].contents = {"at": 4}
        manager.wait()
        yield manager, state["w"], state["log"]


@pytest.mark.parametrize(
    ("options", "step", "log_at", "steps"),
    [
        ({}, 3, 3, [1, 2, 3]),
        ({"step": 3}, 3, 3, [1, 2, 3]),
        ({"step": 1}, 1, 4, [1, 2, 3]),
        ({"step": "best"}, 2, 4, [1, 2, 3]),
        ({"step": "best", "rollback": True}, 2, 2, [1, 2]),
        ({"only": "w"}, 3, 4, [1, 2, 3]),
    ],
)
def test_logs_and_later_checkpoints_follow_only_a_resume(run, options, step, log_at, steps):
    manager, weight, log = run
    assert manager.restore(**options) == step
    assert (weight, log.contents["at"], manager.steps) == (step, log_at, steps)


def test_a_reader_leaves_logs_alone_and_needs_none(run, tmp_path):
    _, weight, log = run
    assert load(tmp_path, {"w": weight, "log": log}) == 3
    assert log.contents == {"at": 4}
    assert load(tmp_path, {"w": weight}, step="best") == 2


def test_a_fallback_takes_logs_back_and_only_takes_the_same_step(run, tmp_path):
    manager, _, log = run
    flip(data_file(tmp_path, 3), offset=-1)
    with pytest.warns(UserWarning, match="Restored step 2"):
        assert manager.restore(only="log") == 2
    assert log.contents == {"at": 2}


def test_logs_are_reset_when_nothing_was_ever_saved(tmp_path):
    state = {"log": Log(at=9), "box": Box(at=9)}
    assert load(tmp_path, state) is None
    with CheckpointManager(tmp_path, state) as manager:
        assert manager.restore(only="box") is None
        assert state["log"].contents == {"at": 9}
        assert manager.restore() is None
    assert (state["log"].contents, state["box"].contents) == ({}, {"at": 9})


def test_saving_an_old_step_takes_a_rollback_which_deletes_nothing(run, tmp_path):
    manager, *_ = run
    manager.restore(1)
    for step in (2, 3):
        with pytest.raises(CheckpointError, match="rollback=True"):
            manager.save(step)
    for _ in range(2):
        manager.restore(1, rollback=True)
        assert tf.train.latest_checkpoint(tmp_path) == f"{tmp_path}/step-1/state"
        manager.save(2)
    assert manager.steps == [1, 2]
    aside = {path.parent.name for path in tmp_path.glob("*.abandoned*/manifest.json")}
    assert aside == {"step-2.abandoned", "step-2.abandoned-2", "step-3.abandoned"}


def test_a_step_that_is_not_there_is_an_error_that_lists_the_others(run, tmp_path):
    with pytest.raises(CheckpointError, match="1, 2, 3"):
        run[0].restore(7)
    with pytest.raises(CheckpointError, match="no checkpoint"):
        load(tmp_path / "empty", {}, step=7)


def test_mismatches_says_what_restore_would_refuse_and_changes_nothing(tmp_path):
    weight, optimizer = tf.Variable([1.0]), keras.optimizers.Adam()
    optimizer.build([weight])
    save(tmp_path, {"w": weight, "optimizer": optimizer, "n": tf.Variable([1, 2])})
    state = {"w": tf.Variable([0.0]), "optimizer": keras.optimizers.Adam(), "n": tf.Variable([0])}
    manager = CheckpointManager(tmp_path, state, read_only=True)
    checkpoint = manager.open()

    assert manager.mismatches(checkpoint) == {"n": "saved (2,), now (1,)"}
    assert manager.mismatches(checkpoint, skip="n") == {}
    assert (state["w"][0], state["optimizer"].built) == (0, False)
    with pytest.raises(MismatchError) as raised:
        manager.restore(checkpoint)
    error = raised.value
    assert error.problem.endswith("now (1,)")
    assert error.remedy.startswith("Use another folder")
    assert str(error) == f"{error.problem}\n{error.remedy}"
