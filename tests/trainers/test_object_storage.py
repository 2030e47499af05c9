"""A run that lives in a bucket, on a real S3 server."""

import os
import shutil
import signal
import sys
from pathlib import Path

import fsspec
import pytest

from checkpointing import CheckpointError
from summaries import read_run
from tests.support.jobs import exit_code, forked
from tests.support.tensorboard import serve
from tests.support.toy import toy, weights
from trainers import cli
from trainers.testing import curve_differences


def train_until_killed(url, environment, folder):
    def die(report):
        if report.step == 18:
            report.writer.sync()  # So that there are points to hide.
            os.kill(os.getpid(), signal.SIGKILL)

    os.environ.update(environment, TMPDIR=str(folder), HOME=str(folder))
    os.chdir(folder)
    toy(url, hooks=[die], config={"rate": 1}).train(steps=24)


def test_a_killed_run_resumes_from_the_bucket_alone(s3, tmp_path, monkeypatch):
    unbroken, url = toy(tmp_path / "unbroken"), s3.url()
    unbroken.train(steps=24)
    (machine := tmp_path / "machine").mkdir()
    with forked(train_until_killed, url, s3.environment, machine) as process:
        assert exit_code(process) == -signal.SIGKILL
    assert not list(machine.glob("s3*")), "The URL must not become a folder."
    shutil.rmtree(machine)

    resumed = toy(url, config={"rate": 1})
    resumed.train(steps=24)

    assert weights(resumed) == weights(unbroken)
    assert not list(curve_differences(tmp_path / "unbroken", url))
    loss = read_run(tmp_path / "unbroken/train").scalars("loss")
    with serve(url, load_fast=False) as board:
        board.wait_for_scalars(
            "train", "loss", zip(loss.steps.tolist(), loss.values.tolist(), strict=True)
        )
    with fsspec.open(f"{url}/train.log", "r") as log:
        assert "Resumed at step 1" in log.read()


def test_the_commands_take_a_url(s3, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url = s3.url()
    for command, shown in [
        (f"train linear --steps 200 --logdir {url}", "eval/loss"),
        (f"predict {url}", "x2\t4.0"),
        (f"evaluate {url}", "step\t200"),
        (f"export {url} --tag loss", "train,loss,200"),
        (f"checkpoints list {url}", "200"),
    ]:
        assert cli.main(command.split()) == 0
        assert shown in capsys.readouterr().out.replace("3.99", "4.0")
    assert not list(tmp_path.iterdir())


def test_a_missing_extra_is_named(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "fsspec", None)

    with pytest.raises((ImportError, CheckpointError), match=r"extra|\[s3\]"):
        toy("s3://bucket/run").train(steps=1)
    assert not list(tmp_path.iterdir())


def test_a_url_that_went_through_pathlib_does_not_become_a_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    with pytest.raises(ValueError, match="lost a slash"):
        toy(Path("s3://bucket/run"))
    assert not list(tmp_path.iterdir())
