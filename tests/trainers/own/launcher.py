"""Starts scripts as new processes, forked from one that has imported their framework already."""

import functools
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path
from types import SimpleNamespace

LOOPS = Path(__file__).parent / "loops"
IMPORTS = {
    "torch": ["torch", "torch._dynamo", "gymnasium", "tqdm"],
    "jax": ["jax", "optax", "flax.linen", "flax.nnx"],
    "tensorflow": ["tensorflow", "keras", "trainers.own.tensorflow_side"],
    "numpy": [],
}


@functools.cache
def _server(framework):
    command = [sys.executable, "-m", __name__, *IMPORTS[framework]]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, cwd=Path(__file__).parents[3], text=True, **pipes)


def launch(folder, text, *, stop=None, **options):
    """Runs a script in a folder. `stop` is a signal and the count of lines after which it comes.

    The script gets `OPTIONS` for its Run. The result has its `RESULT`, and what it has printed.
    """
    folder.mkdir(exist_ok=True)
    (folder / "script.py").write_text(text)
    (folder / "result.json").unlink(missing_ok=True)
    server = _server(next((name for name in IMPORTS if f"import {name}" in text), "numpy"))
    print(json.dumps([str(folder), stop, options]), file=server.stdin, flush=True)
    status, path = int(server.stdout.readline()), folder / "result.json"
    outcome = json.loads(path.read_text()) if path.exists() else {}
    return SimpleNamespace(status=status, said=(folder / "said.txt").read_text(), **outcome)


def _run(stop, options):
    lines = 0

    def trace(frame, event, _):
        nonlocal lines
        if frame.f_code.co_filename != "script.py" or os.getpid() != pid:
            return None
        if event == "line" and (lines or "with Run" in source[frame.f_lineno - 1]):
            lines += 1
            if stop and lines == stop[1]:
                time.sleep(0.1 * (lines % 3 > 0))  # Mostly, a save under way gets to the disk.
                os.killpg(0, stop[0])
        return trace

    pid, source = os.getpid(), Path("script.py").read_text().splitlines()
    sys.settrace(trace)
    names = runpy.run_path("script.py", {"OPTIONS": options}, "__main__")
    outcome = {"result": names.get("RESULT"), "lines": lines, "modules": list(sys.modules)}
    Path("result.json").write_text(json.dumps(outcome, default=lambda x: x.tolist()))


def _serve():
    for name in [*sys.argv[1:], "trainers.own.run"]:
        importlib.import_module(name)
    for line in sys.stdin:
        folder, stop, options = json.loads(line)
        if not (pid := os.fork()):
            os.setpgid(0, 0)
            os.chdir(folder)
            signal.alarm(120)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            said = os.open("said.txt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
            for stream in (1, 2):
                os.dup2(said, stream)
            try:
                _run(stop, options)
            except BaseException:
                traceback.print_exc()
            sys.stdout.flush()
            os._exit(0 if os.path.exists("result.json") else 1)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)


if __name__ == "__main__":
    _serve()
