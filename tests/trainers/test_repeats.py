"""A resume compares the steps that it does again with those of the killed run."""

import contextlib
import io
import os
import signal

import keras
import pytest
import tensorflow as tf

from checkpointing import Checkpoint
from tests.support.jobs import exit_code, forked
from tests.support.toy import files, toy, weights
from trainers import ResumeWarning, Trainer, TrainingError
from trainers.run import journal
from trainers.run.record import Record
from trainers.testing import curve_differences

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


def drifting(logdir, values, **options):
    """Its results depend on a file that nothing saves, from step 8 or in the evaluation."""
    outside = io.BytesIO(bytes(values))

    def train_step():
        return {"same": 1.0, "loss": outside.getvalue()[0] * (trainer.writer.global_step >= 8)}

    def evaluate():
        return {"score": outside.getvalue()[1], "time/seconds": id(outside)}

    cadences = {"log_every": 3, "evaluate_every": 7, "save_every": 5}
    options = cadences | {"hooks": [failing(0)], "mode": "eager"} | options
    trainer = Trainer(train_step, None, {}, logdir=logdir, evaluate=evaluate, **options)
    return trainer


@pytest.mark.parametrize(
    ("now", "difference"),
    [
        ([2, 1], r"at step 8, train/loss was 1\.0 and is now 2\.0"),
        ([2, 2], "at step 7, eval/score"),
    ],
)
def test_steps_that_differ_for_no_known_reason_end_each_restart(now, difference, tmp_path):
    lost(lambda **options: drifting(tmp_path, [1, 1], **options))
    checkpoints = {path: x for path, x in files(tmp_path).items() if "checkpoints" in path.parts}

    for _ in range(2):
        with pytest.raises(TrainingError, match=f"steps after 5 did not repeat.*{difference}"):
            drifting(tmp_path, now).train(12)

    assert {p: x for p, x in files(tmp_path).items() if "checkpoints" in p.parts} == checkpoints
    assert drifting(tmp_path, [1, 1]).train(12).step == 12


@pytest.mark.parametrize("change", [{"allow_changes": True}, {"evaluate_every": 2}])
def test_a_deliberate_change_is_no_alarm_then_or_later(change, tmp_path, capsys):
    lost(lambda **options: drifting(tmp_path, [1, 1], **options))

    lost(lambda **options: drifting(tmp_path, [2, 1], **options, **change))
    assert "another course than its last attempt: at step 8" in capsys.readouterr().err

    drifting(tmp_path, [2, 1], **change | {"allow_changes": False}).train(12)
    assert "steps 6 to 9 repeated exactly" in capsys.readouterr().err


def test_another_version_is_no_alarm_and_is_recorded(tmp_path, monkeypatch):
    lost(lambda **options: drifting(tmp_path, [1, 1], **options))
    monkeypatch.setattr(keras, "__version__", "3.1")

    with pytest.warns(ResumeWarning, match="may not be bit-exact"):
        drifting(tmp_path, [2, 1]).train(12)

    step, reason = Record.read(Checkpoint.open(tmp_path)).inexact
    assert (step, 'is now "3.1"' in reason) == (5, True)


def hidden_count(logdir, signals_at=None):
    calls, w = io.BytesIO(), tf.Variable(0.0)

    def train_step():
        calls.write(b".")
        w.assign_add(calls.tell())

    def interrupt(report):
        if report.step == signals_at:
            signal.raise_signal(signal.SIGUSR2)

    options = {"logdir": logdir, "mode": "eager", "log_every": 1, "hooks": [interrupt]}
    return Trainer(train_step, None, {"w": w}, **options)


@pytest.mark.parametrize("stop", ["signal", "max_seconds"])
def test_a_clean_stop_leaves_something_to_compare(stop, tmp_path, request):
    earlier = signal.signal(signal.SIGUSR2, lambda *_: None)
    request.addfinalizer(lambda: signal.signal(signal.SIGUSR2, earlier))
    with contextlib.suppress(SystemExit):
        hidden_count(tmp_path, signals_at=3).train(9, max_seconds=None if stop == "signal" else 0)
    before = files(tmp_path)

    with pytest.raises(TrainingError, match="in a trial step, w was"):
        hidden_count(tmp_path).train(9)

    assert files(tmp_path) == before


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_the_trial_step_leaves_no_trace(mode, tmp_path, capsys):
    unbroken = toy(tmp_path / "unbroken", mode=mode)
    unbroken.train(7)
    toy(tmp_path / "cut", mode=mode).train(7, max_seconds=0)
    resumed = toy(tmp_path / "cut", mode=mode, quiet=False)
    resumed.train(7)

    assert "a trial step after step 1 repeated exactly" in capsys.readouterr().err
    assert weights(resumed) == weights(unbroken)
    assert not curve_differences(tmp_path / "unbroken", tmp_path / "cut")


def test_an_edit_before_the_first_checkpoint_starts_anew(tmp_path):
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
