"""A folder at an fsspec URL: a prefix in a bucket, or a folder on a file server."""

import contextlib
import errno
import hashlib
import operator
import posixpath
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from summaries.folders.base import DRAFT, Folder, is_event_file
from summaries.masking import mask_secrets_of, mask_urls

_T = TypeVar("_T")

# A failed request is repeated after each of these pauses, unless it has failed for this long.
RETRY_DELAYS = (0.5, 1, 2, 4, 8)
_RETRY_SECS = 60
_LARGEST_PUT = 5 << 30
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}


class RemoteFolder(Folder):
    is_remote = True

    def __init__(self, url: str) -> None:
        self.address = url.rstrip("/")
        self._extra = _EXTRAS.get(url.partition("://")[0])
        self._root = ""
        # Only the clients of buckets are asynchronous. A server's has a connection for each thread.
        self._is_bucket = self._request(lambda fs: fs.async_impl)
        self.threads = 8 if self._is_bucket else 1

    def __str__(self) -> str:
        return mask_urls(self.address)

    def event_files(self) -> dict[str, int]:
        files = {name: e["size"] for name, e in self._list("").items() if e["type"] == "file"}
        return {name: files[name] for name in sorted(files) if is_event_file(name)}

    def walk(self, inside: str = "") -> Iterator[str]:
        if self._is_bucket:
            with contextlib.suppress(FileNotFoundError):
                paths, prefix = self._request(lambda fs: fs.find(self._root)), f"{self._root}/"
                yield from (path.removeprefix(prefix) for path in paths if path.startswith(prefix))
            return
        # A server's `find` would take a lost connection for an empty folder.
        for name, entry in self._list(inside).items():
            path = inside + name
            yield from self.walk(f"{path}/") if entry["type"] == "directory" else [path]

    def size(self, name: str) -> int:
        return self._request(lambda fs: fs.size(self._path(name)))

    def stamp(self, name: str) -> Hashable:
        return name, self._request(lambda fs: fs.ukey(self._path(name)))

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        def get(fs: Any) -> bytes:
            try:
                return fs.cat_file(self._path(name), start=start, end=end)
            except Exception as error:
                # A bucket refuses a range that starts at the end, as any in an empty file does.
                code = getattr(error, "errno", None) or getattr(error, "code", None)
                if code in (errno.EINVAL, 416) and fs.size(self._path(name)) <= start:
                    return b""
                raise

        return self._request(get)

    def read_each(self, ranges: Sequence[tuple[str, int, int]]) -> Iterable[bytes]:
        paths = [self._path(name) for name, _, _ in ranges]
        starts, ends = [start for _, start, _ in ranges], [end for _, _, end in ranges]
        results = self._request(lambda fs: fs.cat_ranges(paths, starts, ends))
        pairs = zip(ranges, results, strict=True)  # a failed request gives its error
        return (data if isinstance(data, bytes) else self.read(*each) for each, data in pairs)

    def fetch(self, name: str, target: Path) -> None:
        self._request(lambda fs: fs.get_file(self._path(name), str(target)))

    def publish(self, name: str, parts: Iterable[bytes], *, durable: bool = True) -> None:
        path, data = self._path(name), b"".join(parts)
        draft = f"{posixpath.dirname(path)}/{DRAFT}{hashlib.sha256(name.encode()).hexdigest()[:32]}"

        def write(fs: Any) -> None:
            if self._extra == "s3":
                # In one request. The parts of a killed multipart upload stay, and are paid for.
                fs.pipe_file(path, data, chunksize=_LARGEST_PUT)
            elif self._is_bucket:
                fs.pipe_file(path, data)
            else:  # a server would show half a file
                fs.pipe_file(draft, data)
                fs.mv(draft, path)

        self._write(name, write)

    def version(self, name: str) -> str | None:
        with contextlib.suppress(FileNotFoundError):
            return self._request(lambda fs: fs.info(self._path(name))).get("ETag", "")
        return None

    def publish_if(self, name: str, data: bytes, version: str | None) -> bool:
        if self._is_bucket and version != "":
            path, rule = self._path(name), {"IfMatch": version} if version else {"mode": "create"}
            with contextlib.suppress(OSError):  # a lost race, an outage, or no conditional writes
                self._request(lambda fs: fs.pipe_file(path, data, **rule), retry=False)
                return True
            if self.version(name) != version:
                return self.read(name) == data  # only the answer may have been lost
        return super().publish_if(name, data, version)

    def upload(self, name: str, source: Path) -> None:
        self._write(name, lambda fs: fs.put_file(str(source), self._path(name)))

    def link(self, source: str, name: str) -> None:
        self._request(lambda fs: fs.cp_file(self._path(source), self._path(name)), retry=False)

    def move(self, names: Mapping[str, str]) -> None:
        method = "cp_file" if self._is_bucket else "mv"
        for old, new in names.items():
            self._write(new, operator.methodcaller(method, self._path(old), self._path(new)))
        for old in reversed(list(names)):
            self.remove(old)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._request(lambda fs: fs.rm_file(self._path(name)))

    def tidy(self, name: str = "") -> None:
        """On a server, it also removes the folder `name` if that is empty, as a bucket would."""
        if name and not self._is_bucket:
            for draft in self._list(name):
                if draft.startswith(DRAFT):
                    self.remove(f"{name}/{draft}")
            with contextlib.suppress(OSError):
                self._request(lambda fs: fs.rmdir(self._path(name)), retry=False)

    def abort_uploads(self, is_unwanted: Callable[[str], bool]) -> None:
        bucket, _, prefix = f"{self._root}/".partition("/")

        def abort(fs: Any) -> None:
            listing = fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix)
            for upload in listing.get("Uploads", []):
                if is_unwanted(upload["Key"].removeprefix(prefix)):
                    fs.abort_mpu(bucket, upload["Key"], upload["UploadId"])

        if self._extra == "s3":
            with contextlib.suppress(OSError):  # it takes rights that saving does not need
                self._request(abort, retry=False)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/") or "/"

    def _list(self, name: str) -> dict[str, dict[str, Any]]:
        """Returns fsspec's entry for each name in a folder."""
        try:
            entries = self._request(lambda fs: fs.ls(self._path(name), detail=True))
        except FileNotFoundError:
            return {}
        below = (entry for entry in entries if entry["name"].rstrip("/") != self._path(name))
        return {posixpath.basename(entry["name"].rstrip("/")): entry for entry in below}

    def _write(self, name: str, write: Callable[[Any], object]) -> None:
        if not self._is_bucket:  # which has no folders, and would make a bucket
            parent = posixpath.dirname(self._path(name))
            self._request(lambda fs: fs.makedirs(parent, exist_ok=True))
        self._request(write)

    def _connect(self) -> Any:
        """Asks fsspec anew for its client, since none survives a fork or a lost connection."""
        import fsspec

        # Other processes change the folder, so no listing may come from a cache.
        is_bucket = fsspec.get_filesystem_class(self.address.partition(":")[0]).async_impl
        options = {"use_listings_cache": False} if is_bucket else {}
        fs, root = fsspec.core.url_to_fs(self.address, **options)
        fs.dircache.use_listings_cache = False  # SFTP would take the option for one of SSH
        self._root = root.rstrip("/")
        return fs

    def _request(self, operation: Callable[[Any], _T], retry: bool = True) -> _T:
        """Returns `operation(fs)`. Every request goes through here, to be retried and masked."""
        delays, deadline = list(RETRY_DELAYS if retry else ()), None
        while True:
            fs = None
            try:
                return operation(fs := self._connect())
            except Exception as error:  # each driver has errors of its own
                kind, message = self._explain(error, is_connected=fs is not None)
            # Raised out here, as the driver's error may hold the password and must not be chained.
            if kind is OSError and fs and not fs.async_impl and retry:
                fs.clear_instance_cache()  # its one connection may be dead
            deadline = deadline or time.monotonic() + _RETRY_SECS
            if kind is not OSError or not delays or time.monotonic() + delays[0] > deadline:
                raise kind(message)
            time.sleep(delays.pop(0))

    def _explain(self, error: Exception, is_connected: bool) -> tuple[type[Exception], str]:
        """Returns our kind of error for a driver's, and a message. A plain OSError may pass."""
        reason = mask_secrets_of(self.address, str(error) or type(error).__name__)
        if isinstance(error, ImportError):
            extra = f"Stepkeeper's `{self._extra}` extra" if self._extra else "fsspec's driver"
            return ImportError, f"{self} needs a missing package: install {extra}. {reason}"
        if isinstance(error, ValueError) and not is_connected:
            return ValueError, f"{self} is no URL that fsspec can open: {reason}"
        if isinstance(error, FileNotFoundError):
            return FileNotFoundError, f"Cannot use {self}: {reason}"
        # gcsfs raises a plain OSError for a 403, and paramiko a class of its own for a password.
        is_refusal = reason.startswith("Forbidden") or "Authentication" in type(error).__name__
        if isinstance(error, PermissionError) or is_refusal:
            return PermissionError, f"Cannot use {self}: {reason}"
        return OSError, f"Cannot reach {self}: {reason}"
