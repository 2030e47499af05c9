import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensorflow as tf

from checkpointing import Checkpoint, CheckpointError, CheckpointManager, Keep
from summaries import read_run
from tests.support.jobs import ROOT, wait_until
from tests.support.toy import steps_of, toy
from tests.trainers.folders.conftest import contents, make
from trainers import TrainingError, fork
from trainers.cli import main
from trainers.folders.diff import diff
from trainers.run.folder import RunFolder

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(params=["folder", "existing folder", "url"])
def child(request, tmp_path):
    if request.param == "existing folder":
        (tmp_path / "child" / "train").mkdir(parents=True)
    return f"memory://{uuid.uuid4().hex}/child" if request.param == "url" else tmp_path / "child"


def test_a_fork_has_its_curves_at_once_and_goes_on_to_the_parents_bits(trained, parent, child):
    before = contents(parent)
    assert fork(parent, child, 10) == 10
    assert contents(parent) == before
    assert (steps_of(f"{child}/train"), steps_of(f"{child}/eval")) == ([3, 6, 9], [5, 10])
    config = json.loads(RunFolder(child).read("config.json"))
    assert read_run(f"{child}/eval").hparams == config == {"a": 1}

    shutil.rmtree(parent)
    make(child).train(steps=15)
    assert fork(parent, child, 10) == fork(parent, child) == 10
    difference = diff(trained, child)
    assert (bool(difference), difference.checkpoint) == (False, 15)


def test_the_step_is_the_newest_or_the_best_or_one_that_was_kept(parent, tmp_path):
    best = CheckpointManager(parent / "checkpoints", {}, read_only=True).best_step
    assert (fork(parent, tmp_path / "a"), fork(parent, tmp_path / "b", "best")) == (15, best)
    with pytest.raises(CheckpointError, match="5, 10, 15"):
        fork(parent, tmp_path / "c", 7)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b", "parent"]


def test_another_run_or_another_fork_is_never_overwritten(trained, parent, tmp_path):
    fork(parent, tmp_path / "child", 5)
    before = contents(tmp_path)
    for source, step in [(parent, 10), (trained, 5)]:
        with pytest.raises(FileExistsError, match=f"already a fork of {parent} at step 5"):
            fork(source, tmp_path / "child", step)
    for source in (parent, trained):
        with pytest.raises(FileExistsError, match="already holds a run"):
            fork(source, parent)
    with pytest.raises(ValueError, match="inside"):
        fork(parent, parent / "child")
    assert contents(tmp_path) == before


def test_checkpoints_without_a_run_are_refused(tmp_path):
    with CheckpointManager(tmp_path / "own", {"w": tf.Variable(1)}) as manager:
        manager.save(1)
    with pytest.raises(CheckpointError, match="not saved by a Trainer"):
        fork(tmp_path / "own", tmp_path / "child")
    assert os.listdir(tmp_path) == ["own"]


def test_a_run_can_be_forked_while_it_trains_and_prunes(tmp_path, monkeypatch):
    def hook(report):
        if report.step == 12:
            wait_until(lambda: (tmp_path / "live/checkpoints/step-10").exists())
            forks.append(fork(tmp_path / "live", tmp_path / "early"))

    forks = []
    trainer = toy(tmp_path / "live", mode="eager", keep=Keep(last=1, stages=0), hooks=[hook])
    trainer.train(steps=15)
    assert (forks, steps_of(tmp_path / "early/train")) == ([10], [3, 6, 9])

    def copy_too_late(self, directory):
        monkeypatch.undo()
        trainer.train(steps=20)
        self.copy_to(directory)

    monkeypatch.setattr(Checkpoint, "copy_to", copy_too_late)
    assert fork(tmp_path / "live", tmp_path / "late") == 20


@pytest.mark.parametrize("after", ["fork.json", "config.json"])
def test_an_interrupted_fork_is_no_run_and_is_finished_by_the_same_call(
    parent, child, after, monkeypatch
):
    def write(self, name, content):
        real(self, name, content)
        if name == after:
            raise KeyboardInterrupt

    real = RunFolder.write
    with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr(RunFolder, "write", write)
        fork(parent, child, 10)
    if RunFolder(child).origin():
        with pytest.raises(TrainingError, match="Fork again"):
            make(child).train(steps=15)
    else:
        assert not child.exists()
    assert fork(parent, child, 10) == 10
    make(child).train(steps=15)
    assert not diff(parent, child)


def test_a_kill_leaves_no_half_fork_and_nothing_imports_tensorflow(parent, tmp_path):
    code = """if True:
        import os, pathlib, signal, sys
        from trainers.cli import main

        assert main(["rewind", "parent", "--step", "10"]) == 0
        real = pathlib.Path.rename

        def rename(self, to):
            assert "tensorflow" not in sys.modules
            return os.kill(os.getpid(), signal.SIGKILL) if to.name == "child" else real(self, to)

        pathlib.Path.rename = rename
        main(["fork", "parent", "child"])
    """
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    killed = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment)
    assert killed.returncode == -signal.SIGKILL
    assert not (tmp_path / "child").exists()
    assert fork(parent, tmp_path / "child") == 10
    assert sorted(os.listdir(tmp_path)) == ["child", "parent"]


def test_all_workers_of_a_job_may_make_the_same_call(parent, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        steps = list(pool.map(lambda _: fork(parent, tmp_path / "child", 5), range(4)))
    assert (steps, sorted(os.listdir(tmp_path))) == ([5] * 4, ["child", "parent"])
    assert steps_of(tmp_path / "child/train") == [3]


def test_the_command_forks_and_runs_shows_the_parent(parent, tmp_path, capsys):
    for said in ("is now a fork", "was already a fork"):
        assert main(["fork", str(parent), str(tmp_path / "child"), "--step", "10"]) == 0
        assert said in capsys.readouterr().out
    assert main(["runs", str(tmp_path)]) == 0
    rows = [line.split()[:3] for line in capsys.readouterr().out.splitlines()]
    assert ["child", "10", "parent@10"] in rows


def test_a_run_on_s3_is_forked_to_s3_and_to_a_folder(s3, parent, tmp_path):
    first, second = s3.url("first"), s3.url("second")
    assert fork(parent, first, 10) == fork(first, second) == fork(second, tmp_path / "back") == 10
    for logdir in (second, tmp_path / "back"):
        make(logdir).train(steps=15)
        assert not diff(parent, logdir)
