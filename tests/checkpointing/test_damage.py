"""Damage is always noticed, and never costs more than the damaged checkpoint."""

import random
import shutil

import pytest
import tensorflow as tf

from checkpointing import CheckpointError, DamagedError, Keep
from checkpointing.format.manifest import Manifest
from tests.checkpointing.helpers import contents, data_file, flip, restored, save_steps


@pytest.fixture
def folder(tmp_path):
    save_steps(tmp_path, [1, 2])
    return tmp_path


def cut(path, rng):
    path.write_bytes(path.read_bytes()[: rng.randrange(path.stat().st_size)])


def flip_a_bit(path, rng):
    flip(path, rng.randrange(path.stat().st_size), rng.randrange(8))


def append(path, rng):
    path.write_bytes(path.read_bytes() + rng.randbytes(3))


def zero(path, rng):
    path.write_bytes(bytes(path.stat().st_size))


def remove(path, rng):
    path.unlink()


def mix_up(path, rng):
    shutil.copy(path.parents[1] / "step-1" / path.name, path)


@pytest.mark.parametrize("damage", [cut, flip_a_bit, append, zero, remove, mix_up])
@pytest.mark.parametrize("name", ["manifest.json", "state.index", "state.data-00000-of-00001"])
def test_restore_falls_back_and_sets_the_damaged_one_aside(folder, name, damage):
    damage(folder / "step-2" / name, random.Random(0))
    damaged = contents(folder / "step-2")
    with pytest.warns(UserWarning, match=r"2 in .* is damaged.*step-2\.damaged.*Restored step 1"):
        assert restored(folder) == 1
    assert contents(folder / "step-2.damaged") == damaged
    assert tf.train.latest_checkpoint(folder) == f"{folder}/step-1/state"
    save_steps(folder, [2, 3], Keep(last=1))
    assert (restored(folder), contents(folder / "step-2.damaged")) == (3, damaged)


def test_seeded_random_damage_is_never_missed(folder):
    rng = random.Random(1)
    files = sorted((folder / "step-2").iterdir())
    for _ in range(300):
        path = rng.choice(files)
        sound = path.read_bytes()
        rng.choice([cut, flip_a_bit, flip_a_bit, flip_a_bit])(path, rng)
        with pytest.warns(UserWarning, match="is damaged"):
            assert restored(folder, read_only=True) == 1
        path.write_bytes(sound)
    assert restored(folder) == 2


def test_with_none_sound_every_attempt_raises_and_nothing_moves(folder):
    for step in (1, 2):
        flip(data_file(folder, step))
    for _ in range(2):
        with pytest.raises(DamagedError, match=r"(?s)Checkpoint 2 .*Checkpoint 1 "):
            restored(folder)
    assert {path.name for path in folder.glob("step-*")} == {"step-1", "step-2"}


def test_a_step_asked_for_by_number_does_not_fall_back(folder):
    flip(data_file(folder, 2))
    with pytest.raises(DamagedError):
        restored(folder, 2)


def test_vanished_checkpoints_are_no_fresh_start(folder):
    shutil.rmtree(folder / "step-1")
    (folder / "step-2").rename(folder / "step-2.damaged")
    with pytest.raises(CheckpointError, match=r"'step-2\.damaged' shows"):
        restored(folder)
    shutil.rmtree(folder / "step-2.damaged")
    with pytest.raises(CheckpointError, match="'checkpoint' shows"):
        restored(folder)
    (folder / "checkpoint").unlink()
    assert restored(folder) is None


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("damage", [cut, zero, remove])
def test_a_damaged_checkpoint_file_costs_nothing(folder, damage):
    damage(folder / "checkpoint", random.Random(0))
    assert restored(folder) == 2
    assert tf.train.latest_checkpoint(folder) == f"{folder}/step-2/state"


def test_pruning_spares_a_checkpoint_whose_manifest_is_unreadable(folder):
    flip(folder / "step-2" / "manifest.json")
    save_steps(folder, [3], Keep(last=2))
    assert {path.name for path in folder.glob("step-*")} == {"step-1", "step-2", "step-3"}


@pytest.mark.parametrize("same_layout", [True, False])
def test_a_newer_format_is_refused_and_not_set_aside(folder, monkeypatch, same_layout):
    path = folder / "step-2" / "manifest.json"
    with monkeypatch.context() as patch:
        patch.setattr("checkpointing.format.manifest.FORMAT", 99)
        path.write_bytes(Manifest(2).to_bytes() if same_layout else b'{"format": 99}')
    with pytest.raises(CheckpointError, match=r"has format 99.*Upgrade"):
        restored(folder)
    assert path.exists()


@pytest.mark.parametrize("name", ["../step-1/state.index", "/state.index", "state.index/../.."])
def test_a_manifest_that_points_outside_its_folder_is_refused(folder, name):
    path = folder / "step-2" / "manifest.json"
    manifest = Manifest.parse(path.read_bytes(), "")
    manifest.files[name] = 1
    path.write_bytes(manifest.to_bytes())
    with pytest.raises(CheckpointError, match="outside the checkpoint"):
        restored(folder)


def test_a_manifest_may_lack_a_later_field_or_have_one_more(folder):
    path = folder / "step-2" / "manifest.json"
    manifest = Manifest.parse(path.read_bytes(), "")
    del manifest.roles
    manifest.from_the_future = 1
    path.write_bytes(manifest.to_bytes())
    assert restored(folder) == 2


def test_a_renamed_checkpoint_is_not_taken_for_another_step(folder):
    (folder / "step-2").rename(folder / "step-9")
    with pytest.warns(UserWarning, match="manifest is that of step 2"):
        assert restored(folder, read_only=True) == 1
