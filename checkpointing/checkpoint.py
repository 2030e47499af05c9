"""Looks into one checkpoint, ours or TensorFlow's, without a state to restore it into."""

import contextlib
import copy
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from checkpointing import catalog
from checkpointing.errors import CheckpointError, failing
from checkpointing.format import bundle, keys, manifest, values
from checkpointing.format.manifest import Manifest
from checkpointing.keep import Keep
from checkpointing.saver import Saver
from checkpointing.stores import Location, Store, open_store
from checkpointing.stores.base import POINTER, folder_name


@dataclass
class Checkpoint:
    """One saved checkpoint, read-only. A stock one has no manifest."""

    where: str
    manifest: Manifest | None
    reader: bundle.Reader
    store: Store  # owns the local copy of a remote checkpoint
    _loaded: dict[str, tf.Tensor] | None = None

    @staticmethod
    def open(location: Location, step: catalog.Step = None) -> "Checkpoint":
        """Opens `step` of a run or a folder of checkpoints, one checkpoint, or a stock one."""
        with failing(f"Cannot read {location}"):
            return open_checkpoint(location, step)

    def __str__(self) -> str:
        return self.where

    @property
    def step(self) -> int | None:
        return self.manifest.step if self.manifest else None

    @property
    def metrics(self) -> dict[str, float]:
        return dict(self.manifest.metrics) if self.manifest else {}

    @property
    def specs(self) -> dict[str, bundle.Spec]:
        return self.reader.specs

    def read(self, keys: Iterable[str]) -> dict[str, np.ndarray]:
        return {key: np.array(tensor) for key, tensor in self.reader.read(keys).items()}

    def state_dict(self, key: str) -> Any:
        """What the object at `key` saved. Raises KeyError if there was none."""
        document = (self.manifest.objects if self.manifest else {})[key]
        arrays = self._loaded or self.reader.read(k for k in self.specs if keys.owner(k) == key)
        return values.decode(document, arrays)

    def verify(self) -> None:
        """Raises DamagedError unless every byte matches its checksum."""
        self.reader.read((), verify_rest=True)

    def load(self) -> dict[str, tf.Tensor]:
        """Reads and verifies every tensor, once."""
        if self._loaded is None:
            self._loaded = self.reader.read(self.specs, verify_rest=True)
        return self._loaded

    def differences(self, other: "Checkpoint") -> dict[str, str]:
        """For each key whose values are not the same bit for bit, how they differ."""
        from checkpointing import compare

        return dict(sorted(compare.differences(self, other)))

    def copy_to(self, directory: Location) -> None:
        """Commits a copy into another folder of checkpoints, all of it or nothing."""
        if self.manifest is None:
            raise CheckpointError(f"{self} is a stock checkpoint; only ours can be copied.")
        with failing(f"Cannot save into {directory}", (OSError, tf.errors.OpError)):
            saver = Saver(open_store(directory), Keep(last=None))
            with contextlib.closing(saver):
                saver.check(self.manifest.step)
                saver.commit(copy.copy(self.manifest), self.load(), self.object_graph())
                saver.prune()

    def object_graph(self) -> bytes:
        """The serialized object graph, which a name-based checkpoint lacks."""
        if not self.reader.has_object_graph:
            return b""
        return self.reader.read([bundle.OBJECT_GRAPH])[bundle.OBJECT_GRAPH].numpy()


def find_store(location: Location) -> Store:
    """The store at `location`, or the one inside it if that is a run's folder."""
    store = open_store(location)
    if "checkpoints" in store.names() and not store.steps():
        return open_store(f"{store}/checkpoints")
    return store


def open_checkpoint(location: Location, step: catalog.Step = None) -> Checkpoint:
    """Opens `step` of a folder of checkpoints, one checkpoint's own folder, or a stock prefix."""
    parent, slash, name = os.fspath(location).removesuffix(".index").rpartition("/")
    if not Path(location).is_dir() and not parent.endswith(":/"):
        around = open_store(parent + slash or ".")
        if name == manifest.BUNDLE and catalog.is_single(around):
            location = str(around)  # what tf.train.latest_checkpoint makes of our folders
        elif name in catalog.stock_prefixes(around):
            return _open_stock(around, name)

    store = find_store(location)
    if catalog.is_single(store):
        found = Manifest.parse(store.read(manifest.NAME), str(store))
        if step not in (None, found.step):
            raise CheckpointError(f"{store} is checkpoint {found.step}, not {step}.")
        return Checkpoint(str(store), found, catalog.open_bundle(store, "", found), store)
    if not store.steps() and (prefixes := catalog.stock_prefixes(store)):
        return _open_stock(store, _choose_stock(store, prefixes, step))
    step = catalog.choose(store, step)
    found = catalog.read_manifest(store, step)
    reader = catalog.open_bundle(store, folder_name(step), found)
    return Checkpoint(f"Checkpoint {step} in {store}", found, reader, store)


def _choose_stock(store: Store, prefixes: list[str], step: catalog.Step) -> str:
    if step is None:
        # TensorFlow's own note of the latest may give a path from before the folder was moved.
        noted = store.read(POINTER).partition(b"\n")[0] if POINTER in store.names() else b""
        name = noted.decode(errors="replace").strip().rstrip('"').replace('"', "/").split("/")[-1]
        return name if name in prefixes else prefixes[-1]
    for prefix in prefixes:
        if prefix.endswith(f"-{step}"):
            return prefix
    raise CheckpointError(f"{store} has no checkpoint {step!r}, only {', '.join(prefixes)}.")


def _open_stock(store: Store, prefix: str) -> Checkpoint:
    files = [name for name in store.names() if name.startswith(prefix + ".")]
    where = f"Checkpoint {prefix} in {store}"
    return Checkpoint(where, None, bundle.Reader(store.fetch("", files) / prefix, where), store)
