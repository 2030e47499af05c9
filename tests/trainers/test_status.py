"""`stepkeeper status` and `stop`, on real jobs."""

import contextlib
import json
import shutil
import signal
import sys
import threading
import time

import numpy as np
import pytest

from checkpointing import MismatchError
from tests.support.jobs import ROOT, exit_code, forked, started, wait_until
from tests.support.toy import toy, weights
from trainers import ChangedError, NonFiniteError, Run, fit, fork
from trainers.cli import main
from trainers.folders.status import Status, duration
from trainers.run import heartbeat

ENDLESS = """
import signal, sys, time
import numpy as np
from trainers import Run
from trainers.run import heartbeat
heartbeat.DISK_SECONDS = heartbeat.URL_SECONDS = 0.05
signal.signal(signal.SIGTERM, lambda *_: print("requeued"))
w = np.zeros(1)
with Run(sys.argv[1], {"w": w}, save_every=20, quiet=True) as run:
    for step in run.steps(1_000_000):
        w += 1
        time.sleep(0.002)
print("went on")
"""


def lines(capsys, *args, code=0):
    assert main(list(map(str, args))) == code
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def wait_for_steps(logdir, beyond=20):
    def has_a_pace():
        status = Status.read(str(logdir))
        return status and status.seconds_left and status.step > beyond

    wait_until(has_a_pace)


def endless(script_folder, logdir, **options):
    (script := script_folder / "job.py").write_text(ENDLESS)
    return started([sys.executable, script, logdir], **options)


def counting(logdir, steps=10, nan_at=None, config=None, **options):
    with Run(logdir, {}, quiet=True, config=config, **options) as run:
        for step in run.steps(steps):
            run.log(loss=np.nan if step == nan_at else 1)


def test_a_job_is_running_then_stopped_and_after_a_kill_killed(tmp_path, capsys):
    logdir = tmp_path / "runs/a"
    with endless(tmp_path, logdir, stdout=-1) as job:
        wait_for_steps(logdir)
        name, state, step, _, _, left = lines(capsys, "status", tmp_path / "runs")[1].split()
        assert (name, state, step.partition("/")[2], left) == ("a", "running", "1000000", "left")
        assert lines(capsys, "show", logdir)[3].endswith(", running")
        assert "now stopped" in lines(capsys, "stop", logdir, "--wait")[1]
        assert (job.wait(60), job.stdout.read()) == (143, "")
    stopped = Status.read(str(logdir))
    assert (stopped.state, stopped.reason) == ("stopped", "on request")
    assert not any((logdir / name).exists() for name in (heartbeat.BEAT, heartbeat.STOP))

    (logdir / heartbeat.STOP).write_text("an attempt that was killed before it could stop")
    with endless(tmp_path, logdir) as job:
        wait_for_steps(logdir, beyond=stopped.step + 100)
        job.kill()  # Nobody has waited for it, so its process is still listed.
        wait_until(lambda: Status.read(str(logdir)).state != "running")
        assert "killed" in lines(capsys, "status", logdir)[1]
    assert "not running" in lines(capsys, "stop", logdir)[0]


def test_from_another_machine_a_job_is_running_until_it_falls_silent(tmp_path, monkeypatch):
    with endless(tmp_path, logdir := tmp_path / "a") as job:
        wait_for_steps(logdir)
        job.send_signal(signal.SIGSTOP)
        later = time.time() + heartbeat.SILENT_SECONDS + 5
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda: later)
            assert Status.read(str(logdir)).state == "running"  # Here, its process can be seen.
        monkeypatch.setattr(heartbeat, "_machine", lambda: "another")
        assert Status.read(str(logdir)).state == "running"
        monkeypatch.setattr(time, "time", lambda: later)
        assert Status.read(str(logdir)).state == "killed"


def test_a_job_at_a_url_is_seen_and_stopped(s3, tmp_path, capsys):
    root = s3.url()
    with endless(tmp_path, f"{root}/a") as job:
        wait_for_steps(f"{root}/a")
        assert lines(capsys, "status", root)[1].startswith("a running")
        assert "now stopped" in lines(capsys, "stop", f"{root}/a", "--wait")[1]
        assert job.wait(60) == 143


def train_endlessly(way, logdir):
    import keras

    heartbeat.DISK_SECONDS = 0.05
    if way == "trainer":
        toy(logdir).train(epochs=100_000)
    else:
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        fit(model, np.ones((8, 1)), np.ones(8), 2, 125_000, verbose=0, logdir=logdir)


@pytest.mark.parametrize("way", ["trainer", "fit"])
def test_a_stop_saves_the_trainer_and_fit_and_ends_their_scripts(way, tmp_path, capsys):
    with forked(train_endlessly, way, tmp_path) as job:
        wait_for_steps(tmp_path)
        assert Status.read(str(tmp_path)).total_steps == 500_000
        lines(capsys, "stop", tmp_path)
        assert exit_code(job) == 143
    status = Status.read(str(tmp_path))
    assert status.state == "stopped"
    assert (
        f"step {status.step} on request. The run is saved" in (tmp_path / "train.log").read_text()
    )


def test_a_stop_at_the_last_moment_ends_the_script_and_the_next_call_goes_on(tmp_path):
    def stop_once(report):
        if report.step == 6:
            main(["stop", str(tmp_path)])

    trainer, threads = toy(tmp_path, hooks=[stop_once]), set(threading.enumerate())
    with pytest.raises(SystemExit, match="143"):
        trainer.train(6)
    assert "stepkeeper-heartbeat" not in [x.name for x in set(threading.enumerate()) - threads]
    assert trainer.train(12).finished
    (unbroken := toy()).train(12)
    assert weights(trainer) == weights(unbroken)


def test_each_way_to_end_has_its_status_and_reason(tmp_path, capsys):
    for name in ("done", "edited", "rewound"):
        counting(tmp_path / name, save_every=5)
    for name in ("late", "refused"):
        counting(tmp_path / name, max_seconds=0)
    for name in ("edited", "refused"):
        with pytest.raises(ChangedError):
            counting(tmp_path / name, config={"a": 1})
    with pytest.raises(NonFiniteError):
        counting(tmp_path / "nan", nan_at=4, log_every=1)
    fork(tmp_path / "done", tmp_path / "deep/fork", 5)
    shutil.copytree(ROOT / "tests/stored/format-1", tmp_path / "old")
    lines(capsys, "rewind", tmp_path / "rewound", "--step", 5)

    rows = {line.split()[0]: line for line in lines(capsys, "status", tmp_path)[1:]}

    assert {name: row.split()[1:3] for name, row in rows.items()} == {
        "deep/fork": ["stopped", "5"],
        "done": ["finished", "10/10"],
        "edited": ["finished", "10/10"],
        "late": ["stopped", "1/10"],
        "nan": ["failed", "3/10"],
        "old": ["finished", "10"],
        "refused": ["failed", "1/10"],
        "rewound": ["stopped", "5/10"],
    }
    assert rows["late"].endswith("as the time is up")
    assert "NonFiniteError: The loop logged nan for 'loss' at step 4" in rows["nan"]
    assert "nan for 'loss'" in " ".join(lines(capsys, "show", tmp_path / "nan"))
    table = lines(capsys, "runs", tmp_path, "--run", "nan", "rewound")
    assert [x.split()[:3] for x in table[-2:]] == [
        ["nan", "3", "failed"],
        ["rewound", "5", "stopped"],
    ]


def test_damaged_and_hostile_files_give_one_harmless_line(tmp_path, capsys):
    attempt = {"id": "a", "started": time.time(), "host": "x\x1b[2J\nfake finished"}
    content = [attempt, {"id": "a", "last_step": "7", "outcome": "finished"}, {"id": []}]
    (tmp_path / "attempts.jsonl").write_text("\n".join(map(json.dumps, content)))
    (tmp_path / heartbeat.BEAT).write_text('{"attempt": "a", "time": 1, "seconds_left": NaN}')
    (_, line) = lines(capsys, "status", tmp_path)
    assert line.endswith(r"running 0 x\x1b[2J\nfake finished starting")


@pytest.mark.parametrize("command", ["status", "stop"])
def test_a_folder_without_a_run_is_refused_and_left_alone(command, tmp_path, capsys):
    assert main([command, str(tmp_path)]) == main([command, str(tmp_path / "none")]) == 1
    assert len(capsys.readouterr().err.splitlines()) == 2
    assert not list(tmp_path.iterdir())


def test_durations_have_their_two_largest_units():
    assert list(map(duration, [-1, 59.6, 13_800, 90_000])) == ["0s", "1m00s", "3h50m", "1d01h"]


def test_a_finished_run_stays_so_when_an_allowed_change_does_not_fit(tmp_path):
    def train(size, **options):
        with Run(tmp_path, {"w": [np.zeros(1) for _ in range(size)]}, **options) as run:
            for _ in run.steps(2):
                run.log(loss=1)

    train(1)
    with pytest.raises(MismatchError):
        train(2, allow_changes=True)

    assert Status.read(str(tmp_path)).state == "finished"


def test_a_loop_that_stops_within_an_epoch_has_its_true_total(tmp_path):
    with contextlib.suppress(SystemExit), Run(tmp_path, {}, max_seconds=0) as run:
        for _ in run.epochs(6):
            for x in run.batches(range(100)):
                run.log(loss=x)

    status = Status.read(str(tmp_path))
    assert (status.state, status.total_steps) == ("stopped", 600)
