"""Starts a script on several ranks, in a network that has only loopback."""

import functools
import importlib
import itertools
import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.jobs import ISOLATED, PATIENCE_SECS, ROOT


def isolated(*command):
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("cannot make a loopback-only network namespace here")
    return [*ISOLATED, "env", "GLOO_SOCKET_IFNAME=lo", "OMP_NUM_THREADS=1", *command]


@functools.cache
def _server():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(isolated(sys.executable, "-m", __name__), cwd=ROOT, text=True, **pipes)


def launch(folder, text, size, *, at=None, **options):
    """Runs a script to its end on all ranks, and returns what became of each.

    `at` is a rank, a part of a line, a count and a statement. That rank executes the statement when
    it comes to the line so often. The script gets `OPTIONS` for its Run, and may leave a `RESULT`.
    """
    folder.mkdir(exist_ok=True)
    (folder / "script.py").write_text(text)
    print(json.dumps([str(folder), size, at, options]), file=_server().stdin, flush=True)
    ranks = []
    for rank, status in enumerate(json.loads(_server().stdout.readline())):
        said, path = (folder / f"said{rank}.txt").read_text(), folder / f"result{rank}.json"
        outcome = json.loads(path.read_text()) if status == 0 else {}
        ranks.append(SimpleNamespace(status=status, said=said, **outcome))
    return ranks


def _run(rank, at, options):
    pid, source, visits = os.getpid(), Path("script.py").read_text().splitlines(), 0

    def trace(frame, event, _):
        nonlocal visits
        if frame.f_code.co_filename != "script.py" or os.getpid() != pid:
            return None
        if event == "line" and at[1] in source[frame.f_lineno - 1]:
            visits += 1
            if visits == at[2]:
                exec(at[3], frame.f_globals | {"os": os, "signal": signal})
        return trace

    if at and at[0] == rank:
        sys.settrace(trace)
    names = runpy.run_path("script.py", {"OPTIONS": options}, "__main__")
    outcome = {"result": names.get("RESULT"), "modules": list(sys.modules)}
    Path(f"result{rank}.json").write_text(json.dumps(outcome, default=lambda x: x.tolist()))


def _start(folder, rank, size, port, at, options):
    if pid := os.fork():
        return pid
    status = 1
    try:
        os.setpgid(0, 0)
        os.chdir(folder)
        signal.alarm(2 * PATIENCE_SECS)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        said = os.open(f"said{rank}.txt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        for stream in (1, 2):
            os.dup2(said, stream)
        place = {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        os.environ.update({name: str(value) for name, value in place.items()})
        _run(rank, at, options)
        status = 0
    except SystemExit as error:
        status = error.code
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(status)


def _serve():
    for name in ["torch", "torch._dynamo", "trainers.own.run"]:
        importlib.import_module(name)
    for port, line in zip(itertools.count(2000), sys.stdin):
        folder, size, at, options = json.loads(line)
        pids = [_start(folder, rank, size, port, at, options) for rank in range(size)]
        print([os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids], flush=True)


if __name__ == "__main__":
    _serve()
