"""A signal to every process of a job, as Slurm and systemd send, still saves the run."""

import contextlib
import functools
import itertools
import multiprocessing
import os
import signal
import threading
import time
from pathlib import Path

import keras
import pytest

from checkpointing import CheckpointManager
from tests.support.jobs import exit_code, forked, wait_until
from tests.support.toy import ROWS, toy, weights
from trainers.testing import curve_differences

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error::trainers.ResumeWarning"),
    pytest.mark.skipif(not Path("/proc/self/stat").exists(), reason="lists processes in /proc"),
]


class Batches:
    def __len__(self):
        return 5

    def __getitem__(self, index):
        with contextlib.suppress(FileNotFoundError):
            os.remove(f"stuck-at-{index}")  # So that the job waits for this batch.
            time.sleep(3600)
        return ROWS[4 * index : 4 * index + 4]


class PyBatches(Batches, keras.utils.PyDataset):
    pass


def pydataset():
    return PyBatches(workers=2, use_multiprocessing=True, max_queue_size=2)


def torch_loader():
    import torch

    return torch.utils.data.DataLoader(Batches(), None, num_workers=1)


def around_a_loader():
    loader = torch_loader()
    return lambda epoch: (batch for batch in loader)  # Nothing tells the length of an epoch.


def started_before():
    loader = torch_loader()
    batches = (batch for _ in itertools.count() for batch in loader)
    next(batches)
    return batches


def grain_loader():
    import grain

    sampler = grain.samplers.IndexSampler(5, num_epochs=1, seed=1)
    return grain.DataLoader(data_source=Batches(), sampler=sampler, worker_count=1)


def make(logdir, data, hooks=()):
    if data is not pydataset:
        pytest.importorskip("grain" if data is grain_loader else "torch")
    return toy(logdir, data, hooks=hooks, log_every=1, save_every=1000)


def job(logdir, data, start_method, stuck_at, send):
    """The signal comes while the job waits for a batch: the fifth, or the second epoch's first."""

    def hook(report):
        if report.step == (2 if stuck_at else 5):
            if not stuck_at:
                Path("stuck-at-0").touch()
            threading.Timer(0.5, send).start()

    os.setsid()
    os.chdir(logdir.parent)
    if stuck_at:
        Path(f"stuck-at-{stuck_at}").touch()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    multiprocessing.set_start_method(start_method, force=True)
    make(logdir, data, [hook]).train(steps=9)


def to_all(number):
    os.killpg(0, number)


def to_the_trainer(number):
    os.kill(os.getpid(), number)


def to_the_workers_first(number):
    for worker in multiprocessing.active_children():
        os.kill(worker.pid, number)
    time.sleep(0.1)
    to_the_trainer(number)


def living(group):
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, its_group = path.read_text().rpartition(")")[2].split()[:3]
            if int(its_group) == group and state != "Z":
                yield path


CASES = {
    "PyDataset": (pydataset, "fork", 4, to_all, signal.SIGTERM),
    "PyDataset, spawned": (pydataset, "spawn", 4, to_all, signal.SIGUSR1),
    "PyDataset, workers first": (pydataset, "fork", 4, to_the_workers_first, signal.SIGTERM),
    "PyDataset, between epochs": (pydataset, "fork", 0, to_all, signal.SIGHUP),
    "torch": (torch_loader, "fork", 4, to_all, signal.SIGTERM),
    "torch, spawned": (torch_loader, "spawn", 4, to_all, signal.SIGUSR1),
    "torch, Ctrl-C": (torch_loader, "fork", 4, to_all, signal.SIGINT),
    "torch, workers first": (torch_loader, "fork", 4, to_the_workers_first, signal.SIGUSR1),
    "torch, between epochs": (torch_loader, "fork", 0, to_all, signal.SIGTERM),
    "a generator of unknown length": (around_a_loader, "fork", 4, to_all, signal.SIGUSR1),
    "workers that ran before": (started_before, "fork", 4, to_all, signal.SIGUSR1),
    "grain": (grain_loader, "spawn", 4, to_all, signal.SIGTERM),
    "grain, only the trainer": (grain_loader, "spawn", 4, to_the_trainer, signal.SIGTERM),
}


@pytest.mark.parametrize("name", CASES)
def test_the_run_is_saved_resumes_exactly_and_leaves_no_process(name, tmp_path):
    data, start_method, stuck_at, send, number = CASES[name]
    unbroken = make(tmp_path / "unbroken", data)
    unbroken.train(steps=9)

    send = functools.partial(send, number)
    with forked(job, tmp_path / "run", data, start_method, stuck_at, send) as process:
        try:
            assert exit_code(process) == (1 if number == signal.SIGINT else -number)
            wait_until(lambda: not any(living(process.pid)))
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    (step,) = CheckpointManager(tmp_path / "run/checkpoints", {}, read_only=True).steps
    assert 2 <= step < 9
    resumed = make(tmp_path / "run", data)
    resumed.train(steps=9)
    assert weights(resumed) == weights(unbroken)
    assert not list(curve_differences(tmp_path / "unbroken", tmp_path / "run"))


class Failing(PyBatches):
    def __getitem__(self, index):
        return os._exit(1) if index == 4 else super().__getitem__(index)


def test_a_worker_that_dies_without_a_signal_is_an_error():
    with pytest.raises(RuntimeError, match="terminated abruptly"):
        toy(data=lambda: Failing(workers=2, use_multiprocessing=True)).train(steps=9)
