"""A part of `scripts/fault-campaign`, and its model of a disk."""

import re
import subprocess
import sys
import textwrap

import pytest

from tests.support.jobs import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the campaign reads /proc")


def python(*args):
    """The campaign forks, and hooks into file operations, so it gets a process of its own."""
    done = subprocess.run([sys.executable, *args], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def after_a_power_cut(folder, code):
    """What `code` prints, with `cut()` for the files that survive if nothing unsynced does."""
    start = f"""
        import os, pathlib
        from scripts.campaigns.disk import Disk
        root = pathlib.Path({str(folder.resolve())!r})
        disk = Disk(root, lambda operation: None)
        cut = lambda: dict(disk.images())["a power cut that keeps no new names"]
    """
    return python("-c", textwrap.dedent(start) + textwrap.dedent(code)).splitlines()


def test_a_power_cut_keeps_only_the_names_and_bytes_that_were_synced(tmp_path):
    code = """
        (root / "a").write_text("x")
        for path in (None, root, root / "a"):
            path and os.fsync(os.open(path, os.O_RDONLY))
            print(cut())
    """
    assert after_a_power_cut(tmp_path, code) == ["{}", "{'a': b''}", "{'a': b'x'}"]


def test_a_fork_that_has_returned_survives_a_power_cut(tmp_path):
    code = """
        import trainers
        trainers.fork("tests/stored/format-2", root / "forks" / "new")
        files = {k: v for k, v in dict(disk.images())["a kill"].items() if "/." not in k}
        kept = cut()
        print([name for name in files if kept.get(name, "lost") != files[name]])
        print(any("train/events" in name for name in files))
    """
    lost, has_curves = after_a_power_cut(tmp_path, code)
    assert (lost, has_curves) == ("['forks/new/checkpoints/checkpoint']", "True")  # a mere pointer


@pytest.mark.slow
@pytest.mark.parametrize("job", ["run", "fork", "fork-in-place", "rewind", "trainer", "fit"])
def test_a_restart_after_a_fault_equals_the_unbroken_job(job):
    report = python("-m", "scripts.campaigns.faults", "--every", "29", job)
    assert re.fullmatch(rf"{job}: 0 of [1-9]\d* restarts differ from the unbroken job.\n", report)
