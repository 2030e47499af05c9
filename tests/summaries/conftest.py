import subprocess
import sys
import textwrap

import pytest

from summaries import SummaryWriter


@pytest.fixture
def writer(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        yield writer


@pytest.fixture
def quick_timer(monkeypatch):
    """Spares a test the second that a writer waits before it writes what lingers."""
    monkeypatch.setattr("summaries.log.TICK_SECS", 0.02)


@pytest.fixture
def python(tmp_path):
    """Runs code in a new process, in which `logdir` and `SummaryWriter` are defined."""

    def run(code, logdir=tmp_path, status=0):
        start = f"import os, signal, sys\nfrom summaries import *\nlogdir = {str(logdir)!r}\n"
        command = [sys.executable, "-c", start + textwrap.dedent(code)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=200)
        assert result.returncode == status, result.stderr
        return result

    return run
