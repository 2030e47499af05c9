"""Fetches public data sets into the user's cache. Only `fetch` touches the network."""

import gzip
import hashlib
import http
import http.client
import os
import shutil
import urllib.error
import urllib.request
import zipfile
import zlib
from pathlib import Path

import filelock
import rich.console
import rich.progress

from trainers.datasets.homes import HOMES, Home

_TIMEOUT_SECS = 60


def cache() -> Path:
    """Returns the folder that downloads go to."""
    root = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (root if root.is_absolute() else Path.home() / ".cache") / "stepkeeper"


def fetch(name: str) -> Path:
    """Returns the path that the reader of data set `name` takes, downloading it if need be.

    Files gather in a folder aside, which one rename publishes when all have passed their
    checksums. A transfer that was cut goes on where it stopped.
    """
    if name not in HOMES:
        raise ValueError(f"There is no download named {name!r}; use one of {', '.join(HOMES)}.")
    home, folder = HOMES[name], cache() / name
    if not _complete(folder, home):
        staging = folder.with_name(f".{name}.partial")
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with _lock(folder.with_name(f".{name}.lock")):
                if not _complete(folder, home):  # Unless the process we waited for has done it.
                    _download(home, staging, folder)
        except OSError as error:
            if error.errno is None:  # It is ours, and has its remedy.
                raise
            raise OSError(
                f"Cannot write to {folder.parent} ({error.strerror}); "
                "make room, or set XDG_CACHE_HOME to another folder."
            ) from error
    return folder / home.entry


def _names(home: Home) -> list[str]:
    return [Path(name).name for name in home.members or home.sha256]


def _complete(folder: Path, home: Home) -> bool:
    return all((folder / name).is_file() for name in _names(home))


def _lock(path: Path) -> filelock.AcquireReturnProxy:
    lock = filelock.FileLock(path)
    try:
        return lock.acquire(blocking=False)
    except filelock.Timeout:
        rich.console.Console(stderr=True).print("Waiting for another process's download.")
        return lock.acquire()


def _download(home: Home, staging: Path, folder: Path) -> None:
    if folder.exists() and not staging.exists():  # Someone removed a file: keep the others.
        folder.rename(staging)
    staging.mkdir(exist_ok=True)
    for name, sha256 in home.sha256.items():
        url, path = home.url + name, staging / name
        if path.exists() and _checksum(path) == sha256:
            continue
        _transfer(url, path)
        if _checksum(path) != sha256:
            path.unlink()
            raise OSError(
                f"{url} failed its checksum and was discarded; "
                "try again, or fetch the data yourself and pass --data."
            )
    if home.members:
        for name in home.sha256:
            _unpack(staging / name, home.members)
    for name in _names(home):
        with (staging / name).open("r+b") as file:
            os.fsync(file.fileno())
    shutil.rmtree(folder, ignore_errors=True)
    staging.rename(folder)


def _checksum(path: Path) -> str | None:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except (EOFError, gzip.BadGzipFile, zlib.error):
        return None


def _transfer(url: str, path: Path) -> None:
    """Appends what `path` lacks, or starts over if the server sends only whole files."""
    held = path.stat().st_size if path.exists() else 0
    request = urllib.request.Request(url, headers={"Range": f"bytes={held}-"} if held else {})
    try:
        response = urllib.request.urlopen(request, timeout=_TIMEOUT_SECS)
    except urllib.error.HTTPError as error:
        error.close()
        if held and error.code == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            path.unlink()  # What is here is whole, but wrong.
            return _transfer(url, path)
        raise _failure(url, error) from error
    except (OSError, http.client.HTTPException) as error:
        raise _failure(url, getattr(error, "reason", error)) from error

    if response.status != http.HTTPStatus.PARTIAL_CONTENT:
        held = 0
    total = None if response.length is None else held + response.length
    with response, path.open("ab" if held else "wb") as file, _progress() as progress:
        task = progress.add_task(path.name, total=total, completed=held)
        while True:
            try:
                chunk = response.read1(1 << 20)
            except (OSError, http.client.HTTPException) as error:
                raise _failure(url, error) from error
            if not chunk:
                break
            progress.advance(task, file.write(chunk))
        if total not in (None, file.tell()):
            raise _failure(url, f"the transfer was cut at {file.tell():,} of {total:,} bytes")


def _failure(url: str, cause: object) -> OSError:
    cause = " ".join(str(cause).split())
    return OSError(
        f"Cannot download {url} ({cause}); try again, or fetch the data yourself and pass --data."
    )


def _progress() -> rich.progress.Progress:
    return rich.progress.Progress(
        "{task.description}",
        rich.progress.BarColumn(),
        rich.progress.DownloadColumn(),
        rich.progress.TransferSpeedColumn(),
        rich.progress.TimeRemainingColumn(),
        console=rich.console.Console(stderr=True),
        redirect_stdout=False,
    )


def _unpack(path: Path, members: tuple[str, ...]) -> None:
    with zipfile.ZipFile(path) as archive:
        for member in members:
            target = path.with_name(Path(member).name)
            with archive.open(member) as source, target.open("wb") as file:
                shutil.copyfileobj(source, file)
    path.unlink()
