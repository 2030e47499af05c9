"""Every test swaps the registry for one on loopback, so no public address is contacted."""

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
from trainers.datasets.registry import REGISTRY, Download

BIG = random.Random(0).randbytes(50_000)


def sha256(content):
    return hashlib.sha256(content).hexdigest()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, self.path[1:]
        server.requests.append(name)
        if name not in server.files:
            return self.send_error(404)
        body = server.files[name]
        self.send_response(200)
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
        server.requests, server.cut = [], None
        server.started, server.proceed = threading.Event(), threading.Event()
        server.proceed.set()
        server.url = f"http://127.0.0.1:{server.server_port}/"
        toy = Download(server.url, {"small.gz": sha256(b"small"), "big.bin": sha256(BIG)})
        monkeypatch.setattr(download, "REGISTRY", {"toy": toy})
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        monkeypatch.setenv("no_proxy", "*")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.proceed.set()
        server.shutdown()


def fetch_in_another_process():
    code = (
        "from trainers.datasets import download; "
        "from trainers.datasets.registry import Download; "
        f"download.REGISTRY = {download.REGISTRY!r}; print(download.fetch('toy'))"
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
    assert "50.0k/50.0k" in err


def test_a_cut_transfer_publishes_nothing_and_is_taken_up_again(server, refusal):
    server.cut = "big.bin"
    assert "1000 bytes read, 49000 more expected" in refusal(download.fetch, "toy")
    assert not (download.cache() / "toy").exists()
    server.cut = None
    assert (download.fetch("toy") / "big.bin").read_bytes() == BIG
    assert server.requests[2:] == ["big.bin"]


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
    assert server.requests[2:] == ["small.gz"]
    (folder / "small.gz").unlink()
    (folder / "big.bin").write_bytes(BIG[::-1])
    assert (download.fetch("toy") / "big.bin").read_bytes() == BIG


def test_only_the_listed_members_leave_an_archive(server):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("set/wanted.txt", "wanted")
        archive.writestr("set/other.txt", "other")
    server.files["set.zip"] = content.getvalue()
    sums = {"set.zip": sha256(content.getvalue())}
    download.REGISTRY["zip"] = Download(server.url, sums, ("set/wanted.txt",), entry="wanted.txt")
    path = download.fetch("zip")
    assert path.read_text() == "wanted"
    assert list(path.parent.iterdir()) == [path]


def test_failures_name_their_cause(server, refusal, write, monkeypatch):
    assert "use one of toy" in refusal(download.fetch, "imagenet")
    del server.files["big.bin"]
    assert f"{server.url}big.bin (404" in refusal(download.fetch, "toy")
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
    assert {path.name for path in (download.cache() / "toy").iterdir()} == set(server.files)
    assert len(server.requests) == 2 + killed


@pytest.mark.parametrize(
    ("name", "folder"),
    [("mnist", "mnist"), ("ptb", "ptb"), ("colors", "colorbot"), ("wine", "regression")],
)
def test_the_real_files_pass_their_checksums(server, real_data, name, folder):
    sums = REGISTRY[name].sha256
    server.files = {file: (real_data / folder / file).read_bytes() for file in sums}
    download.REGISTRY[name] = Download(server.url, sums)
    assert {path.name for path in download.fetch(name).iterdir()} == set(sums)
