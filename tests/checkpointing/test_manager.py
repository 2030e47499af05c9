"""Background saves, `Keep`, locks, readers and paths."""

import contextlib
import gc
import math
import os
import shutil
import signal
import tempfile
import threading
import time
import weakref
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpointing import CheckpointError, CheckpointManager, Keep, LockedError, watch
from checkpointing.format import bundle
from checkpointing.keep import expired
from tests.checkpointing.helpers import (
    Counter,
    Log,
    contents,
    in_child,
    processes,
    restored,
    save_steps,
)


@pytest.fixture
def gate(monkeypatch):
    """Holds back the writing of tensors until it is set."""
    event, write = threading.Event(), bundle.write
    monkeypatch.setattr(bundle, "write", lambda *args: event.wait(60) and write(*args))
    yield event
    event.set()


def test_save_returns_before_writing_and_later_updates_do_not_reach_it(tmp_path, gate):
    state = Counter()
    state.set(1)
    with CheckpointManager(tmp_path, state) as manager:
        manager.save(1)
        state["w"].scatter_add(tf.IndexedSlices([5.0], [0]))
        tf.function(lambda: state["w"].assign_add(tf.ones(64)), jit_compile=True)()
        state["box"].contents["array"][0] = 7
        assert restored(tmp_path, read_only=True) is None
        gate.set()
        assert manager.latest_step == 1
    assert restored(tmp_path) == 1


def test_a_second_save_takes_no_snapshot_until_the_first_is_written(tmp_path, gate):
    written = []

    class Witness(Log):
        def state_dict(self):
            written.append((tmp_path / "step-1").exists())
            return {}

    with CheckpointManager(tmp_path, {"witness": Witness()}) as manager:
        manager.save(1)
        threading.Timer(0.1, gate.set).start()
        manager.save(2)
    assert written[-2:] == [False, True]


@pytest.mark.parametrize("fails", [False, True])
def test_the_snapshot_is_let_go_when_its_save_ends(tmp_path, monkeypatch, fails):
    copies, write = [], bundle.write

    def spy(folder, blobs, *args):
        copies.extend(
            weakref.ref(blob.data.base) for blob in blobs.values() if blob.spec.dtype == "int64"
        )
        return write(None if fails else folder, blobs, *args)

    class Witness(Log):
        def sync(self):
            self.syncs = [copy() for copy in copies]

    monkeypatch.setattr(bundle, "write", spy)
    state = {**Counter(), "log": Witness()}
    with contextlib.suppress(CheckpointError), CheckpointManager(tmp_path, state) as manager:
        manager.save(1)
        steps, held = manager.steps, [copy() for copy in copies]
    assert (steps, held) == ([] if fails else [1], [None])
    assert fails or state["log"].syncs == [None]  # before the commit, and any upload


def test_logs_are_synced_before_the_commit_and_their_failure_prevents_it(tmp_path):
    class FullLog(Log):
        def sync(self):
            raise OSError("no room for events")

    with CheckpointManager(tmp_path, {"log": FullLog()}) as manager:
        manager.save(0)
        with pytest.raises(CheckpointError, match="no room for events"):
            manager.wait()
        assert manager.steps == []


def test_steps_and_metrics_may_be_tensors_but_not_nonsense(tmp_path):
    with CheckpointManager(tmp_path, {}, Keep(metric="loss")) as manager:
        manager.save(tf.Variable(0), {"loss": tf.constant(1.0)})
        manager.save(keras.optimizers.SGD().iterations + 1, {"loss": np.float32(0.5)})
        with pytest.raises(TypeError, match="whole number"):
            manager.save(2.5)
        with pytest.raises(ValueError, match="start at 0"):
            manager.save(-1)
        with pytest.raises(TypeError, match="single numbers"):
            manager.save(2, {"loss": [1, 2]})
        with pytest.raises(CheckpointError, match="cannot be traced"):
            tf.function(lambda: manager.save(2), autograph=False)()
        assert (manager.steps, manager.best_step) == ([0, 1], 1)
    with pytest.raises(CheckpointError, match="is closed"):
        manager.save(2)
    assert manager.restore() == 1


def test_keep_rules_form_a_union_across_restarts(tmp_path):
    keep = Keep(last=2, best=2, metric="loss", every=4)
    losses = {1: math.nan, 2: 0.2, 3: 0.1, 4: 0.9, 5: 0.2, 7: math.nan, 9: 0.8}
    for steps in ([1, 2, 3], [4, 5], [6, 7, 9, 10]):
        save_steps(tmp_path, steps, keep, losses=losses)
    reader = CheckpointManager(tmp_path, {}, read_only=True)
    assert (reader.steps, reader.best_step) == ([2, 3, 4, 9, 10], 3)
    assert CheckpointManager(tmp_path, {}, Keep(metric="loss", mode="max"), True).best_step == 4


def test_without_a_metric_nothing_is_best(tmp_path):
    save_steps(tmp_path, [1], losses={1: 0.5})
    reader = CheckpointManager(tmp_path, {}, read_only=True)
    assert reader.best_step is None
    with pytest.raises(CheckpointError, match="none is the best"):
        reader.restore("best")


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(), min_size=1, max_size=12), st.integers(0, 3), st.integers(0, 3))
def test_pruning_step_by_step_keeps_what_numpy_ranks_first(losses, last, best):
    saved = {}
    for step, loss in enumerate(losses):
        saved[step] = {"x": loss}
        for unwanted in expired(saved, Keep(last, best, "x", "max")):
            del saved[unwanted]
    ranked = np.argsort(-np.array(losses), kind="stable")  # NaN sorts last
    assert set(saved) == {*ranked[:best], *range(len(losses))[-max(last, 1) :]}


@pytest.mark.parametrize("rule", [{"last": -1}, {"best": 1}, {"every": 0}, {"mode": "low"}])
def test_senseless_rules_are_refused(rule):
    with pytest.raises(ValueError, match=next(iter(rule))):
        Keep(**rule)


def own_and_fork(folder, connection):
    manager = CheckpointManager(folder, {})
    if (worker := os.fork()) == 0:  # such as a data loader, which outlives a killed parent
        time.sleep(60)
        os._exit(0)
    connection.send(worker)
    time.sleep(60)
    manager.close()


def test_a_second_saver_is_told_the_owner_and_the_lock_dies_with_it(tmp_path):
    ours, theirs = processes.Pipe()
    owner = processes.Process(target=own_and_fork, args=(tmp_path, theirs))
    owner.start()
    assert ours.poll(60)
    worker = ours.recv()
    try:
        with pytest.raises(LockedError, match=f"process {owner.pid} on"):
            CheckpointManager(tmp_path, {})
        assert restored(tmp_path, read_only=True) is None
        owner.kill()
        owner.join()
        assert restored(tmp_path) is None
    finally:
        owner.kill()
        os.kill(worker, signal.SIGKILL)


def test_a_manager_holds_its_lock_until_closed_or_forgotten(tmp_path):
    manager = CheckpointManager(tmp_path, {})
    with pytest.raises(LockedError, match=str(os.getpid())):
        in_child(restored, tmp_path)
    del manager
    gc.collect()
    assert in_child(restored, tmp_path) is None


def test_a_forgotten_manager_keeps_its_lock_while_it_saves(tmp_path, gate):
    CheckpointManager(tmp_path, {}).save(1)
    gc.collect()
    with pytest.raises(LockedError):
        in_child(restored, tmp_path)
    gate.set()
    assert next(watch(tmp_path, poll_secs=0.01, timeout=30)) == 1


def test_a_cell_that_is_run_again_takes_over_from_the_manager_that_it_left_open(tmp_path, gate):
    first = CheckpointManager(tmp_path, {})
    first.save(1)
    threading.Timer(0.05, gate.set).start()
    with CheckpointManager(f"{tmp_path}/.", {}) as second:
        assert second.restore() == 1
        with pytest.raises(CheckpointError, match="a newer one has taken its place"):
            first.save(2)
        with pytest.raises(LockedError, match=str(os.getpid())):  # this one is in use
            CheckpointManager(tmp_path, {})


def test_a_reader_finds_the_checkpoints_of_a_run_and_a_saver_is_told_where_they_are(tmp_path):
    reader = CheckpointManager(tmp_path, {}, read_only=True)
    save_steps(tmp_path / "checkpoints", [1])
    assert (reader.steps, list(watch(tmp_path, timeout=0))) == ([1], [1])
    assert restored(tmp_path, read_only=True) == 1
    with pytest.raises(CheckpointError, match=r"is a run's folder.*checkpoints"):
        restored(tmp_path)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    save_steps("~/new", [1])
    assert (os.listdir(), restored(tmp_path / "home/new")) == (["home"], 1)


def read_without_rights(folder):
    state = Counter()
    manager = CheckpointManager(folder, state, read_only=True)
    manager.restore()  # loads all that is imported late
    if os.getuid() == 0:
        os.seteuid(65534)
    assert not os.access(folder, os.W_OK, effective_ids=True)
    return manager.restore(1), state.step


def test_a_reader_needs_no_write_access():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_steps(folder, [1, 2])
        before = contents(folder)
        for path in (folder, *folder.rglob("*")):
            path.chmod(0o555)
        assert in_child(read_without_rights, folder) == (1, 1)
        assert contents(folder) == before


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_reader_moves_on_when_its_checkpoint_is_pruned_under_it(tmp_path, monkeypatch):
    save_steps(tmp_path, [1])
    read, later = bundle.Reader.read, iter([[2], [], [3]])

    def read_after_pruning(*args, **options):
        save_steps(tmp_path, next(later), Keep(last=1))
        return read(*args, **options)

    monkeypatch.setattr(bundle.Reader, "read", read_after_pruning)
    assert restored(tmp_path, read_only=True) == 2
    with pytest.raises(CheckpointError, match="was pruned"):
        restored(tmp_path, 2, read_only=True)


@pytest.mark.parametrize("name", ["run[1]", "r*", "run?", "a\\1", "é 日本", "a~", "a:b", "\udcff"])
def test_paths_are_literal_and_neighbours_untouched(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bundle, "_SHARD_BYTES", 1)
    save_steps("run1", [1, 2, 3])
    before = contents(tmp_path / "run1")
    save_steps(name, [1, 2, 4], Keep(last=1))
    assert restored(name) == 4
    assert contents(tmp_path / "run1") == before
    assert set(os.listdir()) == {"run1", name}


def test_a_large_state_is_written_in_shards_that_give_way_to_training(tmp_path, monkeypatch):
    crc, seen, usual = bundle._crc, [], os.nice(0)
    monkeypatch.setattr(bundle, "_crc", lambda data: seen.append(os.nice(0)) or crc(data))
    monkeypatch.setattr(bundle, "_SHARD_BYTES", 1)
    save_steps(tmp_path, [1])

    assert seen[-3:] == [min(usual + 5, 19)] * 3
    assert os.nice(0) == usual
    assert restored(tmp_path) == 1


def test_a_copy_is_independent_and_a_change_of_directory_harmless(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with CheckpointManager("a", Counter()) as manager:
        monkeypatch.chdir("a")
        manager.save(0)
    save_steps(tmp_path / "a", [1])
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    save_steps(f"file://{tmp_path}/b", [2], Keep(last=1))
    (tmp_path / "a").rename(tmp_path / "c")
    assert (restored(tmp_path / "b"), restored(tmp_path / "c")) == (2, 1)
    assert tf.train.latest_checkpoint(tmp_path / "c") == f"{tmp_path}/c/step-1/state"


def test_pruning_deletes_nothing_that_it_did_not_write(tmp_path):
    run = tmp_path / "run"
    save_steps(tmp_path / "other", [0])
    save_steps(run, [1])
    (run / "step-0").symlink_to(tmp_path / "other" / "step-0")
    foreign = [run / "notes", run / "step-1" / "notes", run / "step-01", run / "step-1.bak"]
    for path in foreign:
        path.write_text("mine")
    save_steps(run, [2], Keep(last=1))
    assert list(contents(run).values()).count(b"mine") == len(foreign)
    assert os.listdir(run / "step-1.pruned") == ["notes"]
    assert restored(tmp_path / "other") == 0


def test_watch_yields_each_new_step_once_and_skips_the_pruned(tmp_path):
    assert list(watch(tmp_path / "absent", timeout=0)) == []
    save_steps(tmp_path, [1, 2, 3])
    steps = watch(tmp_path, after=1, timeout=30, poll_secs=0.01)
    assert next(steps) == 2
    save_steps(tmp_path, [4], Keep(last=1))
    assert next(steps) == 4
    saver = threading.Timer(0.05, save_steps, (tmp_path, [5]))
    saver.start()
    assert next(steps) == 5
    saver.join()
