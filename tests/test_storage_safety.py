"""Passwords stay out of files and messages, and writes stay inside the run's folder."""

import json
import os
import traceback
import uuid

import numpy as np
import pytest

from checkpointing import Checkpoint, CheckpointError, CheckpointManager, list_checkpoints
from summaries import SummaryWriter, open_folder, read_run, read_runs, thin_runs
from summaries.folders import remote
from tests.support.toy import steps_of, toy
from trainers import fork
from trainers.run.folder import RunFolder

fsspec = pytest.importorskip("fsspec")
memory = pytest.importorskip("fsspec.implementations.memory")


class Server(memory.MemoryFileSystem):
    """Wants the current password, and quotes the one that it was given when it refuses."""

    protocol = "server"
    password = "first-secret"

    def __init__(self, password, **options):
        super().__init__(**options)
        self._given = password

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(fsspec.utils.infer_storage_options(path)["path"])

    @staticmethod
    def _get_kwargs_from_urls(url):
        return {"password": fsspec.utils.infer_storage_options(url)["password"]}

    def ls(self, *args, **options):
        if self._given != self.password:
            raise ConnectionError(f"{self._given} is wrong")
        return super().ls(*args, **options)


@pytest.fixture
def url(monkeypatch):
    monkeypatch.setattr(remote, "RETRY_DELAYS", ())
    fsspec.register_implementation("server", Server, clobber=True)
    return f"server://ada:first-secret@lab/{uuid.uuid4().hex}"


def all_that_it_says(error):
    """What a debugger or an error tracker shows, which includes suppressed causes."""
    earlier = error.__cause__ or error.__context__
    text = repr(error) + "".join(traceback.format_exception_only(error))
    return text + (all_that_it_says(earlier) if earlier else "")


@pytest.mark.parametrize(
    "use",
    [
        SummaryWriter,
        read_run,
        list_checkpoints,
        Checkpoint.open,
        lambda url: Checkpoint.open(f"{url}/weights.npz"),
        lambda url: CheckpointManager(url, {}),
        lambda url: fork(url, "memory://never"),
    ],
)
@pytest.mark.parametrize(
    "spoil",
    [
        lambda url: url.replace("first", "wrong"),
        lambda url: url.replace("first-secret", "secret/in-pieces"),
        lambda url: url.replace("server://", "nonsense://"),
        lambda url: url.replace("server://", "sftp:/"),
    ],
)
def test_no_error_shows_a_password(url, use, spoil):
    with pytest.raises((OSError, ValueError, CheckpointError)) as caught:
        use(spoil(url))
    assert "secret" not in all_that_it_says(caught.value)


def test_a_run_behind_a_password_is_read_and_described_without_it(url, tmp_path):
    toy(url).train(steps=5)
    shown = [RunFolder(url), RunFolder(url).absolute, open_folder(url), Checkpoint.open(url)]
    shown += [
        read_runs(url),
        list_checkpoints(url),
        Checkpoint.open(f"{url}/checkpoints/step-5/state"),
    ]

    assert all("server://ada:***@lab" in str(each) for each in shown)
    assert "secret" not in repr(shown)
    assert "train" in thin_runs(url, tmp_path)


def test_a_fork_records_no_password_and_is_finished_with_a_new_one(url, tmp_path, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    toy(url).train(steps=5)
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "write_config", interrupt)
        with pytest.raises(KeyboardInterrupt):
            fork(url, tmp_path)
    assert "secret" not in (tmp_path / "fork.json").read_text()

    monkeypatch.setattr(Server, "password", "second-secret")
    url = url.replace("first", "second")
    assert fork(url, tmp_path) == fork(url, tmp_path) == fork(url, tmp_path / "new") == 5
    assert steps_of(tmp_path / "train") == [3]
    assert not [p for p in tmp_path.rglob("*") if p.is_file() and b"-secret" in p.read_bytes()]


def test_a_fork_that_recorded_its_parents_password_is_still_known(url, tmp_path):
    old = url.replace("first", "old")
    origin = {"parent": old, "given": old, "step": 5, "complete": True}
    (tmp_path / "fork.json").write_text(json.dumps(origin))
    assert fork(url, tmp_path) == 5


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_resume_replaces_files_that_are_links(tmp_path, link):
    run, outside = tmp_path / "run", tmp_path / "outside"
    outside.mkdir()
    toy(run, config={"a": 1}).train(steps=5)
    inner = ["checkpoints/.owner", "checkpoints/.lock", "checkpoints/checkpoint"]
    for name in ["train.log", "train/results.journal", "config.json", *inner]:
        link((run / name).rename(outside / os.path.basename(name)), run / name)
    before = files_in(outside)

    toy(run, config={"a": 1}).train(steps=10)

    assert files_in(outside) == before
    assert "Resumed at step 5" in (run / "train.log").read_text()


def test_a_dangling_link_makes_no_file_outside(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/train.log").symlink_to(tmp_path / "planted")
    RunFolder(tmp_path / "run").append("train.log", b"text")
    assert (os.listdir(tmp_path), (tmp_path / "run/train.log").read_text()) == (["run"], "text")


@pytest.mark.parametrize("name", ["train", "eval", "checkpoints"])
def test_a_run_with_a_linked_folder_is_not_written_to_but_can_be_forked(tmp_path, name):
    run = tmp_path / "run"
    toy(run).train(steps=5)
    (run / name).symlink_to(outside := (run / name).rename(tmp_path / "outside"))
    before = files_in(outside)

    with pytest.raises(PermissionError, match=f"{name} leads out of .* in place of the link"):
        toy(run).train(steps=10)
    assert fork(run, tmp_path / "copy") == 5
    assert files_in(outside) == before


def test_embeddings_and_metrics_are_not_written_through_links(tmp_path):
    run, outside = tmp_path / "run", tmp_path / "outside"
    with CheckpointManager(run, {"x": np.ones(1)}) as manager:
        manager.save(1)
        manager.wait()
        (run / "step-1").symlink_to((run / "step-1").rename(outside))
        before = files_in(outside)
        with pytest.raises(CheckpointError, match="leads out"):
            manager.add_metrics(1, {"loss": 1})
    (run / "embeddings").symlink_to(outside)
    with SummaryWriter(run) as writer:
        with pytest.raises(PermissionError, match="leads out"):
            writer.embedding("e", np.eye(2))
        (run / "embeddings").unlink()
    assert files_in(outside) == before


def test_a_logdir_may_itself_be_a_link(tmp_path):
    (tmp_path / "scratch").mkdir()
    (tmp_path / "run").symlink_to(tmp_path / "scratch")
    for steps in (5, 10):
        toy(tmp_path / "run").train(steps=steps)
    assert steps_of(tmp_path / "scratch/train") == [3, 6, 9, 10]
