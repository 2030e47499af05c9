"""Clusters of real local processes.

TensorFlow's servers listen on every interface, so each test runs in a network namespace that has
only loopback.
"""

import contextlib
import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from checkpointing import CheckpointManager
from scripts.campaigns.crash import saved_tensors
from summaries import read_run
from tests.support.jobs import exit_code, forked, logged_step, run_isolated, wait_until
from tests.support.toy import steps_of
from tests.trainers.distribution.classifier import classifier
from trainers import Trainer, TrainingError, cli
from trainers.cli.setup import make_strategy
from trainers.testing import curve_differences

WORKERS = {"worker": ["127.0.0.1:2001", "127.0.0.1:2002"]}
LOST_A_PEER = 42
SERVERS = {"chief": ["127.0.0.1:2000"], "ps": ["127.0.0.1:2003"], **WORKERS}


def join(cluster, kind, index):
    os.environ["TF_CONFIG"] = json.dumps(
        {"cluster": cluster, "task": {"type": kind, "index": index}}
    )


def worker(index, logdir, victim, number):
    def suffer(report):
        if index == victim and report.step == 10:
            os.kill(os.getpid(), number)

    join(WORKERS, "worker", index)
    strategy = make_strategy("multi-worker", peer_timeout=15 if number == signal.SIGSTOP else 100)
    trainer = classifier(logdir, strategy, normalize=True, hooks=[suffer], save_every=4)
    try:
        assert trainer.train(steps=16).eval["examples"] == 36
    except TrainingError:
        os._exit(LOST_A_PEER)


def job(logdir, victim=None, number=None):
    with (
        forked(worker, 0, logdir, victim, number) as chief,
        forked(worker, 1, logdir, victim, number) as other,
    ):
        return [exit_code(chief), None if number == signal.SIGSTOP else exit_code(other)]


def interrupt_workers(folder):
    unbroken, broken = Path(folder, "unbroken"), Path(folder, "broken")
    manager = CheckpointManager(broken / "checkpoints", {}, read_only=True)
    assert job(unbroken) == [0, 0]
    assert steps_of(unbroken / "train") == list(range(2, 17, 2))
    assert len(list(unbroken.glob("train/events.*"))) == 1

    assert job(broken, 1, signal.SIGKILL) == [LOST_A_PEER, -signal.SIGKILL]
    assert job(broken, 0, signal.SIGKILL) == [-signal.SIGKILL, LOST_A_PEER]
    assert job(broken, 1, signal.SIGSTOP) == [LOST_A_PEER, None]
    assert job(broken, 1, signal.SIGTERM) == [-signal.SIGTERM] * 2
    assert manager.latest_step == 10

    assert job(broken) == [0, 0]
    assert saved_tensors(broken) == saved_tensors(unbroken)
    assert any(key.startswith("trainer/ledger") for key in saved_tensors(broken)), "per replica"
    assert not list(curve_differences(unbroken, broken))

    with pytest.warns(match="replicas was 2"):
        assert classifier(broken, normalize=True).train(steps=18).step == 18


@pytest.mark.slow
def test_workers_resume_exactly_after_kills_and_stop_together_on_sigterm(tmp_path):
    run_isolated(interrupt_workers, tmp_path)


def read_own_rows(index, logdir):
    join(WORKERS, "worker", index)
    trainer = classifier(logdir, make_strategy("multi-worker"), arrays=True)
    trainer.train(epochs=2)
    rows = np.arange(7)[trainer._stepper.placement.own_rows(7)]
    assert rows.tolist() == [[0, 1, 2, 3], [4, 5, 6]][index]


def train_on_arrays(folder):
    with (
        forked(read_own_rows, 0, f"{folder}/two") as chief,
        forked(read_own_rows, 1, f"{folder}/two") as other,
    ):
        assert [exit_code(chief), exit_code(other)] == [0, 0]
    classifier(f"{folder}/one", arrays=True).train(epochs=2)

    two, one = (
        read_run(f"{folder}/{name}/train").scalars("loss").values for name in ("two", "one")
    )
    np.testing.assert_allclose(two, one, rtol=1e-5)


@pytest.mark.slow
def test_workers_that_read_only_their_own_rows_of_arrays_match_one_device(tmp_path):
    run_isolated(train_on_arrays, tmp_path)


def evaluate_beside(folder):
    join({**WORKERS, "evaluator": ["127.0.0.1:2004"]}, "evaluator", 0)
    with pytest.raises(RuntimeError, match="must not train"):
        make_strategy("multi-worker")
    trainer = classifier(folder, tf.distribute.MultiWorkerMirroredStrategy())

    assert trainer.evaluate()["examples"] == 36
    with pytest.raises(TrainingError, match="must not train"):
        trainer.train(steps=1)
    assert not list(Path(folder).iterdir())


@pytest.mark.slow
def test_an_evaluator_task_is_no_chief(tmp_path):
    run_isolated(evaluate_beside, tmp_path)


def command(kind, index, *flags):
    join(SERVERS, kind, index)
    raise SystemExit(cli.main(["train", "linear", "--strategy", "parameter-server", *flags]))


def coordinate(logdir, workers):
    join(SERVERS, "chief", 0)
    strategy = make_strategy("parameter-server")
    # Tracing alone outlasts this timeout, which must not matter while all tasks answer.
    trainer = classifier(logdir, strategy, normalize=True, peer_timeout=0.05)
    report = trainer.train(steps=12)

    assert all("/job:ps" in weight.value.device for weight in trainer.state["model"].weights)
    assert report.eval["examples"] == 36

    with strategy.scope():
        calls = tf.Variable(0)

    def process_id():
        calls.assign_add(1)
        stat = tf.io.read_file(tf.strings.join(["/proc/self/", "stat"]))
        return {"pid": tf.strings.to_number(tf.strings.split(stat)[0], tf.int64)}

    report = Trainer(process_id, None, {"calls": calls}, strategy=strategy, log_every=19).train(20)
    assert int(calls) == 20
    assert report.train["pid"] in workers


@contextlib.contextmanager
def servers():
    """The process ids of a parameter server and two workers."""
    with contextlib.ExitStack() as stack:
        tasks = [("ps", 0), ("worker", 0), ("worker", 1)]
        yield [stack.enter_context(forked(command, *task)).pid for task in tasks]


@contextlib.contextmanager
def endless_chief(logdir, *flags):
    with forked(command, "chief", 0, "--logdir", logdir, "--steps", "999999", *flags) as chief:
        wait_until(lambda: logged_step(logdir))
        yield chief


def use_parameter_servers(folder):
    with servers() as pids:
        for steps in ("130", "200"):
            flags = ["--logdir", f"{folder}/linear", "--steps", steps]
            with forked(command, "chief", 0, *flags) as chief:
                assert exit_code(chief) == 0
        with forked(coordinate, f"{folder}/classifier", pids[1:]) as chief:
            assert exit_code(chief) == 0
        with endless_chief(f"{folder}/lost") as chief:
            os.kill(pids[1], signal.SIGKILL)
            step = logged_step(f"{folder}/lost")
            wait_until(lambda: logged_step(f"{folder}/lost") > step + 200)
            os.kill(pids[0], signal.SIGKILL)
            assert exit_code(chief) == 1

    assert "Resumed at step 130" in Path(folder, "linear/train.log").read_text()
    run = read_run(f"{folder}/linear/train")
    assert run.scalars("loss").steps.tolist() == [100, 200]
    np.testing.assert_allclose(run.scalars("weights/x2").values[-1], 4, atol=0.02)


@pytest.mark.slow
def test_a_parameter_server_run_learns_and_resumes_at_its_step(tmp_path):
    run_isolated(use_parameter_servers, tmp_path)


def freeze_a_worker(folder):
    with servers() as pids, endless_chief(folder, "--peer-timeout", "2") as chief:
        os.kill(pids[1], signal.SIGSTOP)
        assert exit_code(chief) == 1


@pytest.mark.slow
def test_the_chief_gives_up_on_a_frozen_worker(tmp_path, capfd):
    run_isolated(freeze_a_worker, tmp_path)

    assert "worker 0 at 127.0.0.1:2001" in capfd.readouterr().err


def test_a_cluster_strategy_without_tf_config_is_explained(monkeypatch, capsys):
    monkeypatch.delenv("TF_CONFIG", raising=False)

    assert cli.main(["train", "linear", "--strategy", "multi-worker"]) == 1
    assert "needs TF_CONFIG" in capsys.readouterr().err
