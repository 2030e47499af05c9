"""Checkpoints on a real S3 server."""

import os
import sys
import tempfile
import uuid
from pathlib import Path

import fsspec
import pytest
import tensorflow as tf

from checkpointing import CheckpointError, CheckpointManager, Keep, LockedError, warm_start, watch
from summaries.folders import remote
from tests.checkpointing.helpers import Counter, restored, save_steps

s3fs = pytest.importorskip("s3fs")


@pytest.fixture
def url(s3, monkeypatch, tmp_path):
    monkeypatch.setattr(remote, "RETRY_DELAYS", (0.01, 0.01))
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.chdir(tmp_path)
    yield s3.url("run[1]")
    assert not os.listdir()


def client(url):
    return fsspec.core.url_to_fs(url, use_listings_cache=False)


def listing(url):
    fs, root = client(url)
    return {path.removeprefix(root + "/") for path in fs.find(root)}


def before_upload(monkeypatch, action):
    put_file, pipe_file = s3fs.S3FileSystem._put_file, s3fs.S3FileSystem._pipe_file

    async def put(self, local, path, **options):
        action(path.rpartition("/")[2])
        return await put_file(self, local, path, **options)

    async def pipe(self, path, data, **options):
        if "/step-" in path:
            action(path.rpartition("/")[2])
        return await pipe_file(self, path, data, **options)

    monkeypatch.setattr(s3fs.S3FileSystem, "_put_file", put)
    monkeypatch.setattr(s3fs.S3FileSystem, "_pipe_file", pipe)
    s3fs.S3FileSystem.clear_instance_cache()  # a client binds its methods when it is made


def test_a_bucket_saves_prunes_restores_and_rolls_back(url):
    assert restored(url) is None
    save_steps(url, [1, 2, 3, 4], Keep(2, 1, "loss"), losses={1: 0.1, 2: 0.2})
    assert (restored(url), restored(url, "best", read_only=True)) == (4, 1)
    assert list(watch(url, timeout=0)) == [1, 3, 4]
    state = Counter()
    warm_start(state, url, 3)
    assert state.step == 3
    with CheckpointManager(url, state) as manager:
        manager.restore(3, rollback=True)
        assert manager.steps == [1, 3]
    assert "step-4.abandoned/manifest.json" in listing(url)


@pytest.mark.parametrize("name", ["manifest.json", "state.data-00000-of-00001"])
def test_a_lost_object_is_damage(url, name):
    save_steps(url, [1, 2])
    fs, root = client(url)
    fs.rm_file(f"{root}/step-2/{name}")
    with pytest.warns(UserWarning, match="is damaged"):
        assert restored(url) == 1
    assert "step-2.damaged/state.index" in listing(url)


def test_passing_faults_are_retried_and_the_manifest_goes_last(url, monkeypatch):
    attempts = []

    def fail_twice(name):
        attempts.append(name)
        if attempts.count(name) <= 2:
            raise ConnectionResetError

    before_upload(monkeypatch, fail_twice)
    save_steps(url, [1])
    assert (len(attempts), attempts[-3:]) == (9, ["manifest.json"] * 3)
    assert restored(url) == 1


def test_a_server_that_stops_during_a_save_leaves_nothing_visible(url, s3, monkeypatch):
    save_steps(url, [1])
    reader = CheckpointManager(url, Counter(), read_only=True)
    with monkeypatch.context() as patch:
        before_upload(patch, lambda name: name == "manifest.json" and s3.stop())
        with pytest.raises(CheckpointError, match=r"Could not save step 2.*Cannot reach"):
            save_steps(url, [2], Keep(last=1))
    with pytest.raises(CheckpointError, match="Cannot reach"):  # neither empty nor damaged
        reader.restore()
    s3fs.S3FileSystem.clear_instance_cache()
    s3.start()
    assert "step-2/state.index" in listing(url)
    assert reader.steps == [1]
    assert restored(url) == 1
    assert "step-2/state.index" not in listing(url)


def test_a_job_elsewhere_takes_over_at_once_and_the_old_one_may_not_save(
    url, monkeypatch, tmp_path_factory
):
    save_steps(url, [1])
    with CheckpointManager(url, Counter(), Keep(last=1)) as old:
        with pytest.raises(LockedError, match="in use by process"):
            CheckpointManager(url, {})
        # Another machine is one that does not see this one's local lock.
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("elsewhere")))
        save_steps(url, [2])
        before = listing(url)
        old.save(3)
        with pytest.raises(LockedError, match="taken over by process"):
            old.wait()
    assert (listing(url), restored(url)) == (before, 2)


def test_wrong_keys_are_an_error_and_no_fresh_start(url, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    for read_only in (False, True):
        with pytest.raises(CheckpointError, match="signature"):
            restored(url, read_only=read_only)


def test_stock_checkpoints_in_a_bucket_can_be_warm_started(url, tmp_path_factory):
    local = tmp_path_factory.mktemp("stock")
    tf.train.Checkpoint(w=tf.Variable(7)).save(local / "ckpt")
    fs, root = client(url)
    for path in local.iterdir():
        fs.put_file(str(path), f"{root}/{path.name}")
    state = {"w": tf.Variable(0)}
    warm_start(state, f"{url}/ckpt-1")
    assert state["w"] == 7


def test_other_fsspec_stores_work_too():
    url = f"memory://{uuid.uuid4().hex}"
    save_steps(url, [1, 2], Keep(last=1))
    assert list(watch(url, timeout=0)) == [restored(url)] == [2]


def test_a_url_never_becomes_a_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="Pass URLs as strings"):
        CheckpointManager(Path("s3://bucket/run"), {})
    with pytest.raises(ValueError, match="nonsense"):
        CheckpointManager("nonsense://bucket/run", {})
    monkeypatch.setitem(sys.modules, "fsspec", None)
    for protocol, extra in (("s3", "s3"), ("gs", "gcs")):
        with pytest.raises(ImportError, match=f"`{extra}` extra"):
            CheckpointManager(f"{protocol}://bucket/run", {})
    assert not os.listdir()


@pytest.mark.parametrize("is_new", [True, False])
def test_of_two_jobs_that_start_at_once_only_one_gets_the_prefix(url, monkeypatch, is_new):
    fs, root = client(url)
    if not is_new:
        save_steps(url, [1])
    version = remote.RemoteFolder.version

    def overtaken(store, name):
        monkeypatch.setattr(remote.RemoteFolder, "version", version)
        seen = version(store, name)
        fs.pipe_file(f"{root}/.owner", b"a rival\n")
        return seen

    monkeypatch.setattr(remote.RemoteFolder, "version", overtaken)
    with pytest.raises(LockedError, match="taken over by a rival"):
        CheckpointManager(url, {})
    assert fs.cat_file(f"{root}/.owner") == b"a rival\n"


def test_the_uploads_that_a_kill_left_are_aborted_and_no_others(url):
    fs, root = client(url)
    bucket, _, prefix = root.partition("/")
    names = ["step-1/state.data-00000-of-00001", "step-1/notes", "video"]
    for name in names:
        fs.call_s3("create_multipart_upload", Bucket=bucket, Key=f"{prefix}/{name}")
    assert restored(url) is None
    left = {upload["Key"] for upload in fs.list_multipart_uploads(bucket)}
    assert left == {f"{prefix}/{name}" for name in names[1:]}


@pytest.mark.parametrize("keep", [Keep(last=None), Keep(last=2, every=2)])
def test_a_restart_reads_no_manifest_that_cannot_be_pruned(monkeypatch, keep):
    save_steps(url := f"memory://{uuid.uuid4().hex}", range(0, 20, 2), keep)
    names, read = [], remote.RemoteFolder.read
    monkeypatch.setattr(
        remote.RemoteFolder, "read", lambda *args: names.append(args[1]) or read(*args)
    )
    save_steps(url, [21], keep)
    assert set(names) == {".owner"}
