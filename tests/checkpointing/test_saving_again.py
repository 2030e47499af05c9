"""A loop may save the step that it has just saved or restored, as many do at their end."""

import os
import uuid

import pytest

from checkpointing import Checkpoint, CheckpointError, CheckpointManager, Keep, list_checkpoints
from checkpointing.stores import open_store
from tests.checkpointing.helpers import Counter, data_file, load, restored, save_steps


@pytest.fixture(params=["disk", "url"])
def folder(request, tmp_path):
    return tmp_path if request.param == "disk" else f"memory://{uuid.uuid4().hex}"


def test_an_unchanged_state_is_not_written_again_but_gets_the_new_metrics(tmp_path):
    save_steps(tmp_path, [1], losses={1: 0.5})
    os.link(data_file(tmp_path, 1), tmp_path / "witness")
    with CheckpointManager(tmp_path, Counter()) as manager:
        manager.save(manager.restore(), {"accuracy": 0.25})
        manager.save(1)
    assert Checkpoint.open(tmp_path).metrics == {"loss": 0.5, "accuracy": 0.25}
    assert data_file(tmp_path, 1).samefile(tmp_path / "witness")


@pytest.mark.parametrize("part", ["w", "box"])
def test_what_has_changed_in_between_is_saved(folder, part):
    state, fresh = Counter(1), Counter(1)
    with CheckpointManager(folder, state, Keep(last=1)) as manager:
        manager.save(1, {"loss": 0.5})
        state["w"].assign([7.0]) if part == "w" else state["box"].contents.update(step=7)
        manager.save(1, {"accuracy": 0.25})
    load(folder, fresh)
    assert (fresh["w"][0] if part == "w" else fresh["box"].contents["step"]) == 7
    assert [each.metrics for each in list_checkpoints(folder)] == [{"loss": 0.5, "accuracy": 0.25}]
    assert [name for name in open_store(folder).names() if "step" in name] == ["step-1"]


@pytest.mark.parametrize("is_killed", [False, True])
def test_the_old_checkpoint_comes_back_if_the_new_one_fails(folder, monkeypatch, is_killed):
    save_steps(folder, [1])
    store = type(open_store(folder))

    def move_and_fail(self, old, new, move=store.move):
        if new.endswith(".replaced") or not is_killed:
            move(self, old, new)
        if new.endswith(".replaced") or is_killed:
            raise OSError("the disk is gone")

    with monkeypatch.context() as patch, CheckpointManager(folder, state := Counter()) as manager:
        patch.setattr(store, "move", move_and_fail)
        manager.restore()
        state.set(2)
        manager.save(1)
        with pytest.raises(CheckpointError, match="the disk is gone"):
            manager.wait()
        assert manager.steps == ([] if is_killed else [1])
    assert restored(folder) == 1


def test_a_state_that_did_not_come_from_a_step_cannot_replace_it(tmp_path):
    save_steps(tmp_path, [1])
    with CheckpointManager(tmp_path, Counter()) as manager:
        for prepare in (lambda: None, lambda: manager.restore(only="w")):
            prepare()
            with pytest.raises(CheckpointError, match="has reached step 1"):
                manager.save(1)
