"""No command passes on the control characters, or the passwords, that it finds in files."""

import io
import json
import os
import sys

import numpy as np
import pytest

from checkpointing import CheckpointManager
from summaries import SummaryWriter
from trainers.cli import main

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
