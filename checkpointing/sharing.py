"""Writes a checkpoint's tensors, and takes the files that did not change from an earlier one.

A file is taken as it is, by a hard link or a copy on the server, and the new index points at the
tensors in it that are still current. It is never taken from the checkpoint that will be the
newest but one, so two copies take turns and a fault in either leaves the fallback sound.
"""

import contextlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from checkpointing import catalog
from checkpointing.errors import DamagedError
from checkpointing.format import bundle, index
from checkpointing.format.bundle import Blob, Written
from checkpointing.format.manifest import INDEX
from checkpointing.stores import Store
from checkpointing.stores.base import Draft, folder_name

_LEAST_BYTES = 1 << 20  # a smaller file is quicker to write than to look after
_LEAST_CURRENT = 0.75  # the share of a file that must be current; the rest is dead weight
# A disk can spoil a file without changing its stamp, so it is read again after this many uses.
_MOST_USES = 50


@dataclass
class _File:
    """A data file of a committed checkpoint. Its fingerprints hold while its stamp does."""

    path: str
    size: int
    written: Written
    stamp: Hashable = None
    uses: int = 0


class TensorWriter:
    """Remembers what the last few saves into `store` have written."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._files: dict[int, list[_File]] = {}

    def write(
        self,
        draft: Draft,
        step: int,
        tensors: dict[str, np.ndarray] | dict[str, bundle.Deferred],
        earlier: Sequence[int],
        fallback: int | None,
    ) -> dict[str, int]:
        """Empties `tensors` into the bundle of `draft`, and returns each file's size by its name.

        Args:
            earlier: The committed steps.
            fallback: The newest of them that is to be kept. Nothing is shared with it.
        """
        blobs = {bundle.tensor_name(key): Blob(tensors.pop(key)) for key in list(tensors)}
        self._files = {s: self._files[s] for s in (*earlier[-2:], fallback) if s in self._files}
        source = max((s for s in earlier if s != fallback), default=None)
        reusable, unchanged = self._compare(source, fallback, blobs)

        # What did not change goes into files of its own, which later saves can then take.
        taken = {name for _, names in reusable for name in names}
        rest = {name: blob.size for name, blob in blobs.items() if name not in taken}
        steady = {name: size for name, size in rest.items() if name in unchanged}
        if sum(steady.values()) < _LEAST_BYTES:
            steady = {}
        changing = {name: size for name, size in rest.items() if name not in steady}
        groups = dict(enumerate(bundle.shards(changing) + bundle.shards(steady)))
        count = len(groups) + len(reusable)

        def share(shard: int) -> bool:
            return draft.share(sources[shard][0].path, bundle.data_name(shard, count))

        sources = dict(enumerate(reusable, start=len(groups)))
        files: dict[int, _File] = {}
        for shard, shared in zip(sources, self._store.each_request(share, sources), strict=True):
            file, names = sources[shard]
            if not shared:
                groups[shard] = names
                continue
            entries = {name: file.written.entries[name]._replace(shard=shard) for name in names}
            written = Written(entries, {name: blobs.pop(name).fingerprint for name in names})
            files[shard] = _File("", file.size, written, uses=file.uses + 1)
        for shard, written in bundle.write(draft.folder, blobs, groups, count, draft.sync).items():
            files[shard] = _File("", sum(e.size for e in written.entries.values()), written)

        entries = {n: entry for file in files.values() for n, entry in file.written.entries.items()}
        sizes = {INDEX: (draft.folder / INDEX).write_bytes(index.serialize(entries, count))}
        for shard, file in files.items():
            sizes[name := bundle.data_name(shard, count)] = file.size
            file.path = f"{folder_name(step)}/{name}"
        self._files[step] = [file for file in files.values() if file.size >= _LEAST_BYTES]
        return dict(sorted(sizes.items()))

    def committed(self, step: int) -> None:
        """Notes how the files of `step` look, so that a later change to one shows."""

        def note(file: _File) -> None:
            with contextlib.suppress(OSError):
                file.stamp = self._store.stamp(file.path)

        self._store.each_request(note, self._files[step])

    def _compare(
        self, source: int | None, fallback: int | None, blobs: Mapping[str, Blob]
    ) -> tuple[list[tuple[_File, list[str]]], set[str]]:
        """The files of `source` that can be taken, each with its current tensors, and the names
        of all tensors that seem not to have changed."""
        reusable, unchanged = [], set()
        with contextlib.suppress(OSError, DamagedError):  # then the rest is written in full
            files = self._files_of(source)
            forbidden = {file.stamp for file in self._files_of(fallback)} if files else set()
            current = self._store.each(lambda file: self._unchanged(file, blobs), files)
            for file, names in zip(files, current, strict=True):
                unchanged.update(names)
                if (
                    sum(blobs[name].size for name in names) >= _LEAST_CURRENT * file.size
                    and file.stamp not in forbidden
                    and self._holds(file, names, blobs)
                ):
                    reusable.append((file, names))
        return reusable, unchanged

    def _unchanged(self, file: _File, blobs: Mapping[str, Blob]) -> list[str]:
        """Goes by fingerprints where they are known, and else by CRCs, which prove too little."""
        entries, known = file.written
        alike = [n for n, entry in entries.items() if n in blobs and blobs[n].spec == entry.spec]
        if known:
            return [name for name in alike if name in known and blobs[name].matches(known[name])]
        return [name for name in alike if blobs[name].crc == entries[name].crc]

    def _holds(self, file: _File, names: list[str], blobs: Mapping[str, Blob]) -> bool:
        """Whether the file, as it is now, holds these very bytes."""
        is_known = file.written.fingerprints and file.uses < _MOST_USES
        if is_known and self._store.stamp(file.path) == file.stamp:
            return True
        if not self._store.is_local:
            return False  # downloading it would cost as much as uploading anew
        file.uses = 0
        for name in names:
            stored = np.empty_like(blobs[name].data)
            self._store.read_into(file.path, file.written.entries[name].offset, stored)
            if not blobs[name].matches(Blob(stored).fingerprint):
                return False
        return self._store.size(file.path) == file.size

    def _files_of(self, step: int | None) -> list[_File]:
        if step is None:
            return []
        if step not in self._files:
            if not self._store.is_local:
                return []
            folder, manifest = folder_name(step), catalog.read_manifest(self._store, step)
            files = [
                _File(path := f"{folder}/{name}", size, Written({}, {}), self._store.stamp(path))
                for name, size in manifest.data_files().items()
            ]
            table = manifest.check_index(self._store.read(f"{folder}/{INDEX}"), folder)
            for name, entry in index.parse(table, [file.size for file in files], folder).items():
                files[entry.shard].written.entries[name] = entry
            self._files[step] = [file for file in files if file.size >= _LEAST_BYTES]
        return self._files[step]
