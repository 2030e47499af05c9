"""The real TensorBoard server on loopback, with either of its two loaders."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

PATIENCE_SECS = 90
_PLUGINS = ("scalars", "histograms", "images", "audio", "text", "pr_curves", "mesh")

# TensorBoard works without TensorFlow, and then starts several seconds sooner.
_WITHOUT_TENSORFLOW = (
    "import sys; sys.modules['tensorflow'] = None; "
    "from tensorboard.main import run_main; run_main()"
)


class TensorBoard:
    """What a running server shows. Runs are named relative to its logdir, as "." or "a/train"."""

    def __init__(self, url):
        self.url = url
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def fetch(self, route, **query):
        url = f"{self.url}/{route}?{urllib.parse.urlencode(query)}"
        with self._opener.open(url, timeout=PATIENCE_SECS) as response:
            return response.read()

    def get(self, plugin, route, **query):
        """Returns a plugin's JSON answer, or None if the server has no such run or tag yet."""
        try:
            return json.loads(self.fetch(f"data/plugin/{plugin}/{route}", **query))
        except urllib.error.HTTPError as error:
            error.close()
            if error.code in (400, 404):
                return None
            raise

    def tags(self, run, plugin="scalars"):
        return sorted((self.get(plugin, "tags") or {}).get(run, ()))

    def scalars(self, run, tag):
        """Returns the (step, value) points of a curve."""
        points = self.get("scalars", "scalars", run=run, tag=tag) or []
        return [(step, float(value)) for _, step, value in points]

    def curves(self, run):
        """Returns each scalar tag that has points, with them."""
        return {tag: points for tag in self.tags(run) if (points := self.scalars(run, tag))}

    def steps(self, run, tag, plugin):
        """Returns the steps shown for a tag of the histograms, images, audio or text plugin."""
        points = self.get(plugin, plugin, run=run, tag=tag) or []
        return [point["step"] if isinstance(point, dict) else point[1] for point in points]

    def runs(self):
        return sorted(json.loads(self.fetch("data/runs")))

    def hparams(self):
        """Returns the settings and the metrics in each row of the HParams tab."""
        request = json.dumps({"sliceSize": 99, "allowedStatuses": ["STATUS_UNKNOWN"]})
        answer = self.get("hparams", "session_groups", request=request) or {}
        return {
            row["name"]: (
                row["hparams"],
                {metric["name"]["tag"]: metric["value"] for metric in row["metricValues"]},
            )
            for row in answer.get("sessionGroups", ())
        }

    def wait_for(self, ask, expected):
        """Calls `ask()` until it returns `expected`, since the server loads in the background."""
        deadline = time.monotonic() + PATIENCE_SECS
        while (shown := ask()) != expected and time.monotonic() < deadline:
            time.sleep(0.1)
        assert shown == expected, f"TensorBoard shows {shown}, not {expected}"

    def wait_for_scalars(self, run, tag, expected):
        self.wait_for(lambda: self.scalars(run, tag), list(expected))


@contextlib.contextmanager
def serve(logdir, *, load_fast, tensorflow=False):
    """Runs TensorBoard on `logdir`, without sampling, and reloading every second.

    `load_fast` picks the Rust loader or the Python one. With `tensorflow`, the server imports
    it, as it does for most users, and the Python loader reads records through it.
    """
    program = ["-m", "tensorboard.main"] if tensorflow else ["-c", _WITHOUT_TENSORFLOW]
    flags = {
        "logdir": logdir,
        "host": "127.0.0.1",
        "port": 0,
        "load_fast": str(load_fast).lower(),
        "reload_interval": 1,
        "samples_per_plugin": ",".join(f"{plugin}=1000000" for plugin in _PLUGINS),
    }
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "output")
        with output.open("wb") as file:
            server = subprocess.Popen(
                [sys.executable, *program, *(f"--{name}={value}" for name, value in flags.items())],
                stdout=file,
                stderr=file,
                cwd=scratch,
                env={**os.environ, "TMPDIR": scratch},
                start_new_session=True,
            )
        try:
            yield TensorBoard(_announced_url(server, output))
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)  # the Rust loader is a child of the server
            server.wait()


def _announced_url(server, output):
    deadline = time.monotonic() + PATIENCE_SECS
    while server.poll() is None and time.monotonic() < deadline:
        if found := re.search(r" at (http://127\.0\.0\.1:\d+)/", output.read_text()):
            return found[1]
        time.sleep(0.05)
    raise AssertionError(f"TensorBoard did not start:\n{output.read_text()}")
