"""No event is lost or doubled."""

import errno
import fcntl
import gc
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from summaries import SummaryWriter
from tests.summaries.helpers import accumulated, curves, eventually, files, steps


def test_import_needs_no_tensorflow_and_neither_does_logging(python):
    python("""
        with SummaryWriter(logdir) as writer:
            writer.histogram("h", [1]), writer.image("i", [[1]]), writer.hparams({"a": 1})
            writer.pr_curve("p", [1], [1]), writer.embedding("e", [[1]]), writer.layout({})
            writer.mesh("m", [[1, 2, 3]])
        assert read_run(logdir).hparams == {"a": 1}
        assert "tensorflow" not in sys.modules
    """)


@pytest.mark.parametrize("max_queue", [0, 3])
def test_a_full_queue_is_written_by_the_call_that_fills_it(tmp_path, max_queue):
    with SummaryWriter(tmp_path, max_queue) as writer:
        for step in range(max_queue or 1):
            writer.scalar("x", 0, step=step)
        assert len(steps(tmp_path)) == (max_queue or 1)


@pytest.mark.usefixtures("quick_timer")
def test_a_lone_event_is_written_and_committed_without_a_flush(tmp_path, monkeypatch):
    synced = []
    (tmp_path / "a").mkdir()  # or the writer would make it, and sync its parent for that
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    with SummaryWriter(tmp_path / "a") as slow, SummaryWriter(tmp_path, flush_secs=0.05) as quick:
        slow.scalar("x", 0)
        quick.scalar("x", 0)
        eventually(lambda: steps(slow.logdir) == [0] and tmp_path.stat().st_ino in synced)
        assert files(tmp_path)[0].stat().st_ino in synced
        assert files(slow.logdir)[0].stat().st_ino not in synced
        slow.sync()
        assert files(slow.logdir)[0].stat().st_ino in synced


def test_logging_and_state_dict_go_on_while_another_thread_syncs(writer, monkeypatch):
    inside, done = threading.Event(), threading.Event()
    writer.scalar("x", 0)
    monkeypatch.setattr(os, "fsync", lambda _: inside.set() or done.wait(60))
    with ThreadPoolExecutor() as pool:
        syncing = pool.submit(writer.sync)
        inside.wait()
        writer.scalar("x", 0, step=1)
        writer.state_dict()
        writer.flush()
        assert (syncing.done(), steps(writer.logdir)) == (False, [0, 1])
        done.set()


@pytest.mark.usefixtures("quick_timer")
def test_a_forgotten_writer_stores_its_events_and_ends_its_thread(tmp_path):
    before = set(threading.enumerate())
    SummaryWriter(tmp_path).scalar("x", 0)
    gc.collect()
    eventually(lambda: not set(threading.enumerate()) - before)
    assert steps(tmp_path) == [0]


def test_exit_without_close_loses_nothing(tmp_path, python):
    code = """
        import atexit
        atexit.register(lambda: writer.scalar("x", 0, step=1))
        writer = SummaryWriter(logdir)
        writer.scalar("x", 0)
        raise KeyError
    """
    python(code, status=1)
    assert steps(tmp_path) == [0, 1]


def test_a_kill_after_flush_loses_nothing(tmp_path, python):
    code = """
        writer = SummaryWriter(logdir, max_queue=1000)
        for step in range(25):
            writer.scalar("x", 0, step=step)
        writer.flush()
        os.kill(os.getpid(), signal.SIGKILL)
    """
    python(code, status=-signal.SIGKILL)
    assert steps(tmp_path) == list(range(25))


def test_signal_handlers_may_log_flush_and_raise_at_any_moment(tmp_path, python):
    result = python("""
        def handle(*_):
            global alarms, logging
            alarms += 1
            writer.scalar("alarm", 0, step=alarms)
            writer.flush()
            signal.setitimer(signal.ITIMER_REAL, 0.0003)
            if logging and alarms % 2:
                logging = False
                raise KeyboardInterrupt

        writer, alarms, logging = SummaryWriter(logdir, max_queue=2), 0, False
        writer.scalar("first", 0)
        writer.flush()
        signal.signal(signal.SIGALRM, handle)
        signal.setitimer(signal.ITIMER_REAL, 0.0003)
        for step in range(5000):
            try:
                logging = True
                writer.scalar("x", 0, step=step)
                logging = False
            except KeyboardInterrupt:
                print(step)
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        print(alarms)
    """)
    *interrupted, alarms = map(int, result.stdout.split())
    stored = steps(tmp_path)
    assert stored == sorted(set(stored))
    assert set(stored) | set(interrupted) == set(range(5000))
    assert sorted(steps(tmp_path, "alarm")) == list(range(1, alarms + 1))


def test_threads_share_a_writer(writer):
    def work(tag):
        for step in range(2000):
            writer.scalar(tag, 0, step=step)
            writer.step()
            if step % 500 == 0:
                writer.state_dict()
                writer.sync()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, "abcd"))
    writer.flush()
    assert curves(writer.logdir) == {tag: [(step, 0) for step in range(2000)] for tag in "abcd"}
    assert writer.global_step == 8000


def test_forked_children_log_their_own_events_and_not_the_parents(tmp_path, python):
    python("""
        import multiprocessing, threading

        def busy():
            for step in range(20000):
                writer.scalar("busy", 0, step=step)
                writer.step()

        def child(step):
            global own
            writer.scalar("child", 0, step=step)
            own = SummaryWriter(logdir)
            own.scalar("own", 0, step=step)

        writer = SummaryWriter(logdir, max_queue=1000)
        writer.scalar("x", 0)
        threading.Thread(target=busy).start()
        for step in range(5):
            process = multiprocessing.get_context("fork").Process(target=child, args=[step])
            process.start()
            process.join()
        for leave in (os._exit, sys.exit):
            if not os.fork():
                writer.scalar("bare", 0, step=0)
                leave(0)
            os.wait()
    """)
    stored = {tag: steps(tmp_path, tag) for tag in curves(tmp_path)}
    five, busy = list(range(5)), list(range(20000))
    assert stored == {"x": [0], "busy": busy, "child": five, "own": five, "bare": [0, 0]}


def test_many_writers_in_one_second_get_a_file_each(tmp_path):
    def work(step):
        with SummaryWriter(tmp_path) as writer:
            writer.scalar("x", 0, step=step)

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(work, range(12)))
    assert sorted(event.step for event in accumulated(tmp_path).Scalars("x")) == list(range(12))


def test_a_full_disk_raises_and_the_queue_then_goes_to_a_new_file(tmp_path, python):
    result = python("""
        import resource

        def limit(size):  # the kernel cuts the write that crosses it, and refuses the next
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

        writer = SummaryWriter(logdir)
        limit(2000)
        for step in range(500):
            try:
                writer.scalar("x", 0, step=step)
            except OSError as error:
                print(error)
                limit(0)
            if step == 300:
                limit(resource.RLIM_INFINITY)
            if step == 200:
                state = writer.state_dict()
        writer.close()
        assert read_run(logdir).scalars("x").steps.tolist() == list(range(500))
        with SummaryWriter(logdir) as writer:
            writer.load_state_dict(state)
            writer.scalar("y", 0)
    """)
    assert str(tmp_path) in result.stdout.splitlines()[0]
    assert [path.name for path in tmp_path.iterdir() if "tfevents" not in path.name] == []
    torn, rest, _ = files(tmp_path)
    assert torn.stat().st_size == 2000
    seen = [event.step for path in (torn, rest) for event in accumulated(path).Scalars("x")]
    assert (seen, steps(tmp_path)) == (list(range(500)), list(range(201)))


def test_a_sync_commits_the_names_of_the_folders_that_the_writer_made(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    with SummaryWriter(tmp_path / "run" / "train") as writer:
        writer.scalar("x", 0)
    assert {(tmp_path / name).stat().st_ino for name in ("", "run", "run/train")} <= set(synced)


def test_on_macos_a_sync_empties_the_drives_cache(writer, monkeypatch):
    calls = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda fd, what: calls.append((os.fstat(fd).st_ino, what)))
    writer.scalar("x", 0)
    writer.sync()
    assert (files(writer.logdir)[0].stat().st_ino, 51) in calls


def test_a_mounted_bucket_that_cannot_rename_is_told_to_use_its_url(writer, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    writer.scalar("x", 0)
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", refuse)
        with pytest.raises(OSError, match="bucket's URL"):
            writer.flush()
    writer.flush()
    assert steps(writer.logdir) == [0]
