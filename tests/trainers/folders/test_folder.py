import shutil
from pathlib import Path

import pytest

from summaries import SummaryWriter, read_run
from tests.trainers.folders.conftest import contents
from trainers.run.folder import RunFolder


def test_the_same_config_changes_nothing_and_another_spares_the_users_events(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        writer.hparams({"own": 1})
    for config in ({"a": 1}, {"b": 2}, {}):
        RunFolder(tmp_path).record_config(config)
        files = {path: path.stat().st_ino for path in contents(tmp_path)}
        RunFolder(tmp_path).record_config(config)
        assert {path: path.stat().st_ino for path in contents(tmp_path)} == files
        assert read_run(tmp_path).hparams == {"own": 1} | config


def test_hparams_of_an_attempt_that_was_killed_while_recording_them_are_replaced(
    tmp_path, monkeypatch
):
    folder = RunFolder(tmp_path)
    folder.record_config({"a": 1})
    with monkeypatch.context() as patch:
        patch.delattr(RunFolder, "write")
        with pytest.raises(AttributeError):
            folder.record_config({"b": 2})
    folder.record_config({"a": 1})
    assert read_run(tmp_path).hparams == {"a": 1}


def test_hparams_of_format_1_are_replaced(tmp_path):
    run = shutil.copytree(Path(__file__).parents[2] / "stored" / "format-1", tmp_path / "run")
    RunFolder(run).record_config({"other": 1})
    assert read_run(run).hparams == {"other": 1}
