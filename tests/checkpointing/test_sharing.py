"""What did not change is not written again, and no promise suffers from it."""

import errno
import os
import random
import shutil

import numpy as np
import pytest
import tensorflow as tf

from checkpointing import Checkpoint, CheckpointManager, Keep, sharing
from checkpointing.format import bundle
from tests.checkpointing.helpers import flip

FROZEN = 8 * 40_000


@pytest.fixture(autouse=True)
def small_files(monkeypatch):
    monkeypatch.setattr(sharing, "_LEAST_BYTES", 10_000)
    monkeypatch.setattr(bundle, "_SHARD_BYTES", 100_000)


def make():
    """Frozen tensors with small changing ones in between, as adapters lie in a model."""
    rng = np.random.default_rng(0)
    return {
        f"{n}{name}": rng.random(size, np.float32)
        for n in range(8)
        for name, size in (("frozen", 10_000), ("tuned", 100))
    }


def train(folder, state, steps, keep=Keep(last=None)):  # noqa: B008
    with CheckpointManager(folder, state, keep) as manager:
        for step in steps:
            for n in range(8):
                state[f"{n}tuned"][:] = step
            manager.save(step)


def files(folder, step="*"):
    return {path.stat().st_ino: path for path in folder.glob(f"step-{step}/state.data-*")}


def copies(folder):
    return sum(path.stat().st_size for path in files(folder).values()) / FROZEN


def assert_holds(location, state, step=None):
    checkpoint = Checkpoint.open(location, step)
    np.testing.assert_equal({key: checkpoint.state_dict(key) for key in state}, state)


@pytest.mark.parametrize("restarts", [False, True])
def test_frozen_weights_are_stored_twice_and_each_folder_stands_alone(tmp_path, restarts):
    run, state = tmp_path / "run", make()
    for steps in [[step] for step in range(10)] if restarts else [range(10)]:
        train(run, state, steps)
    assert 2 < copies(run) < 2.2
    shutil.copytree(run / "step-9", tmp_path / "copy")
    train(run, dict(state), [10], Keep(last=1))
    assert_holds(run, state)
    shutil.rmtree(run)
    stock = tf.train.load_checkpoint(str(tmp_path / "copy/state"))
    assert stock.get_tensor(f"3tuned/.state{bundle.SUFFIX}").tolist() == [9] * 100
    np.testing.assert_equal(stock.get_tensor(f"3frozen/.state{bundle.SUFFIX}"), state["3frozen"])


@pytest.mark.parametrize("restarts", [False, True])
def test_a_change_of_one_element_is_saved_even_if_its_crc_is_the_same(tmp_path, restarts):
    state = make()
    with CheckpointManager(tmp_path, state) as manager:
        manager.save(1), manager.save(2)
        before = bundle.Blob(state["5frozen"]).crc
        # Adding the CRC's own polynomial leaves it as it is.
        state["5frozen"].view(np.uint8)[9000:9005] ^= np.array([241, 118, 236, 5, 1], np.uint8)
        assert bundle.Blob(state["5frozen"]).crc == before
        if not restarts:
            manager.save(3)
    if restarts:
        with CheckpointManager(tmp_path, state) as manager:
            manager.save(3)
    assert_holds(tmp_path, state)
    assert files(tmp_path, 3).keys() & files(tmp_path, 1).keys()


@pytest.mark.parametrize("keep", [Keep(last=2), Keep(1, 1, "loss"), Keep(last=1, every=2), Keep(1)])
def test_the_two_newest_share_no_file_whatever_is_kept_and_whatever_changes(tmp_path, keep):
    rng, state = random.Random(0), make()
    with CheckpointManager(tmp_path, state, keep) as manager:
        for step in range(12):
            for key in rng.sample(sorted(state), rng.choice([0, 0, 1, 9])):
                state[key][rng.randrange(100)] += 1
            manager.save(step, {"loss": rng.random()})
            *_, older, newest = ["none", *manager.steps]
            assert not files(tmp_path, older).keys() & files(tmp_path, newest).keys()
            assert_holds(tmp_path, state)


@pytest.mark.parametrize("how", ["in plain sight", "unseen", "before a restart"])
def test_a_damaged_file_is_not_handed_on(tmp_path, monkeypatch, how):
    state = make()
    with CheckpointManager(tmp_path, state) as manager:
        for step in (1, 2, 3, 4):
            manager.save(step)
        manager.wait()
        path = max(files(tmp_path, 3).values(), key=os.path.getsize)
        before = path.stat()
        flip(path, 5000)
        if how == "unseen":
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
            monkeypatch.setattr(sharing, "_MOST_USES", 1)
        if how != "before a restart":
            manager.save(5)
    if how == "before a restart":
        train(tmp_path, state, [5])
    Checkpoint.open(tmp_path, 4).verify()
    Checkpoint.open(tmp_path, 5).verify()


def test_what_is_frozen_among_much_that_changes_gets_files_of_its_own(tmp_path):
    state = make()
    with CheckpointManager(tmp_path, state, Keep(last=None)) as manager:
        for step in range(6):
            for n in (0, 2, 4, 6):
                state[f"{n}frozen"] += 1
            manager.save(step)
    shared = files(tmp_path, 5).keys() & files(tmp_path, 3).keys()
    assert sum(files(tmp_path)[inode].stat().st_size for inode in shared) == FROZEN / 2
    assert_holds(tmp_path, state)


def test_without_links_everything_is_written(tmp_path, monkeypatch):
    def refuse(*args):
        raise OSError(errno.EPERM, "no links here")

    monkeypatch.setattr(os, "link", refuse)
    train(tmp_path, state := make(), range(4))
    assert copies(tmp_path) > 4
    assert_holds(tmp_path, state)


def test_a_bucket_copies_on_the_server(s3, monkeypatch):
    from tests.checkpointing.test_remote import before_upload

    uploaded = []
    before_upload(monkeypatch, uploaded.append)
    train(url := s3.url("run"), state := make(), range(4), Keep(last=2))
    assert sum(".data-" in name for name in uploaded) == 3 + 3 + 1 + 1
    assert_holds(url, state)
