"""One checkpoint can be looked into, compared, copied and restored from, without a state."""

import shutil

import pytest
import tensorflow as tf

from checkpointing import Checkpoint, CheckpointError, CheckpointManager, Keep, MismatchError
from tests.checkpointing.helpers import Box, Counter, data_file, flip, restored, save_steps


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "run" / "checkpoints"
    save_steps(folder, [1, 2, 3], Keep(best=1, metric="loss"), losses={2: 0.1, 3: 0.2})
    return folder


def test_a_checkpoint_tells_what_it_holds(folder):
    best = Checkpoint.open(folder.parent, "best")
    assert (best.step, best.metrics, best.specs["w"].shape) == (2, {"loss": 0.1}, (64,))
    assert best.read(["w"])["w"].tolist() == [2] * 64
    assert best.state_dict("box") == {"step": 2, "array": [2]}
    with pytest.raises(KeyError):
        best.state_dict("w")
    with pytest.raises(CheckpointError, match="1, 2, 3"):
        Checkpoint.open(folder, 7)
    assert not best.differences(Checkpoint.open(folder / "step-2"))
    assert list(best.differences(Checkpoint.open(folder))) == ["box", "box/.state/array", "w"]


@pytest.mark.parametrize("protocol", ["", "memory://"])
def test_a_copy_outlives_its_source(folder, tmp_path, protocol):
    target = f"{protocol}{tmp_path}/copy"
    Checkpoint.open(folder, 2).copy_to(target)
    shutil.rmtree(folder)
    assert restored(target) == 2
    assert Checkpoint.open(target, "best").metrics == {"loss": 0.1}


def test_an_opened_checkpoint_is_the_newest_sound_one_and_is_not_read_again(folder):
    flip(data_file(folder, 3))
    state = Counter()
    with CheckpointManager(folder, state) as manager:
        with pytest.warns(UserWarning, match=r"step-3\.damaged"):
            checkpoint = manager.open()
        flip(data_file(folder, 2))
        assert checkpoint.state_dict("box")["array"] == [2]
        assert manager.restore(checkpoint) == state.step == 2


def test_keys_that_do_not_fit_can_be_skipped(folder):
    state = {"w": tf.Variable(tf.zeros(64)), "new": Box()}
    manager = CheckpointManager(folder, state, read_only=True)
    with pytest.raises(MismatchError) as raised:
        manager.restore()
    assert raised.value.keys == ["new", "box"]
    assert manager.restore(skip=raised.value.keys) == state["w"][0] == 3


def test_rolling_back_and_ranking_need_no_state(folder):
    with CheckpointManager(folder, {}) as manager:
        assert manager.rollback("best") == 2
        manager.add_metrics(1, {"loss": 0.0})
        assert (manager.steps, manager.best_step) == ([1, 2], 1)
