"""No command passes on the control characters, or the passwords, that it finds in files."""

import io
import json
import os
import shutil
import sys

import numpy as np
import pytest

from checkpointing import Checkpoint, CheckpointManager
from checkpointing.format.manifest import Manifest
from summaries import SummaryWriter
from summaries.encoders import hparams
from tests.support.jobs import ROOT
from trainers.cli import main
from trainers.run.record import KEY, Record

NAME = "a\x1b]0;title\x07\x9b2J\r\u202e sftp://ada:hunter2@lab/z"


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for value, run in enumerate(["runs/a", "runs/b\x1b[2J"]):
        with CheckpointManager(
            f"{run}/checkpoints", {NAME.split()[0]: np.full(1, value)}
        ) as manager:
            manager.save(1, {NAME: 1.0})
        with SummaryWriter(run) as writer:
            writer.scalar(NAME, value, step=1)
            writer.hparams({NAME: NAME * (value + 1)})
    os.mkdir("runs/a/checkpoints/step-2.damaged\x1b[2J")
    (tmp_path / "runs/a/config.json").write_text(json.dumps({"model": NAME, "seed": 0}))


@pytest.mark.parametrize(
    "command",
    [
        "checkpoints list runs/a",
        "checkpoints show runs/a",
        "checkpoints verify runs/b\x1b[2J",
        "checkpoints diff runs/a runs/b\x1b[2J",
        "checkpoints export runs/b\x1b[2J --output w.npz",
        "checkpoints show runs/b\x1b[2J --step 5",
        "runs runs",
        "diff runs/a runs/b\x1b[2J",
        "export runs",
        "thin runs --output thin",
        "predict runs/a",
    ],
)
def test_names_are_spelled_out_and_passwords_masked(runs, capsys, command):
    main(command.split(" "))
    printed = "".join(capsys.readouterr())
    assert r"\x1b" in printed
    assert printed.replace("\n", "").isprintable()
    assert "hunter2" not in printed


def test_json_lines_mask_a_password_in_a_tag(runs, capsys):
    main(["export", "runs", "--format", "jsonl"])
    assert "sftp://ada:***@lab" in capsys.readouterr().out


@pytest.fixture
def old_runs(tmp_path, monkeypatch):
    """Two runs of format 2, which kept secrets in the config, the hparams and the manifests."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hparams, "mask_secrets", lambda config: config)
    for name in "ab":
        run = shutil.copytree(ROOT / "tests/stored/format-2", tmp_path / "runs" / name)
        key = f"hunter2{name}"
        config = {"size": name, "api_key": key, "secrets": {"lab": key}, "db": f"x://u:{key}@h"}
        (run / "config.json").write_text(json.dumps(config))
        with SummaryWriter(run) as writer:
            writer.hparams(config)
        for path in run.glob("checkpoints/*/manifest.json"):
            manifest = Manifest.parse(path.read_bytes(), "")
            other = f'config.api_key was "hunter2" and is now "{key}"; config.n was 1 and is now 2'
            edit = {"step": 5, "stage": None, "before": {}, "new": {}, "other": other}
            manifest.objects[KEY]["settings"]["config"] = config
            manifest.objects[KEY]["edits"] = [edit]
            if name == "a":
                manifest.objects["client"] = {"api_key": "hunter2"}
            path.write_bytes(manifest.to_bytes())


@pytest.mark.parametrize(
    ("command", "prints"),
    [
        ("runs runs", "size"),
        ("diff runs/a runs/b", 'config.size: "a" against "b"'),
        ("diff runs/a runs/b/train", 'size: "a" against absent'),
        ("export runs", "loss"),
        ("checkpoints show runs/a", '{"api_key": "***"}'),
    ],
)
def test_the_secrets_of_an_earlier_release_are_not_printed(old_runs, capsys, command, prints):
    main(command.split())
    printed = "".join(capsys.readouterr())
    assert prints in printed
    assert "hunter2" not in printed


def test_the_secrets_of_an_earlier_release_do_not_reach_a_fork(old_runs, tmp_path):
    assert main(["fork", "runs/b", "child"]) == 0
    written = [path for path in (tmp_path / "child").rglob("*") if path.is_file()]
    assert not [path for path in written if b"hunter2" in path.read_bytes()]
    (edit,) = Record.read(Checkpoint.open("child")).edits
    assert edit.other == "config.api_key changed; config.n changed"


def test_a_name_cannot_forge_a_row_of_a_table(tmp_path, capsys):
    np.savez(tmp_path / "a.npz", **{"a\nb": np.ones(1)})
    main(["checkpoints", "show", str(tmp_path / "a.npz")])
    assert r"a\nb" in capsys.readouterr().out


def test_a_table_keeps_its_own_styles_at_a_terminal(runs, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", terminal := Terminal())
    assert main(["runs", "runs"]) == 0
    assert "\x1b[1m" in terminal.getvalue()
    assert "\x1b[2J" not in terminal.getvalue()
    assert sys.stdout is terminal
