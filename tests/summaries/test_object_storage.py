import signal
import sys
import threading
import uuid
from pathlib import Path

import numpy as np
import pytest

from summaries import SummaryWriter, folders, read_events, read_run, read_runs
from tests.summaries.helpers import curves, eventually, migrated, shown, steps

fsspec = pytest.importorskip("fsspec")


@pytest.fixture
def url(monkeypatch):
    monkeypatch.setattr(folders, "RETRY_DELAYS", (0, 0))
    return f"memory://{uuid.uuid4().hex}/run"


@pytest.fixture
def uploads(monkeypatch):
    """Runs `uploads(hook)` as `hook(upload)` in place of each upload to memory://."""
    store = type(fsspec.filesystem("memory"))
    real = store.pipe_file

    def intercept(hook):
        monkeypatch.setattr(store, "pipe_file", lambda *args: hook(lambda: real(*args)))

    return intercept


def segments(url):
    fs, path = fsspec.core.url_to_fs(url)
    fs.invalidate_cache()
    return [fs.unstrip_protocol(name) for name in sorted(fs.glob(f"{path}/*tfevents*"))]


def test_each_event_is_uploaded_once_in_segments_that_sort_in_order(url):
    with SummaryWriter(url) as writer:
        for step in range(36):
            writer.scalar("x", 0, step=step)
            writer.state_dict()
            if step % 3 == 2:
                writer.flush()
    found = [[event.step for event in read_events(name)][1:] for name in segments(url)]
    assert found == np.arange(36).reshape(12, 3).tolist()


def test_logging_goes_on_while_an_upload_hangs(url, uploads):
    hanging, release = threading.Event(), threading.Event()
    uploads(lambda upload: hanging.set() or (release.wait(60) and upload()))
    with SummaryWriter(url, max_queue=0, flush_secs=0.01) as writer:
        writer.scalar("x", 0)
        hanging.wait()
        state = writer.state_dict()
        writer.scalar("x", 0, step=1)
        writer.load_state_dict(state)
        writer.embedding("e", np.eye(2))
        writer.scalar("x", 0, step=2)
        assert segments(url) == []
        release.set()
    assert steps(url) == [0, 2]


@pytest.mark.parametrize("arrives", [False, True])
def test_passing_faults_are_retried_and_lasting_ones_raise(url, uploads, arrives):
    faults = [2]

    def flaky(upload):
        if arrives or not faults[0]:
            upload()
        if faults[0]:
            faults[0] -= 1
            raise ConnectionError("reset")

    uploads(flaky)
    with SummaryWriter(url) as writer:
        writer.scalar("x", 0, step=0)
        writer.flush()
        faults[0] = 3
        writer.scalar("x", 0, step=1)
        with pytest.raises(OSError, match=f"{url}: reset"):
            writer.flush()
        writer.scalar("x", 0, step=2)
    assert steps(url, raw=True) == [0, 1, 2]


def test_a_failed_background_upload_raises_at_a_later_call(url, uploads):
    def fail(_):
        raise ConnectionError("reset")

    def raises():
        calls.append(len(calls))
        try:
            writer.scalar("x", 0, step=calls[-1])
        except OSError:
            return True

    calls = []
    uploads(fail)
    with SummaryWriter(url, flush_secs=0.01) as writer:
        eventually(raises)
        uploads(lambda upload: upload())
    assert steps(url) == calls


def test_a_url_never_becomes_a_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="'s3://bucket/run'"):
        SummaryWriter(Path("s3://bucket/run"))
    with pytest.raises(ValueError, match="nonsense://"):
        SummaryWriter("nonsense://bucket/run")
    monkeypatch.setitem(sys.modules, "fsspec", None)
    for opener, url, extra in [(SummaryWriter, "s3://b/run", "s3"), (read_run, "gs://b/r", "gcs")]:
        with pytest.raises(ImportError, match=f"`{extra}` extra"):
            opener(url)
    assert not list(tmp_path.iterdir())


def test_a_run_on_s3_survives_a_kill_and_an_exit_without_close(s3, python, tmp_path):
    url = s3.url()
    first = """
        writer = SummaryWriter(logdir)
        writer.load_state_dict({})
        writer.scalar("x", 1, step=1)
        print(writer.state_dict(), flush=True)
        writer.scalar("x", 1, step=2)
        writer.scalar("x", 1, step=3)
        writer.sync()
        os.kill(os.getpid(), signal.SIGKILL)
    """
    state = python(first, url, status=-signal.SIGKILL).stdout.strip()
    second = f"""
        writer = SummaryWriter(logdir)
        writer.load_state_dict({state})
        writer.scalar("x", 2, step=2)
        writer.embedding("e", [[1, 2]])

        # A new connection to a named host needs a thread pool, and those end before `atexit`.
        import concurrent.futures, s3fs
        pool, pipe = concurrent.futures.ThreadPoolExecutor(), s3fs.S3FileSystem._pipe_file
        s3fs.S3FileSystem._pipe_file = lambda *args: pool.submit(int) and pipe(*args)
    """
    assert python(second, url).stderr == ""
    assert curves(url) == {"x": [(1, 1), (2, 2)]}
    assert list(read_runs(url.removesuffix("/run"))) == ["run"]
    fsspec.filesystem("s3").get(segments(url), f"{tmp_path}/")
    assert shown(migrated(tmp_path), "x") == [(1, 1), (2, 2)]


def test_events_outlast_an_outage_of_the_s3_server(s3, monkeypatch):
    monkeypatch.setattr(folders, "RETRY_DELAYS", ())
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    url = s3.url()
    with SummaryWriter(url) as writer:
        writer.scalar("x", 0, step=0)
        writer.sync()
        s3.stop()
        writer.scalar("x", 0, step=1)
        with pytest.raises(OSError, match=url):
            writer.sync()
        s3.start()
    assert steps(url, raw=True) == [0, 1]
