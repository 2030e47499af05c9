"""Checkpoints behind an fsspec URL. Uploading the manifest, last of all, commits one.

An object store has no lock that dies with its process, and a job that was killed must be able to
resume elsewhere at once. So the newest job wins: it writes its name into `.owner`, and every job
reads that before it changes anything. On one machine, a local lock refuses the second job instead.
"""

import contextlib
import hashlib
import os
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from checkpointing.errors import LockedError
from checkpointing.format import manifest
from checkpointing.stores import disk
from checkpointing.stores.base import POINTER, Store, folder_name, step_of

# A failed request is repeated after each of these pauses, unless it has failed for this long.
_PAUSES = (0.5, 1, 2, 4, 8)
_PATIENCE_SECS = 60
_TRANSFERS = 4
_OWNER = ".owner"
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}


class RemoteStore(Store):
    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/")
        self._fs, root = _connect(url)
        self._root = root.rstrip("/")
        self._downloads: tempfile.TemporaryDirectory[str] | None = None
        self._version = ""

    def __str__(self) -> str:
        return self._url

    def names(self) -> list[str]:
        return list(self._list())

    def steps(self) -> list[int]:
        return self._committed(self._list())

    def read(self, name: str) -> bytes:
        return self._retry(self._fs.cat_file, self._path(name))

    def fetch(self, folder: str, files: Iterable[str], version: str = "") -> Path:
        if self._downloads and version and version == self._version:
            return Path(self._downloads.name)
        self._drop_downloads()
        self._downloads = tempfile.TemporaryDirectory(prefix="stepkeeper-")
        local = Path(self._downloads.name)

        def download(name: str) -> None:
            self._retry(self._fs.get_file, self._path(folder, name), str(local / name))

        _in_parallel(download, files)
        self._version = version
        return local

    def acquire(self) -> None:
        digest = hashlib.sha256(f"{os.getuid()} {self}".encode()).hexdigest()[:16]
        folder = Path(tempfile.gettempdir(), f"stepkeeper-lock-{digest}")
        folder.mkdir(exist_ok=True)
        self._lock = disk.Lock(folder, str(self))
        self._owner = f"{disk.this_process()}\n{uuid.uuid4()}\n".encode()
        try:
            self._make_folder("")
            self._retry(self._fs.pipe_file, self._path(_OWNER), self._owner)
            listing = self._list()
            for step in {step_of(name) for name in listing} - set(self._committed(listing)):
                if step is not None:
                    self._remove(step, filter(manifest.is_ours, listing[folder_name(step)]))
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        self._drop_downloads()
        self._lock.release()

    @contextlib.contextmanager
    def committing(self, step: int) -> Iterator[Path]:
        self._drop_downloads()
        folder = folder_name(step)
        with tempfile.TemporaryDirectory(prefix="stepkeeper-") as local:
            yield Path(local)

            def upload(name: str) -> None:
                self._check_owner()
                self._retry(self._fs.put_file, str(Path(local, name)), self._path(folder, name))

            self._make_folder(folder)
            _in_parallel(upload, set(os.listdir(local)) - {manifest.NAME})
            upload(manifest.NAME)

    def delete(self, step: int) -> None:
        self._check_owner()
        self._remove(step, filter(manifest.is_ours, self._list().get(folder_name(step), [])))

    def move(self, step: int, name: str) -> None:
        self._check_owner()
        folder = folder_name(step)
        files = list(filter(manifest.is_ours, self._list().get(folder, [])))
        self._make_folder(name)
        for file in files:
            self._retry(self._fs.cp_file, self._path(folder, file), self._path(name, file))
        self._remove(step, files)

    def write(self, name: str, data: bytes, *, durable: bool) -> None:
        self._check_owner()
        self._retry(self._fs.pipe_file, self._path(name), data)

    def _path(self, *names: str) -> str:
        return "/".join(filter(None, (self._root, *names)))

    def _list(self) -> dict[str, list[str]]:
        """Each name at the top, with the files below it."""
        listing: dict[str, list[str]] = {}
        with contextlib.suppress(FileNotFoundError):
            for path in self._retry(self._fs.find, self._root):
                if path.startswith(self._root + "/"):
                    name, _, rest = path.removeprefix(self._root + "/").partition("/")
                    listing.setdefault(name, []).append(rest)
        return listing

    def _committed(self, listing: dict[str, list[str]]) -> list[int]:
        folders = {step: name for name in listing if (step := step_of(name)) is not None}
        steps = {step for step, name in folders.items() if manifest.NAME in listing[name]}
        if len(steps) < len(folders) and POINTER in listing:
            # The pointer names only what was committed. If that has no manifest now, it is
            # damaged, and no leftover to be cleared.
            named = self.read(POINTER)
            steps.update(step for step, name in folders.items() if f'"{name}/'.encode() in named)
        return sorted(steps)

    def _remove(self, step: int, files: Iterable[str]) -> None:
        for name in sorted(files, key=lambda name: name != manifest.NAME):
            with contextlib.suppress(FileNotFoundError):
                self._retry(self._fs.rm_file, self._path(folder_name(step), name))

    def _make_folder(self, name: str) -> None:
        # Object stores, fsspec's asynchronous ones, have no folders and would make a bucket.
        if not self._fs.async_impl:
            self._retry(lambda: self._fs.makedirs(self._path(name), exist_ok=True))

    def _check_owner(self) -> None:
        owner = self.read(_OWNER)
        if owner != self._owner:
            who = owner.decode(errors="replace").partition("\n")[0]
            raise LockedError(
                f"{self} was taken over by {who}, so this job may no longer save there. "
                "Give each job a prefix of its own."
            )

    def _drop_downloads(self) -> None:
        if self._downloads:
            self._downloads.cleanup()
        self._downloads, self._version = None, ""

    def _retry(self, request: Callable[..., Any], *args: Any) -> Any:
        pauses, deadline = iter(_PAUSES), None
        while True:
            try:
                return request(*args)
            except (FileNotFoundError, PermissionError):
                raise
            except Exception as error:  # each client has errors of its own
                deadline = deadline or time.monotonic() + _PATIENCE_SECS
                pause = next(pauses, None)
                if pause is None or time.monotonic() + pause > deadline:
                    raise OSError(f"Requests to {self} keep failing: {error}") from error
                time.sleep(pause)


def _in_parallel(transfer: Callable[[str], None], names: Iterable[str]) -> None:
    with ThreadPoolExecutor(_TRANSFERS) as pool:
        list(pool.map(transfer, names))


def _connect(url: str) -> tuple[Any, str]:
    protocol = url.partition("://")[0]
    try:
        import fsspec

        # Other processes change the store, so no listing may come from a cache.
        return fsspec.core.url_to_fs(url, use_listings_cache=False)
    except ImportError as error:
        extra = _EXTRAS.get(protocol)
        remedy = f"install Stepkeeper's `{extra}` extra" if extra else f"install fsspec ({error})"
        raise ImportError(f"{url} needs support for {protocol}:// URLs: {remedy}") from error
