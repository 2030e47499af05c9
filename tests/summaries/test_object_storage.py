import itertools
import json
import re
import signal
import sys
import threading
import uuid
from pathlib import Path

import numpy as np
import pytest

from summaries import DamageWarning, SummaryWriter, folders, read_events, read_run, read_runs, sinks
from tests.summaries.helpers import (
    both_readers,
    curves,
    download,
    eventually,
    migrated,
    shown,
    steps,
)
from tests.support.tensorboard import serve

fsspec = pytest.importorskip("fsspec")


@pytest.fixture
def url(monkeypatch):
    monkeypatch.setattr(folders.remote, "RETRY_DELAYS", (0, 0))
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


def test_each_event_is_stored_once_in_segments_that_sort_in_order(url, monkeypatch):
    monkeypatch.setattr(sinks, "SEGMENT_BYTES", 1)
    with SummaryWriter(url) as writer:
        for step in range(36):
            writer.scalar("x", 0, step=step)
            writer.state_dict()
            if step % 3 == 2:
                writer.flush()
    stored = [[event.step for event in read_events(name)][1:] for name in segments(url)]
    assert stored == np.arange(36).reshape(12, 3).tolist()


def test_two_days_of_uploads_leave_few_files_and_each_upload_is_bounded(url, monkeypatch):
    scale = 512  # Half a gigabyte of events, with every size divided by this.
    limit = sinks.SEGMENT_BYTES // scale
    monkeypatch.setattr(sinks, "SEGMENT_BYTES", limit)
    with SummaryWriter(url) as writer:
        writer.load_state_dict({})
        for step in range(2 * 720):
            writer.text("t", "." * (2**29 // scale // 1440 - 60), step=step)
            writer.flush()
    sizes = folders.open_folder(url).event_files().values()
    assert sum(sizes) > 2**29 / scale
    assert len(sizes) < 100
    assert max(sizes) < 1.1 * limit
    assert read_run(url).text("t").steps.tolist() == list(range(1440))


@pytest.fixture
def long_run(url, monkeypatch):
    """The state at step 58 of a run that went on to step 60, with a segment for each step."""
    monkeypatch.setattr(sinks, "SEGMENT_BYTES", 1)
    with SummaryWriter(url) as writer:
        writer.load_state_dict({})
        for step in range(61):
            writer.scalar("x", 0, step=step)
            if step % 10 == 0:
                writer.scalar("by epoch", 0, step=step // 10)
            writer.flush()
            if step == 58:
                state = writer.state_dict()
    return state


def resume(url, state):
    with SummaryWriter(url) as writer:
        writer.load_state_dict(state)
        writer.scalar("x", 1, step=59)


@pytest.mark.filterwarnings("error")
def test_a_restart_reads_only_the_last_segments(url, long_run, monkeypatch):
    store, read = type(fsspec.filesystem("memory")), []
    real = store.cat_file
    with monkeypatch.context() as patch:
        patch.setattr(store, "cat_file", lambda *a, **k: read.append(a[1]) or real(*a, **k))
        resume(url, long_run)
    assert 0 < len(read) <= 3
    expected = [*((step, 0) for step in range(59)), (59, 1)]
    assert both_readers(url) == {"x": expected, "by epoch": [(epoch, 0) for epoch in range(6)]}


def test_a_restart_notices_that_an_early_segment_is_gone(url, long_run):
    fsspec.filesystem("memory").rm(segments(url)[3])
    for _ in range(2):
        with pytest.warns(DamageWarning, match="have a gap"):
            resume(url, long_run)


@pytest.mark.filterwarnings("error")
def test_segments_of_format_1_resume(url):
    stored = Path(__file__).parents[1] / "stored" / "format-1"
    manifest = json.loads((stored / "checkpoints" / "step-8" / "manifest.json").read_text())
    for _ in range(2):
        resume(download(stored / "train", url), manifest["objects"]["trainer/writer"])
        points = both_readers(url)
        assert ([step for step, _ in points["loss"]], points["x"]) == ([3, 6], [(59, 1)])


def test_a_displaced_job_uploads_nothing(url):
    owner = ["old"]
    with SummaryWriter(url) as old:
        old.upload_while(lambda: owner == ["old"])
        old.scalar("x", 0, step=58)
        state = old.state_dict()
        old.sync()
        owner[0] = "new"
        resume(url, state)
        old.scalar("x", 0, step=59)
        with pytest.warns(UserWarning, match="Another job has taken over"):
            old.sync()
    assert both_readers(url) == {"x": [(58, 0), (59, 1)]}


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
        s3fs.S3FileSystem._pipe_file = lambda *a, **k: pool.submit(int) and pipe(*a, **k)
    """
    assert python(second, url).stderr == ""
    assert curves(url) == {"x": [(1, 1), (2, 2)]}
    assert list(read_runs(url.removesuffix("/run"))) == ["run"]
    fsspec.filesystem("s3").get(segments(url), f"{tmp_path}/")
    assert shown(migrated(tmp_path), "x") == [(1, 1), (2, 2)]


def test_events_outlast_an_outage_of_the_s3_server(s3, monkeypatch):
    monkeypatch.setattr(folders.remote, "RETRY_DELAYS", ())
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


def test_a_large_file_goes_to_s3_in_one_request(s3):
    url = s3.url()
    folders.open_folder(url).publish("large", [bytes(101 << 20)])
    assert "-" not in fsspec.filesystem("s3").info(f"{url}/large")["ETag"]  # as with parts


def grow_and_restart(url, monkeypatch):
    """Yields the steps to be seen, as a segment grows, as it fills, and after a restart."""
    with SummaryWriter(url) as writer:
        writer.load_state_dict({})
        for step in range(1, 5):
            if step == 3:
                state = writer.state_dict()
                monkeypatch.setattr(sinks, "SEGMENT_BYTES", 1)
            writer.scalar("x", 0, step=step)
            writer.flush()
            yield [(each, 0) for each in range(1, step + 1)]
    assert len(segments(url)) == 2
    resume(url, state)
    yield [(1, 0), (2, 0), (59, 1)]


def test_the_documented_tensorboard_command_follows_a_run_on_s3(s3, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "storage.md").read_text()
    monkeypatch.setenv("FSSPEC_S3", re.search("FSSPEC_S3='(.*?)'", page)[1])
    root = s3.url()
    changes = grow_and_restart(f"{root}/train", monkeypatch)
    first = next(changes)
    with serve(root, load_fast=False) as board:
        for expected in itertools.chain([first], changes):
            board.wait_for_scalars("train", "x", expected)


@pytest.mark.slow
def test_the_fast_loader_follows_growing_segments(url, tmp_path, monkeypatch):
    """It reads no URL but Google's, so it gets a mirror, in which files grow as objects do."""
    source = folders.open_folder(url)
    with serve(tmp_path, load_fast=True) as board:
        for expected in grow_and_restart(url, monkeypatch):
            for name in source.event_files():
                with (tmp_path / name).open("ab") as file:
                    assert source.read(name).startswith((tmp_path / name).read_bytes())
                    file.write(source.read(name)[file.tell() :])
            board.wait_for_scalars(".", "x", expected)
