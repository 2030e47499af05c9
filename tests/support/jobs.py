"""Real processes that train."""

import contextlib
import multiprocessing
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from summaries import read_run

ROOT = Path(__file__).parents[2]
STEPKEEPER = [str(Path(sys.executable).with_name("stepkeeper"))]
PATIENCE_SECS = 120
ISOLATED = shlex.split("""unshare --map-root-user --net sh -c 'ip link set lo up && exec "$@"' -""")

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["trainers.testing", "pytest"])


def stepkeeper(*args, **options):
    """Runs the command to its end."""
    command = [*STEPKEEPER, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


@contextlib.contextmanager
def started(command, **options):
    """A process that does not outlive the block."""
    with subprocess.Popen(list(map(str, command)), text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def forked(function, *args):
    """Runs a module's function in a process that has TensorFlow imported, and not yet started."""
    process = processes.Process(target=function, args=args)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def run_forked(function, *args):
    with forked(function, *args) as process:
        assert exit_code(process) == 0


def run_isolated(function, argument):
    """Runs a module's function on a string, in a network that has only loopback."""
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("cannot make a loopback-only network namespace here")
    program = f"import {function.__module__} as test; test.{function.__name__}({str(argument)!r})"
    command = [*ISOLATED, sys.executable, "-c", program]
    with started(command, cwd=ROOT, start_new_session=True) as process:
        try:
            assert process.wait(3 * PATIENCE_SECS) == 0
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def exit_code(process):
    process.join(PATIENCE_SECS)
    return process.exitcode


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECS
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.02)


def logged_step(logdir):
    """The last step of the training loss that a reader can see."""
    with contextlib.suppress(FileNotFoundError, KeyError):
        return read_run(os.path.join(logdir, "train")).scalars("loss").steps[-1]
    return 0
