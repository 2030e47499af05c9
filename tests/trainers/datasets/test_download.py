"""Every test swaps the list of homes for one on loopback, so no public address is contacted."""

import gzip
import hashlib
import http.server
import io
import random
import subprocess
import sys
import threading
import zipfile

import pytest

from trainers.datasets import download
from trainers.datasets.homes import HOMES, Home

BIG = random.Random(0).randbytes(50_000)


def sha256(content):
    return hashlib.sha256(content).hexdigest()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, name, wanted = self.server, self.path[1:], self.headers["Range"]
        server.requests.append((name, wanted))
        if name not in server.files:
            return self.send_error(404)
        start = int(wanted[len("bytes=") : -1]) if wanted and server.ranges else 0
        if not (body := server.files[name][start:]):
            return self.send_error(416)
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:1000])
        if name == "big.bin":
            server.started.set()
            server.proceed.wait(60)
        if name != server.cut:
            self.wfile.write(body[1000:])

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = {"small.gz": gzip.compress(b"small"), "big.bin": BIG}
        server.requests, server.ranges, server.cut = [], True, None
        server.started, server.proceed = threading.Event(), threading.Event()
        server.proceed.set()
        server.url = f"http://127.0.0.1:{server.server_port}/"
        home = Home(server.url, {"small.gz": sha256(b"small"), "big.bin": sha256(BIG)})
        monkeypatch.setattr(download, "HOMES", {"toy": home})
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        monkeypatch.setenv("no_proxy", "*")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.proceed.set()
        server.shutdown()


def fetch_in_another_process():
    code = (
        "from trainers.datasets import download; from trainers.datasets.homes import Home; "
        f"download.HOMES = {download.HOMES!r}; print(download.fetch('toy'))"
    )
    pipe = subprocess.PIPE
    return subprocess.Popen([sys.executable, "-c", code], stdout=pipe, stderr=pipe, text=True)


def test_a_data_set_is_fetched_once_with_progress_on_stderr(server, tmp_path, capsys):
    folder = download.fetch("toy")
    assert folder == download.fetch("toy") == tmp_path / "stepkeeper" / "toy"
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == server.files
    assert len(server.requests) == 2
    out, err = capsys.readouterr()
    assert not out
    assert "50.0/50.0 kB" in err


@pytest.mark.parametrize("ranges", [True, False])
def test_a_cut_transfer_publishes_nothing_and_is_taken_up_again(server, refusal, ranges):
    server.cut, server.ranges = "big.bin", ranges
    assert "cut at 1,000 of 50,000 bytes" in refusal(download.fetch, "toy")
    assert not (download.cache() / "toy").exists()
    server.cut = None
    assert (download.fetch("toy") / "big.bin").read_bytes() == BIG
    assert server.requests[2:] == [("big.bin", "bytes=1000-")]


@pytest.mark.parametrize("name", ["small.gz", "big.bin"])
def test_wrong_content_is_discarded(server, refusal, name):
    good, server.files[name] = server.files[name], b"<html>Sign in</html>"
    assert f"{server.url}{name} failed its checksum" in refusal(download.fetch, "toy")
    assert not (download.cache() / "toy").exists()
    server.files[name] = good
    assert (download.fetch("toy") / name).read_bytes() == good


def test_only_what_is_missing_or_damaged_is_fetched_again(server):
    folder = download.fetch("toy")
    (folder / "small.gz").unlink()
    download.fetch("toy")
    assert server.requests[2:] == [("small.gz", None)]
    (folder / "small.gz").unlink()
    (folder / "big.bin").write_bytes(BIG[::-1])
    assert (download.fetch("toy") / "big.bin").read_bytes() == BIG


def test_only_the_listed_members_leave_an_archive(server):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("set/wanted.txt", "wanted")
        archive.writestr("set/other.txt", "other")
    server.files["set.zip"] = content.getvalue()
    sums = {"set.zip": sha256(content.getvalue())}
    download.HOMES["zip"] = Home(server.url, sums, ("set/wanted.txt",), entry="wanted.txt")
    path = download.fetch("zip")
    assert path.read_text() == "wanted"
    assert list(path.parent.iterdir()) == [path]


def test_failures_name_their_cause(server, refusal, write, monkeypatch):
    assert "use one of toy" in refusal(download.fetch, "imagenet")
    del server.files["big.bin"]
    assert f"{server.url}big.bin (HTTP Error 404" in refusal(download.fetch, "toy")
    monkeypatch.setenv("XDG_CACHE_HOME", str(write("a file")))
    assert "set XDG_CACHE_HOME" in refusal(download.fetch, "toy")


@pytest.mark.parametrize("killed", [False, True])
def test_a_second_process_waits_for_the_first_or_takes_over(server, killed):
    server.proceed.clear()
    with fetch_in_another_process() as first:
        assert server.started.wait(60)
        with fetch_in_another_process() as second:
            assert "Waiting for another process" in second.stderr.readline()
            assert not (download.cache() / "toy").exists()
            if killed:
                first.kill()
                first.wait()
            server.proceed.set()
            assert second.communicate()[0].strip() == str(download.cache() / "toy")
        first.communicate()
    assert (download.cache() / "toy" / "big.bin").read_bytes() == BIG
    assert len(server.requests) == 2 + killed


@pytest.mark.parametrize(
    ("name", "folder"),
    [("mnist", "mnist"), ("ptb", "ptb"), ("colors", "colorbot"), ("wine", "regression")],
)
def test_the_real_files_pass_their_checksums(server, real_data, name, folder):
    sums = HOMES[name].sha256
    server.files = {file: (real_data / folder / file).read_bytes() for file in sums}
    download.HOMES[name] = Home(server.url, sums)
    assert {path.name for path in download.fetch(name).iterdir()} == set(sums)
