"""Writers that share a folder and a suffix: who has lost the run, and whose points stay."""

import contextlib
import errno
import threading
import uuid
import warnings
from unittest import mock

import numpy as np
import pytest

from checkpointing import CheckpointManager
from summaries import SummaryWriter, open_folder, rivals, sinks
from tests.summaries.helpers import both_readers, curves, steps
from tests.support.toy import steps_of, toy

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(params=["disk", "url"])
def logdir(request, tmp_path):
    if request.param == "url":
        pytest.importorskip("fsspec")
    return f"memory://{uuid.uuid4().hex}" if request.param == "url" else str(tmp_path)


@pytest.fixture(params=["one process", "two processes"])
def apart(request, monkeypatch):
    """In two processes, writers know of each other only by their files."""
    if request.param == "two processes":
        init = rivals.Standing.__init__
        monkeypatch.setattr(rivals.Standing, "__init__", lambda *args: init(*args[:3], []))


@contextlib.contextmanager
def outage(logdir):
    """Yields a function that makes all writes fail, until the block ends."""
    sink, begun = sinks.SegmentSink if "://" in logdir else sinks.FileSink, threading.Event()

    def write(*args, real=sink.write, **options):
        if begun.is_set():
            raise PermissionError(errno.EACCES, "the token has expired")
        return real(*args, **options)

    with mock.patch.object(sink, "write", write):
        yield begun.set


def restarted(logdir, state=None):
    writer = SummaryWriter(logdir)
    writer.load_state_dict(state or {})
    return writer


def contents(logdir):
    folder = open_folder(logdir)
    return {name: folder.read(name) for name in folder.walk()}


def failed_trainer(logdir, at):
    """A Trainer that had reached step 5, and whose events could not be stored from step `at`."""
    toy(logdir).train(steps=5)

    def fail_once(report):
        if report.step >= at:
            begin()

    with outage(logdir) as begin:
        trainer = toy(logdir, hooks=[fail_once])
        with pytest.raises(Exception, match="the token has expired"):
            trainer.train(steps=30)
    return trainer


@pytest.mark.usefixtures("apart")
@pytest.mark.parametrize(("at", "recovers"), [(6, False), (12, False), (12, True)])
@pytest.mark.long
def test_a_failed_trainer_writes_nothing_once_another_has_taken_its_run(
    logdir, at, recovers, monkeypatch
):
    monkeypatch.setattr(rivals, "_LOOK_SECS", 1000)  # However soon the other comes.
    failed = failed_trainer(logdir, at)
    if recovers:  # Its own thread may do this at any time.
        failed.writer.flush()

    # Its own thread may notice while the other still trains.
    with pytest.warns(UserWarning, match="taken over"):  # noqa: PT031
        toy(logdir).train(steps=30)
        before = contents(logdir)
        failed.writer.embedding("late", np.eye(2))
        failed.writer.close()
        failed.eval_writer.close()

    assert contents(logdir) == before
    assert steps_of(f"{logdir}/train") == list(range(3, 31, 3))


@pytest.mark.parametrize(("successor", "target"), [(None, 30), (15, 30), (30, 30)])
def test_a_failed_trainer_can_train_again(logdir, successor, target):
    failed = failed_trainer(logdir, 6)
    if successor:
        toy(logdir).train(steps=successor)
    failed.train(steps=target)
    failed.writer.close()

    assert [step for step, _ in both_readers(f"{logdir}/train")["loss"]] == list(range(3, 31, 3))


def test_a_trainer_goes_on_after_another_has_logged_but_not_saved(logdir):
    first = toy(logdir)
    first.train(steps=15)
    other = restarted(f"{logdir}/train", first.writer.state_dict())
    with other, CheckpointManager(f"{logdir}/checkpoints", {"writer": other}):
        other.scalar("loss", 0, step=99)
    first.train(steps=21)
    assert steps_of(f"{logdir}/train") == list(range(3, 22, 3))


@pytest.mark.usefixtures("apart")
def test_an_attempt_that_is_left_over_is_hidden_and_stores_nothing(logdir):
    old = restarted(logdir)
    old.scalar("x", 0, step=1)
    old.flush()
    old.scalar("x", 0, step=2)
    with restarted(logdir) as new:
        new.scalar("x", 1, step=1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # On a disk, the timer may have stored its last point.
        old.close()
    assert both_readers(logdir) == curves(logdir) == {"x": [(1, 1)]}


def test_a_restart_spares_an_open_writer_of_this_process(logdir):
    with SummaryWriter(logdir) as other:
        other.scalar("y", 1, step=5)
        other.flush()
        with restarted(logdir) as writer:
            writer.scalar("x", 1)
        assert both_readers(logdir) == {"x": [(0, 1)], "y": [(5, 1)]}


@pytest.mark.usefixtures("apart")
@pytest.mark.parametrize(
    ("make", "later"), [(SummaryWriter, []), (SummaryWriter, [2]), (restarted, [2])]
)
def test_an_open_writer_keeps_its_points_through_a_restart(logdir, make, later):
    with make(logdir) as other:
        other.scalar("y", 1, step=1)
        other.flush()
        with restarted(logdir) as writer:
            writer.scalar("x", 1)
        for step in later:
            other.scalar("y", 1, step=step)
    assert both_readers(logdir) == {"x": [(0, 1)], "y": [(step, 1) for step in [1, *later]]}


def test_two_writers_of_one_manager_resume_side_by_side(logdir):
    for last in (3, 5):
        with (
            SummaryWriter(f"{logdir}/events") as a,
            SummaryWriter(f"{logdir}/events") as b,
            CheckpointManager(f"{logdir}/checkpoints", {"a": a, "b": b}) as manager,
        ):
            for step in range((manager.restore() or 0) + 1, last + 1):
                a.scalar("a", 0, step=step)
                b.scalar("b", 0, step=step)
                if step == 2:
                    manager.save(step)
                    manager.wait()
    assert steps(f"{logdir}/events", "a") == steps(f"{logdir}/events", "b") == [1, 2, 3, 4, 5]


def test_a_manager_that_only_restores_weights_does_not_silence_the_writer(logdir):
    with SummaryWriter(f"{logdir}/events") as writer:
        with CheckpointManager(f"{logdir}/checkpoints", {"writer": writer}) as manager:
            manager.restore()
            writer.scalar("x", 0, step=1)
        CheckpointManager(f"{logdir}/checkpoints", {}).close()
        writer.scalar("x", 0, step=2)
    assert steps(f"{logdir}/events") == [1, 2]
