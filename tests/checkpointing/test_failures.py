"""A save that fails or is killed, at any point, costs only itself."""

import errno
import io
import itertools
import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import tensorflow as tf

from checkpointing import Checkpoint, CheckpointError, CheckpointManager, Keep, watch
from checkpointing.format import bundle
from tests.checkpointing.helpers import Counter, processes, restored, run, save_steps

OPERATIONS = [
    *((os, name) for name in ("mkdir", "fsync", "rename", "replace", "link", "unlink", "rmdir")),
    (io, "open"),
]


def intercept(patch, before):
    """Has `before(name, args)` called ahead of each file operation."""
    for module, name in OPERATIONS:

        def operation(*args, name=name, real=getattr(module, name), **options):  # noqa: B008
            before(name, args)
            return real(*args, **options)

        patch.setattr(module, name, operation)


def save_second(folder, before):
    """Saves step 2, in two shards, and prunes step 1."""
    state = Counter()
    state.set(2)
    manager = CheckpointManager(folder, state, Keep(last=1))
    with pytest.MonkeyPatch.context() as patch, manager:
        patch.setattr(bundle, "_SHARD_BYTES", 100)
        intercept(patch, before)
        manager.save(2)
        manager.wait()
        patch.undo()


def at(number, action):
    count = itertools.count()
    return lambda name, args: next(count) == number and action()


def fail():
    raise OSError(errno.EIO, "injected")


def die_in_save(folder, number):
    save_second(folder, at(number, lambda: os.kill(os.getpid(), signal.SIGKILL)))


def assert_recovers(folder):
    step = restored(folder)
    assert not list(folder.glob(".step-*"))
    assert tf.train.latest_checkpoint(folder) == f"{folder}/step-{step}/state"
    save_steps(folder, [3], Keep(last=1))
    assert set(os.listdir(folder)) - {".lock", ".owner"} == {"checkpoint", "step-3"}
    return step


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_failure_at_each_file_operation_is_raised_and_survived(tmp_path):
    steps = []
    for number in itertools.count():
        save_steps(folder := tmp_path / str(number), [1])
        failed = []
        try:
            save_second(folder, at(number, lambda failed=failed: failed.append(True) or fail()))
        except CheckpointError as error:
            assert "injected" in str(error)  # noqa: PT017
            steps.append(assert_recovers(folder))
        else:
            assert assert_recovers(folder) == 2  # it only looked for files to share
            if not failed:
                break
    assert len(steps) > 20
    assert (steps[0], steps[-1], steps) == (1, 2, sorted(steps))


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_kill_at_each_file_operation_is_survived(tmp_path):
    steps = []
    for number in itertools.count():
        save_steps(folder := tmp_path / str(number), [1])
        child = processes.Process(target=die_in_save, args=(folder, number))
        child.start()
        child.join()
        if child.exitcode == 0:
            break
        assert child.exitcode == -signal.SIGKILL
        steps.append(assert_recovers(folder))
    assert len(steps) > 20
    assert (steps[0], steps[-1], steps) == (1, 2, sorted(steps))


def save_forever(folder, first, size):
    save_steps(folder, itertools.count(first), Keep(last=1), size)


@pytest.mark.filterwarnings("error::UserWarning")
def test_kills_at_random_moments_never_lose_a_committed_step(tmp_path):
    rng, size, step = random.Random(0), 1 << 20, 0
    for _ in range(6):
        child = processes.Process(target=save_forever, args=(tmp_path, step + 1, size))
        child.start()
        try:
            committed = next(watch(tmp_path, after=step, timeout=60, poll_secs=0.005))
            time.sleep(rng.uniform(0, 0.05))
        finally:
            child.kill()
            child.join()
        step = restored(tmp_path, size=size)
        assert step >= committed


def test_all_is_synced_before_the_commit_and_the_commit_before_pruning(tmp_path):
    save_steps(tmp_path, [1])
    events = []

    def note(name, args):
        if name == "fsync":
            events.append(os.fstat(args[0]).st_ino)
        elif name == "rename":
            events.append("commit" if Path(args[1]).name == "step-2" else "prune")

    save_second(tmp_path, note)
    commit, prune = events.index("commit"), events.index("prune")
    saved = tmp_path / "step-2"
    assert {path.stat().st_ino for path in (saved, *saved.iterdir())} <= set(events[:commit])
    assert tmp_path.stat().st_ino in events[commit:prune]


@pytest.mark.parametrize("call", ["save", "wait", "close"])
def test_a_failed_save_raises_once_at_the_next_call(tmp_path, monkeypatch, call):
    manager = CheckpointManager(tmp_path, Counter())
    monkeypatch.setattr(bundle, "write", lambda *args: fail())
    manager.save(1)
    with pytest.raises(CheckpointError, match=r"Could not save step 1 in .*injected"):
        getattr(manager, call)(*[2] * (call == "save"))
    manager.close()
    assert restored(tmp_path) is None


FULL_DISK = """
import atexit, sys
import numpy as np, pytest
from checkpointing import CheckpointError, CheckpointManager

state = {"w": (w := np.ones(1 << 18, np.float32))}
with CheckpointManager(sys.argv[1], state) as manager:
    manager.save(1)
    w[:] = 2
    manager.save(2)
    with pytest.raises(CheckpointError, match="step 2.*No space left"):
        manager.wait()
manager = CheckpointManager(sys.argv[1], state)
assert manager.restore() == 1 == w.max()
print("survived")
manager.save(2)
atexit.register(print, "handlers ran")
"""

SLOW_EXIT = """
import sys, time
from checkpointing import CheckpointManager
from checkpointing.format import bundle
import numpy as np

write, bundle._SHARD_BYTES = bundle.write, 1
bundle.write = lambda *args: time.sleep(0.5) or write(*args)
CheckpointManager(sys.argv[1], {"a": np.ones(1), "b": np.ones(1)}).save(1)
"""


def test_a_full_disk_raises_spares_older_checkpoints_and_fails_the_exit(tmp_path):
    mount = 'mount -t tmpfs -o size=1500k tmpfs "$0" && exec "$@"'
    on_small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, tmp_path]
    if not shutil.which("unshare") or run(*on_small_disk, "true").returncode:
        pytest.skip("cannot mount a small private disk here")
    result = run(*on_small_disk, sys.executable, "-c", FULL_DISK, tmp_path)
    assert result.stdout.splitlines() == ["survived", "handlers ran"], result.stderr
    assert "CheckpointError: Could not save step 2" in result.stderr
    assert result.returncode == 1


def test_exit_waits_for_a_save_in_flight(tmp_path):
    result = run(sys.executable, "-c", SLOW_EXIT, tmp_path)
    assert result.returncode == 0, result.stderr
    checkpoint = Checkpoint.open(tmp_path)
    assert (checkpoint.step, checkpoint.state_dict("a"), checkpoint.state_dict("b")) == (1, 1, 1)
