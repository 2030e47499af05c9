"""A resume compares the steps that it does again with those of the killed run."""

import os
import signal

import keras
import pytest
import tensorflow as tf

from tests.support.jobs import exit_code, forked
from tests.support.toy import toy
from trainers import ResumeWarning, Trainer
from trainers.run import journal

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def failing(at):
    return lambda report: 1 / (report.step != at)


def lost(make, at=9):
    """Runs a job until that step, and loses all since its last checkpoint."""
    with pytest.raises(ZeroDivisionError):
        make(hooks=[failing(at)]).train(50)


def killed_at_9(logdir):
    kill = lambda report: report.step == 9 and os.kill(os.getpid(), signal.SIGKILL)  # noqa: E731
    toy(logdir, hooks=[kill], save_every=100).train(50)


def test_steps_that_a_kill_has_lost_are_confirmed(tmp_path, capsys):
    toy(tmp_path).train(4)
    with forked(killed_at_9, tmp_path) as process:
        assert exit_code(process) == -signal.SIGKILL
    with (tmp_path / journal.NAME).open("ab") as file:
        file.write(b'["train", 10, {"lo')

    toy(tmp_path, quiet=False).train(12)

    assert "steps 5 to 9 repeated exactly" in capsys.readouterr().err


def drifting(logdir, outside, mode="graph", **options):
    """Its results depend on a list that nothing saves, from step 8 or in the evaluation."""

    def train_step():
        return {"same": 1.0, "loss": tf.where(trainer.step_tensor >= 8, outside[0], 0)}

    evaluate = lambda: {"score": outside[1], "time/seconds": id(outside)}  # noqa: E731
    options = {
        "log_every": 3,
        "evaluate_every": 7,
        "save_every": 5,
        "hooks": [failing(0)],
    } | options
    trainer = Trainer(train_step, None, {}, logdir=logdir, evaluate=evaluate, mode=mode, **options)
    return trainer


@pytest.mark.parametrize(
    ("now", "difference"),
    [
        ([2, 1], r"at step 8, train/loss was 1\.0 and is now 2\.0"),
        ([2, 2], "at step 7, eval/score"),
    ],
)
def test_the_first_step_and_key_that_differ_are_named(now, difference, tmp_path):
    lost(lambda **options: drifting(tmp_path, [1, 1], **options))

    with pytest.warns(ResumeWarning, match=f"steps after 5 did not repeat.*{difference}") as caught:
        drifting(tmp_path, now).train(12)

    assert len(caught) == 1


@pytest.mark.parametrize("change", [{"allow_changes": True}, {"evaluate_every": 2}, "version"])
def test_a_deliberate_change_or_another_version_is_no_alarm(change, tmp_path, monkeypatch, capsys):
    lost(lambda **options: drifting(tmp_path, [1, 1], **options, save_every=99))
    if change == "version":
        monkeypatch.setattr(keras, "__version__", "3.1")

    drifting(tmp_path, [2, 1], **{} if change == "version" else change).train(12)

    assert "the run takes another course: at step 8" in capsys.readouterr().err


def test_an_edited_constant_is_no_alarm(tmp_path):
    def make(rate, hooks):
        return Trainer(lambda: {"x": rate}, None, {}, logdir=tmp_path, log_every=3, hooks=hooks)

    lost(lambda hooks: make(1000.0, hooks))

    assert make(0.1, [failing(0)]).train(12).step == 12


def test_the_journal_stays_small(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(journal, "_COMPACT_BYTES", 0)

    def make(hooks):
        options = {"logdir": tmp_path, "log_every": 50, "save_every": 100, "hooks": hooks}
        return Trainer(lambda: {"x": 1.0}, None, {}, **options)

    with pytest.raises(ZeroDivisionError):
        make([failing(2050)]).train(3000)
    assert (tmp_path / journal.NAME).stat().st_size < 8 * 1000
    make([failing(0)]).train(2100)

    assert "steps 2001 to 2050 repeated exactly" in capsys.readouterr().err
