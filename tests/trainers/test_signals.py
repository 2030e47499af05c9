"""Signals save the run, and then take their usual course."""

import os
import signal
import sys
import time
import types

import pytest

from checkpointing import CheckpointManager, Keep
from tests.support.jobs import ROOT, exit_code, forked, logged_step, started, wait_until
from tests.support.toy import shuffled, steps_of, toy, weights
from trainers.testing import curve_differences


def endless(logdir):
    return toy(logdir, lambda: shuffled().repeat(), log_every=500)


def train_for_ever(logdir):
    endless(logdir).train(steps=10**12)


def manager(logdir):
    return CheckpointManager(logdir / "checkpoints", {}, read_only=True)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_saves_and_ends_the_process_as_usual(number, tmp_path):
    with forked(train_for_ever, tmp_path / "run") as process:
        wait_until(lambda: logged_step(tmp_path / "run"))
        os.kill(process.pid, number)
        assert exit_code(process) == -number

    (step,) = manager(tmp_path / "run").steps
    assert f"Stopping at step {step} on {number.name}" in (tmp_path / "run/train.log").read_text()
    resumed, unbroken = endless(tmp_path / "run"), endless(tmp_path / "unbroken")
    for trainer in (resumed, unbroken):
        trainer.train(steps=step + 600)
    assert weights(resumed) == weights(unbroken)
    assert not list(curve_differences(tmp_path / "unbroken", tmp_path / "run"))


@pytest.fixture
def ctrl_c():
    """Ctrl-C raises KeyboardInterrupt, even if the tests were started in the background."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_saves_raises_and_lets_the_same_trainer_go_on(ctrl_c, tmp_path):
    unbroken = toy()
    unbroken.train(steps=9)
    trainer = toy(tmp_path, hooks=[lambda report: report.step == 3 and ctrl_c()])

    with pytest.raises(KeyboardInterrupt):
        trainer.train(steps=9)
    assert manager(tmp_path).steps == [3]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

    trainer.train(steps=9)
    assert weights(trainer) == weights(unbroken)


@pytest.mark.parametrize("at", [5, 12], ids=["on the cadence", "at the last step"])
def test_a_long_evaluation_is_abandoned_and_done_after_the_restart(at, ctrl_c, tmp_path):
    def make(logdir, interrupt):
        def evaluate():
            step = trainer.writer.global_step
            trainer.eval_writer.scalar("inside", 1)
            if interrupt and step == at:
                ctrl_c()
                time.sleep(3600)
                raise AssertionError("The evaluation was not abandoned.")
            return {"distance": abs(step - at)}

        trainer = toy(logdir, evaluate=evaluate, keep=Keep(last=1, best=1, metric="distance"))
        return trainer

    make(tmp_path / "unbroken", interrupt=False).train(steps=12)
    with pytest.raises(KeyboardInterrupt):
        make(tmp_path / "run", interrupt=True).train(steps=12)
    assert manager(tmp_path / "run").latest_step == at

    make(tmp_path / "run", interrupt=False).train(steps=12)
    assert steps_of(tmp_path / "run/eval", "inside") == [5, 10, 12]
    assert not list(curve_differences(tmp_path / "unbroken", tmp_path / "run"))
    assert manager(tmp_path / "run").best_step == at


def test_an_earlier_handler_is_called_after_the_save_and_put_back(tmp_path):
    seen = []

    def handler(number, frame):
        seen.append(manager(tmp_path).steps)

    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(SystemExit) as stop:
            toy(tmp_path, hooks=[lambda report: signal.raise_signal(signal.SIGUSR1)]).train(steps=9)
    finally:
        after = signal.signal(signal.SIGUSR1, before)

    assert (seen, after, stop.value.code) == ([[3]], handler, 128 + signal.SIGUSR1)


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR2])
def test_other_signals_save_too_unless_they_are_ignored(number, tmp_path, monkeypatch):
    def hang_up(report):
        monkeypatch.setattr(
            sys, "stderr", types.SimpleNamespace(write=lambda text: os.write(-1, b""))
        )
        signal.raise_signal(number)

    before = signal.signal(number, lambda *_: None)
    try:
        with pytest.raises(SystemExit):
            toy(tmp_path, hooks=[hang_up], quiet=False).train(steps=9)
        assert manager(tmp_path).steps == [3]
        signal.signal(number, signal.SIG_IGN)
        assert toy(tmp_path, hooks=[hang_up]).train(steps=9).finished
    finally:
        signal.signal(number, before)


def test_an_error_is_shown_and_does_not_swallow_the_signal(ctrl_c, tmp_path, capsys):
    with pytest.raises(KeyboardInterrupt):
        toy(tmp_path, hooks=[lambda report: (ctrl_c(), 1 / 0)]).train(steps=9)

    assert "ZeroDivisionError" in capsys.readouterr().err
    assert toy(tmp_path).train(steps=9).step == 9


def test_in_a_notebook_a_second_ctrl_c_raises_and_spares_the_kernel(ctrl_c, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "IPython", None)

    with pytest.raises(KeyboardInterrupt):
        toy(tmp_path, hooks=[lambda report: (ctrl_c(), ctrl_c())]).train(steps=9)

    assert manager(tmp_path).steps == []


STUCK = """
import signal, threading, tensorflow as tf, trainers
signal.signal(signal.SIGINT, signal.default_int_handler)
def stuck():
    print("in the step", flush=True)
    threading.Event().wait()
trainers.Trainer(lambda: {"x": tf.numpy_function(stuck, [], tf.float32)}, None, {}).train(steps=1)
"""


@pytest.mark.long
def test_a_second_ctrl_c_leaves_a_step_that_never_ends():
    with started([sys.executable, "-c", STUCK], stdout=-1, cwd=ROOT) as process:
        assert process.stdout.readline() == "in the step\n"
        process.send_signal(signal.SIGINT)
        time.sleep(0.5)
        assert process.poll() is None
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
