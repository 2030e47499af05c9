"""`summaries` and `checkpointing` treat paths, URLs and failures alike."""

import contextlib
import sys
import tempfile
import time
import uuid
from pathlib import Path

import pytest
import tensorflow as tf

from checkpointing import CheckpointError, CheckpointManager, LockedError
from summaries import SummaryWriter, read_run
from tests.support.sftp import sftp  # noqa: F401

fsspec = pytest.importorskip("fsspec")


class Summaries:
    def write(self, location, step=7):
        with SummaryWriter(location) as writer:
            writer.scalar("x", 1, step=step)

    def read(self, location):
        return read_run(location).scalars("x").steps[-1]


class Checkpointing:
    def write(self, location, step=7):
        with CheckpointManager(location, {"x": tf.Variable(1.0)}) as manager:
            manager.save(step)

    def read(self, location):
        with CheckpointManager(location, {"x": tf.Variable(1.0)}, read_only=True) as manager:
            return manager.restore()


@pytest.fixture(params=[Summaries, Checkpointing], ids=["summaries", "checkpointing"])
def package(request, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    yield request.param()
    assert not list((tmp_path / "here").iterdir()), "a location was taken for a relative path"


@pytest.mark.parametrize("location", ["~/run", Path("~/run"), "file://~/run", "file://{}/run"])
def test_a_tilde_is_the_home_folder_and_a_file_url_is_local(
    package, location, tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setitem(sys.modules, "fsspec", None)
    package.write(location.format(tmp_path) if isinstance(location, str) else location)
    assert package.read(tmp_path / "run") == 7


@pytest.mark.parametrize("protocol", ["s3", "gs", "abfss", "sftp"])
def test_a_url_that_lost_a_slash_is_refused(package, protocol):
    with pytest.raises(ValueError, match="lost a slash"):
        package.write(Path(f"{protocol}://bucket/run"))


def test_an_unknown_protocol_is_refused(package):
    with pytest.raises(ValueError, match="nonsense"):
        package.write("nonsense://bucket/run")


@pytest.mark.parametrize(("protocol", "extra"), [("s3", "s3"), ("gs", "gcs")])
def test_a_missing_driver_names_the_extra(package, protocol, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(ImportError, match=f"`{extra}` extra"):
        package.write(f"{protocol}://bucket/run")


@pytest.fixture
def pauses(monkeypatch):
    """The pauses that were made, on a clock that only they advance."""
    made, now = [], time.monotonic()
    monkeypatch.setattr(time, "sleep", made.append)
    monkeypatch.setattr(time, "monotonic", lambda: now + sum(made))
    return made


def fail(monkeypatch, method, errors, secs=0):
    """Has requests to memory:// raise each of `errors`, after `secs`, before they work again."""
    store, errors = type(fsspec.filesystem("memory")), iter(errors)
    real = getattr(store, method)

    def request(*args, **kwargs):
        if error := next(errors, None):
            if secs:
                time.sleep(secs)
            raise error
        return real(*args, **kwargs)

    monkeypatch.setattr(store, method, request)


@pytest.fixture
def url(package):
    url = f"memory://{uuid.uuid4().hex}/run"
    package.write(url)
    return url


@pytest.mark.parametrize("error", [FileNotFoundError, PermissionError])
def test_missing_files_and_refusals_are_not_retried(package, url, pauses, monkeypatch, error):
    fail(monkeypatch, "cat_file", [error("no")] * 99)
    with pytest.raises((error, CheckpointError)):
        package.read(url)
    assert pauses == []


def test_a_passing_failure_is_retried(package, url, pauses, monkeypatch):
    fail(monkeypatch, "ls", [ConnectionError("reset")] * 5)
    fail(monkeypatch, "find", [ConnectionError("reset")] * 5)
    assert package.read(url) == 7
    assert pauses[:5] == [0.5, 1, 2, 4, 8]


@pytest.mark.parametrize(
    ("secs", "expected"), [(0, [0.5, 1, 2, 4, 8]), (40, [40, 0.5, 40, 1, 40])], ids=["fast", "slow"]
)
def test_a_lasting_failure_raises_after_five_retries_or_a_minute(
    package, url, pauses, monkeypatch, secs, expected
):
    for method in ("ls", "find"):
        fail(monkeypatch, method, [ConnectionError("reset")] * 99, secs)
    with pytest.raises((OSError, CheckpointError), match=f"{url}.*reset"):
        package.read(url)
    assert pauses == expected


def test_a_job_that_lost_its_run_to_another_adds_no_events(tmp_path, monkeypatch):
    url = f"memory://{uuid.uuid4().hex}"

    @contextlib.contextmanager
    def job(machine):
        (tmp_path / machine).mkdir()  # Where its local lock goes.
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / machine))
        with (
            SummaryWriter(f"{url}/train") as writer,
            CheckpointManager(f"{url}/checkpoints", {"writer": writer}) as manager,
        ):
            manager.restore()
            yield writer, manager

    with job("old") as (old, manager):
        old.scalar("x", 0, step=1)
        manager.save(1)
        manager.wait()
        with job("new") as (new, _):
            new.scalar("x", 1, step=2)
        old.scalar("x", 0, step=2)
        with pytest.warns(UserWarning, match="Another job has taken over"):
            old.flush()
        manager.save(2)
        with pytest.raises(LockedError):
            manager.wait()
    assert read_run(f"{url}/train", raw=True).scalars("x").values.tolist() == [0, 1]


@pytest.mark.slow
def test_sftp_works(package, sftp):  # noqa: F811
    for step in (7, 8):
        package.write(f"{sftp}/runs/a", step)
        assert package.read(f"{sftp}/runs/a") == step
