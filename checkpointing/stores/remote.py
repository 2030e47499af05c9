"""Checkpoints behind an fsspec URL. Uploading the manifest, last of all, commits one."""

import contextlib
import copy
import os
import tempfile
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from checkpointing.errors import LockedError
from checkpointing.format import manifest
from checkpointing.stores.base import POINTER, Draft, Store, folder_name, step_of
from checkpointing.stores.locks import OWNER, Claim

# A failed request is repeated after each of these pauses, unless it has failed for this long.
_PAUSES = (0.5, 1, 2, 4, 8)
_PATIENCE_SECS = 60
_REQUEST_BYTES = 32 << 20
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}


class RemoteStore(Store):
    is_local = False
    _threads = 8

    def __init__(self, url: str) -> None:
        self.address = url.rstrip("/")
        self._fs, root = _connect(url)
        self._root = root.rstrip("/")
        # The clients of object stores are asynchronous. Others, such as SFTP's, have one channel.
        self._is_bucket = self._fs.async_impl
        self._turn = contextlib.nullcontext() if self._is_bucket else threading.Lock()

    def below(self, name: str) -> "RemoteStore":
        inner = copy.copy(self)
        inner.address, inner._root = f"{self}/{name}", self._path(name)
        return inner

    def __str__(self) -> str:
        return self.address

    def names(self) -> list[str]:
        return list(self._list())

    def steps(self) -> list[int]:
        return self._committed(self._list())

    def read(self, name: str) -> bytes:
        return self._retry(self._fs.cat_file, self._path(name))

    def read_into(self, name: str, offset: int, buffer: np.ndarray) -> None:
        for start in range(0, len(buffer), _REQUEST_BYTES):
            piece, at = buffer[start : start + _REQUEST_BYTES], offset + start
            data = self._retry(self._fs.cat_file, self._path(name), start=at, end=at + len(piece))
            piece[: len(data)], piece[len(data) :] = np.frombuffer(data, np.uint8), 0

    def fetch(self, name: str, target: Path) -> None:
        self._retry(self._fs.get_file, self._path(name), str(target))

    def size(self, name: str) -> int:
        return self._retry(self._fs.size, self._path(name))

    def stamp(self, name: str) -> Hashable:
        return name, self._retry(self._fs.ukey, self._path(name))

    def acquire(self) -> None:
        self._claim = claim = Claim(self.address, lambda: self.read(OWNER))
        try:
            self._make_folder("")
            with contextlib.suppress(FileNotFoundError):
                self._retry(self._fs.ls, self._root)  # unlike a HEAD, it says why access is denied
            if not self._swap(OWNER, claim.token, self._version(OWNER)):
                claim.check()
            listing = self._list()
            for step in {step_of(name) for name in listing} - set(self._committed(listing)):
                if step is not None:
                    self._remove(step, filter(manifest.is_ours, listing[folder_name(step)]))
            self._abort_uploads()
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        assert self._claim
        self._claim.release()

    @contextlib.contextmanager
    def committing(self, step: int) -> Iterator[Draft]:
        folder = folder_name(step)

        def share(source: str, name: str) -> bool:
            self._check_owner()
            with contextlib.suppress(Exception), self._turn:  # an upload is tried instead
                self._fs.cp_file(self._path(source), self._path(folder, name))
                return True
            return False

        def upload(name: str) -> None:
            self._check_owner()
            self._retry(self._fs.put_file, str(Path(local, name)), self._path(folder, name))

        self._make_folder(folder)
        with tempfile.TemporaryDirectory(prefix="stepkeeper-") as local:
            yield Draft(Path(local), share)
            self.each(upload, set(os.listdir(local)) - {manifest.NAME})
            self._check_owner()
            data = Path(local, manifest.NAME).read_bytes()
            if not self._swap(f"{folder}/{manifest.NAME}", data, None):
                raise LockedError(
                    f"Another job has saved step {step} in {self}. Give each its own folder."
                )

    def delete(self, step: int) -> None:
        self._check_owner()
        self._remove(step, filter(manifest.is_ours, self._list().get(folder_name(step), [])))

    def move(self, step: int, name: str) -> None:
        self._check_owner()
        folder = folder_name(step)
        files = list(filter(manifest.is_ours, self._list().get(folder, [])))
        self._make_folder(name)
        for file in sorted(files, key=lambda file: file == manifest.NAME):
            keep = self._fs.cp_file if self._is_bucket else self._fs.mv  # SFTP cannot copy
            self._retry(keep, self._path(folder, file), self._path(name, file))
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

        if not self._is_bucket:
            with contextlib.suppress(OSError), self._turn:  # others may have put files there
                self._fs.rmdir(self._path(folder_name(step)))

    def _make_folder(self, name: str) -> None:
        if not self._is_bucket:  # which has no folders, and would make a bucket
            self._retry(self._fs.makedirs, self._path(name), exist_ok=True)

    def _version(self, name: str) -> str | None:
        """A file's ETag, which is empty where the store has none. None if there is no file."""
        try:
            return self._retry(self._fs.info, self._path(name)).get("ETag", "")
        except FileNotFoundError:
            return None

    def _swap(self, name: str, data: bytes, version: str | None) -> bool:
        """Writes a small file, unless another job has changed it since it had `version`.

        A store that has no conditional writes gets a plain one.
        """
        if self._is_bucket and version != "":
            condition = {"mode": "create"} if version is None else {"IfMatch": version}
            with contextlib.suppress(Exception):  # clients tell a lost race in many ways
                self._fs.pipe_file(self._path(name), data, **condition)
                return True
            if self._version(name) != version:
                return self.read(name) == data  # only the answer may have been lost
        self._retry(self._fs.pipe_file, self._path(name), data)
        return True

    def _abort_uploads(self) -> None:
        """Frees the parts of multipart uploads that a kill left. S3 bills them, but hides them."""
        if hasattr(self._fs, "call_s3"):
            bucket, _, prefix = self._path("step-").partition("/")
            with contextlib.suppress(Exception):  # it takes rights that saving does not need
                found = self._fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix)
                for upload in found.get("Uploads", []):
                    step, _, name = upload["Key"].removeprefix(prefix).partition("/")
                    if step.isdecimal() and manifest.is_ours(name):
                        self._fs.abort_mpu(bucket, upload["Key"], upload["UploadId"])

    def _retry(self, request: Callable[..., Any], *args: Any, **options: Any) -> Any:
        pauses, deadline = iter(_PAUSES), None
        while True:
            try:
                with self._turn:
                    return request(*args, **options)
            except (FileNotFoundError, PermissionError):
                raise
            except Exception as error:  # each client has errors of its own
                deadline = deadline or time.monotonic() + _PATIENCE_SECS
                pause = next(pauses, None)
                if pause is None or time.monotonic() + pause > deadline:
                    raise OSError(f"Requests to {self} keep failing: {error}") from error
                time.sleep(pause)


def _connect(url: str) -> tuple[Any, str]:
    protocol = url.partition("://")[0]
    try:
        import fsspec

        # Other processes change the store, so no listing may come from a cache.
        if fsspec.get_filesystem_class(protocol.partition("::")[0]).async_impl:
            return fsspec.core.url_to_fs(url, use_listings_cache=False)
        fs, root = fsspec.core.url_to_fs(url, skip_instance_cache=True)
        fs.dircache.use_listings_cache = False  # SFTP would take it for a setting of SSH
        return fs, root
    except ImportError as error:
        extra = _EXTRAS.get(protocol)
        remedy = f"install Stepkeeper's `{extra}` extra" if extra else f"install fsspec ({error})"
        raise ImportError(f"{url} needs support for {protocol}:// URLs: {remedy}") from error
