"""A run folder can be shared: it holds no secret, and a link in it leads no write outside."""

import json

import pytest

from summaries.internal import mask_secrets
from tests.support.toy import toy
from trainers import TrainingError, fork
from trainers.run import journal


def test_a_key_in_the_config_is_written_nowhere_and_may_change(tmp_path, capsys):
    def config(key, tokens=8):
        return {"wandb": {"api_key": key}, "data": f"sftp://me:{key}@host/x", "max_tokens": tokens}

    toy(tmp_path / "run", config=config("SECRET1"), quiet=False).train(2)
    toy(tmp_path / "run", config=config("SECRET2"), quiet=False).train(4)
    with pytest.raises(TrainingError, match="max_tokens was 8 and is now 9") as caught:
        toy(tmp_path / "run", config=config("SECRET3", 9)).train(6)
    fork(tmp_path / "run", tmp_path / "fork")

    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert b"SECRET" not in b"".join([*written, f"{caught.value}{capsys.readouterr()}".encode()])
    assert json.loads((tmp_path / "fork/config.json").read_text())["wandb"] == {"api_key": "***"}


@pytest.mark.parametrize(
    "name", ["api_key", "apiKey", "HF_TOKEN", "db_password", "secret", "token"]
)
def test_these_names_are_secrets(name):
    assert mask_secrets({name: "abc"}) == {name: "***"}


def test_these_settings_are_not():
    settings = {"max_tokens": 8, "key_dim": 4, "pad_token": "<pad>", "sort_key": "length"}

    assert mask_secrets(settings) == settings


@pytest.mark.parametrize("name", ["train.log", journal.NAME])
def test_a_resume_does_not_write_through_a_link(name, tmp_path):
    toy(tmp_path / "run").train(2)
    (outside := tmp_path / "outside").write_text("mine")
    (tmp_path / "run" / name).unlink()
    (tmp_path / "run" / name).symlink_to(outside)

    assert toy(tmp_path / "run").train(4).step == 4
    assert outside.read_text() == "mine"
