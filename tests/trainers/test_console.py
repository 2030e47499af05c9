"""The lines that a run prints."""

import contextlib
import os
import pty
import re
import sys

import pytest

from tests.support.toy import toy
from trainers import Run


@pytest.mark.parametrize("evaluates", [True, False])
def test_a_trainers_last_line_has_the_training_loss(evaluates, capsys):
    report = toy(quiet=False, **{} if evaluates else {"evaluate": None}).train(epochs=1)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"step 5 (epoch 1)  train: loss {report.train['loss']:.5g}")
    assert ("eval: loss" in line) == evaluates


@pytest.mark.parametrize(
    ("scores", "expected"),
    [({}, "step 2  train: loss 2"), ({"a": 7}, "step 2 (epoch 1)  train: loss 2  eval: a 7")],
)
def test_a_loop_says_its_last_results_once(scores, expected, capsys):
    with Run(None, {}) as run:
        for _ in run.epochs(1):
            for number in run.batches([1, 3]):
                run.log(loss=number)
            run.log_eval(scores)
    assert capsys.readouterr().err.splitlines() == [expected]


@pytest.mark.parametrize(("width", "has_bar"), [(40, False), (70, False), (80, True)])
def test_a_narrow_terminal_loses_the_bar_and_no_metric(width, has_bar, monkeypatch):
    screen, device = pty.openpty()
    results = {f"metric_{name}": 0.12345 for name in "abc"}
    with open(device, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        patch.setenv("COLUMNS", str(width))
        patch.setenv("TERM", "xterm")
        with Run(None, {}) as run:
            for _ in run.steps(2):
                run.log(results)
    shown = b""
    with open(screen, "rb") as _, contextlib.suppress(OSError):
        while part := os.read(screen, 4096):
            shown += part
    line = re.sub(r"\x1b\[.*?[a-zA-Z]", "", shown.decode()).partition("step 2")[0]
    assert bool(re.search("━ +step 1/2", line)) == has_bar
    assert all(f"{name} 0.12345" in " ".join(line.split()) for name in results)
