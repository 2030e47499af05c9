"""Fetches public data sets into the user's cache. Only `fetch` touches the network."""

import gzip
import hashlib
import os
import shutil
import sys
import zipfile
import zlib
from pathlib import Path

import filelock
import pooch
import requests

from trainers.datasets.registry import REGISTRY, Download

_REMEDY = "try again, or fetch the data yourself and pass --data."


def cache() -> Path:
    """Returns the folder that downloads go to."""
    root = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (root if root.is_absolute() else Path.home() / ".cache") / "stepkeeper"


def fetch(name: str) -> Path:
    """Returns the path that the reader of data set `name` takes, downloading it if need be."""
    if name not in REGISTRY:
        raise ValueError(f"There is no download named {name!r}; use one of {', '.join(REGISTRY)}.")
    wanted, folder = REGISTRY[name], cache() / name
    paths = [folder / Path(file).name for file in wanted.members or wanted.sha256]
    if not all(map(Path.is_file, paths)):
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with _lock(folder.with_name(f".{name}.lock")):
                if not all(map(Path.is_file, paths)):  # Unless the process we waited for did it.
                    _download(wanted, folder, {path.name for path in paths})
        except OSError as error:
            if error.errno is None:  # It is ours, and has its remedy.
                raise
            raise OSError(
                f"Cannot write to {folder.parent} ({error.strerror}); "
                "make room, or set XDG_CACHE_HOME to another folder."
            ) from error
    return folder / wanted.entry


def _lock(path: Path) -> filelock.AcquireReturnProxy:
    lock = filelock.FileLock(path)
    try:
        return lock.acquire(blocking=False)
    except filelock.Timeout:
        print("Waiting for another process's download.", file=sys.stderr)
        return lock.acquire()


def _download(wanted: Download, folder: Path, names: set[str]) -> None:
    """Gathers the files in a folder aside, and renames it once all have passed their checksums."""
    staging = folder.with_name(f".{folder.name}.partial")
    if folder.exists() and not staging.exists():  # Someone removed a file: keep the others.
        folder.rename(staging)
    for name, sha256 in wanted.sha256.items():
        if _checksum(staging / name) != sha256:
            _retrieve(wanted.url + name, staging / name, sha256)
        for member in wanted.members:
            with zipfile.ZipFile(staging / name) as archive:
                Path(archive.extract(member, staging)).replace(staging / Path(member).name)
    for path in list(staging.iterdir()):
        if path.name not in names:  # An archive, or what a killed transfer left.
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    shutil.rmtree(folder, ignore_errors=True)
    staging.rename(folder)


def _retrieve(url: str, path: Path, sha256: str) -> None:
    path.unlink(missing_ok=True)
    pooch.get_logger().setLevel("WARNING")
    try:
        # pooch would check the compressed bytes, and ours are checksums of the content.
        pooch.retrieve(url, None, path.name, path.parent, progressbar=True)
    except requests.RequestException as error:
        raise OSError(f"Cannot download {url} ({error}); {_REMEDY}") from error
    if _checksum(path) != sha256:
        path.unlink()
        raise OSError(f"{url} failed its checksum and was discarded; {_REMEDY}")


def _checksum(path: Path) -> str | None:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except (EOFError, FileNotFoundError, gzip.BadGzipFile, zlib.error):
        return None
