"""What real file servers and buckets do, where they differ from a disk."""

import time

import numpy as np
import pytest

from checkpointing import Checkpoint, CheckpointError, CheckpointManager, Keep, export
from summaries import open_folder
from summaries.folders import remote
from tests.checkpointing.helpers import Counter, restored, save_steps
from tests.support.sftp import sftp  # noqa: F401

fsspec = pytest.importorskip("fsspec")


@pytest.fixture
def server(sftp, monkeypatch):  # noqa: F811
    monkeypatch.setattr(remote, "RETRY_DELAYS", (0, 0))
    return sftp


def hang_up():
    """Ends every connection, as an idle timeout or a restart of the server does."""
    for client in list(fsspec.get_filesystem_class("sftp")._cache.values()):
        client.client.close()


@pytest.mark.slow
def test_checkpoints_over_sftp_outlast_lost_connections(server):
    state = Counter()
    with CheckpointManager(f"{server}/run", state, Keep(last=2)) as manager:
        for step in (1, 2, 3):
            hang_up()
            state.set(step)
            manager.save(step)
            manager.wait()
        hang_up()
        assert manager.steps == [2, 3]
        hang_up()
        assert manager.restore(2, rollback=True) == state.step == 2
    hang_up()
    assert open_folder(server).exists("run/step-3.abandoned/manifest.json")
    assert not open_folder(server).exists("run/step-1")


@pytest.mark.slow
def test_a_write_over_sftp_that_is_cut_leaves_the_old_manifest_and_export(server, monkeypatch):
    def cut(fs, path, data):
        pipe_file(fs, path, data[:9])
        raise EOFError

    save_steps(run := f"{server}/run", [1])
    export(run, output := f"{server}/weights.npz")
    pipe_file = (client := fsspec.get_filesystem_class("sftp")).pipe_file
    with CheckpointManager(run, {}) as manager, monkeypatch.context() as patch:
        patch.setattr(client, "pipe_file", cut)
        with pytest.raises(CheckpointError, match="EOFError"):
            manager.add_metrics(1, {"loss": 1})
        with pytest.raises(CheckpointError, match="EOFError"):
            export(run, output)
    assert restored(run) == 1
    assert (Checkpoint.open(output).read("w")["w"] == np.ones(64)).all()

    save_steps(run, [2], Keep(last=1))
    assert not open_folder(run).exists("step-1")


@pytest.mark.slow
def test_a_wrong_sftp_password_is_a_refusal(server, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf["sftp"], "password", "wrong")
    with pytest.raises(PermissionError, match="Authentication failed"):
        open_folder(server)


def test_an_empty_object_on_s3_is_read_at_the_first_try(s3, monkeypatch):
    monkeypatch.setattr(remote, "RETRY_DELAYS", ())
    folder = open_folder(s3.url())
    folder.publish("empty", [])
    assert folder.read("empty") == folder.read("empty", 0, 10) == b""


def test_the_403_of_gcsfs_is_not_retried(monkeypatch):
    validate_response = pytest.importorskip("gcsfs.retry").validate_response
    store, pauses = fsspec.get_filesystem_class("memory"), []
    monkeypatch.setattr(store, "cat_file", lambda *a, **k: validate_response(403, b"", "bucket/a"))
    monkeypatch.setattr(time, "sleep", pauses.append)
    with pytest.raises(PermissionError, match="Forbidden"):
        open_folder("memory://bucket").read("a")
    assert pauses == []
