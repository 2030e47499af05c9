"""File systems that have no locks, or cannot rename a folder."""

import errno
import fcntl
import os

import pytest

from checkpointing import CheckpointError, CheckpointManager, LockedError
from summaries import open_folder
from tests.checkpointing.helpers import Counter, Log, contents, in_child, restored, save_steps


def refusing(number):
    def refuse(*args):
        raise OSError(number, os.strerror(number))

    return refuse


def take_over(folder, number):
    fcntl.flock = refusing(number)
    with pytest.warns(UserWarning, match="cannot be locked"):
        save_steps(folder, [2])


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS, 524])
def test_without_flock_the_newest_job_wins_and_users_hear_of_it_once(tmp_path, monkeypatch, number):
    class Writer(Log):
        def upload_while(self, condition):
            self.may_upload = condition

    monkeypatch.setattr(fcntl, "flock", refusing(number))
    with pytest.warns(UserWarning, match="cannot be locked") as seen:
        save_steps(tmp_path, [0]), save_steps(tmp_path, [1])
    assert len(seen) == 1
    with CheckpointManager(tmp_path, {**Counter(), "log": (writer := Writer())}) as old:
        assert writer.may_upload()
        in_child(take_over, tmp_path, number)
        before = contents(tmp_path)
        old.save(3)
        with pytest.raises(LockedError, match="taken over by process"):
            old.wait()
    assert (writer.may_upload(), contents(tmp_path), restored(tmp_path)) == (False, before, 2)


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.EOPNOTSUPP, errno.EMFILE])
def test_a_mounted_bucket_is_refused_at_the_start(tmp_path, monkeypatch, number):
    monkeypatch.setattr(os, "rename", refusing(number))
    with pytest.raises(CheckpointError, match=r"cannot rename a folder.*give its URL"):
        CheckpointManager(tmp_path, {})
    assert not os.listdir(tmp_path)


def test_where_there_is_a_full_sync_it_is_used(tmp_path, monkeypatch):
    commands = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, command: commands.append(command))
    open_folder(tmp_path).sync("")
    assert commands == [51]
