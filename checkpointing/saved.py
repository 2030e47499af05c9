"""Finds a checkpoint by its location, and reads it. `Checkpoint` is the public face of this."""

import contextlib
import functools
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from checkpointing import catalog
from checkpointing.errors import CheckpointError, DamagedError, failing
from checkpointing.format import bundle, flat, foreign, manifest
from checkpointing.format.dtypes import Spec
from checkpointing.format.manifest import Manifest
from checkpointing.stores import Location, Store, open_store
from checkpointing.stores.base import POINTER, folder_name

Reader = bundle.Reader | foreign.StockReader | flat.Reader

_READ_AHEAD_BYTES = 1 << 20


class Saved:
    """An opened checkpoint. One that is not ours has an empty manifest.

    Args:
        is_kept: Tells whether the checkpoint is still there, once a read has failed.

    Attributes:
        held: The tensors that `verify` was told to keep. Nobody may change them.
    """

    def __init__(
        self,
        where: str,
        parsed: Manifest | None,
        open_reader: Callable[[], Reader],
        is_kept: Callable[[], bool] = lambda: True,
    ) -> None:
        self.where, self._open_reader, self._is_kept = where, open_reader, is_kept
        self.is_ours, self.manifest = parsed is not None, parsed or Manifest(0)
        self.held: dict[str, np.ndarray] = {}

    @functools.cached_property
    def specs(self) -> dict[str, Spec]:
        return {k: spec for k, spec in self._reader.specs.items() if k != bundle.OBJECT_GRAPH}

    def read(self, keys: Iterable[str]) -> dict[str, np.ndarray]:
        keys = list(keys)
        with self._reading():
            unread = [key for key in keys if key not in self.held]
            arrays = self._reader.read(unread) if unread else {}
        return {key: self.held[key] if key in self.held else arrays[key] for key in keys}

    def stream(self, keys: Iterable[str]) -> Callable[[str], np.ndarray]:
        """A function that hands out `keys`, best in this order. It reads small ones ahead."""
        batches = bundle.shards({key: self.specs[key].nbytes for key in keys}, _READ_AHEAD_BYTES)
        batch_of = {key: batch for batch in batches for key in batch}
        ahead: dict[str, np.ndarray] = {}

        def take(key: str) -> np.ndarray:
            if key not in ahead:
                batch = batch_of[key]
                ahead.update(self.read(batch[batch.index(key) :]))
            return ahead.pop(key)

        return take

    def read_all(self) -> dict[str, np.ndarray]:
        """Every tensor, and the object graph."""
        return self.read(self._reader.specs)

    def verify(self, keep: Iterable[str] = ()) -> None:
        """Checks every tensor, and holds on to those in `keep`."""
        with self._reading():
            self.held |= self._reader.read(keep, verify_rest=True)

    def object_graph(self) -> bytes:
        """The serialized object graph, which a name-based checkpoint lacks."""
        if bundle.OBJECT_GRAPH not in self._reader.specs:
            return b""
        return self.read([bundle.OBJECT_GRAPH])[bundle.OBJECT_GRAPH].item()

    @functools.cached_property
    def _reader(self) -> Reader:
        with self._reading():
            return self._open_reader()

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        with (
            failing(f"{self.where} cannot be read"),
            catalog.reading(self.where, self.manifest.step, self._is_kept),
        ):
            yield


@catalog.despite_pruning
def find(location: Location, step: catalog.Step = None) -> Saved:
    """Opens whatever `Checkpoint.open` takes."""
    with failing(f"Cannot read {location}"):
        if file := find_file(location, flat.SUFFIXES, step):
            return _open_flat(*file)
        store = open_store(location)
        usable = str(store) if store.is_local else store.address  # with any password
        parent, slash, name = usable.removesuffix(".index").rpartition("/")
        if not os.path.isdir(store.address) and not parent.endswith(":/"):
            around = open_store(parent + slash or ".")
            if name == manifest.BUNDLE and catalog.is_single(around):
                store = around  # what tf.train.latest_checkpoint makes of our folders
            elif name in catalog.stock_prefixes(around):
                return _open_stock(around, name)
        if os.path.isfile(store.address):
            raise CheckpointError(
                f"{location} is a file of no known kind. Give a checkpoint's folder, its .index "
                "file, or a .safetensors or .npz file. In Python, warm_start also takes what Keras "
                "has saved."
            )

        store = catalog.find_checkpoints(store)
        if catalog.is_single(store):
            parsed = store.read_manifest("", str(store))
            if step not in (None, parsed.step):
                raise CheckpointError(f"{store} is checkpoint {parsed.step}, not {step}.")
            return _open_ours(store, parsed, str(store), lambda: catalog.is_single(store))
        if not store.steps() and (prefixes := catalog.stock_prefixes(store)):
            return _open_stock(store, _choose_stock(store, prefixes, step))
        return open_step(store, catalog.choose(store, step))


def open_step(store: Store, step: int) -> Saved:
    folder, where = store.below(folder_name(step)), f"Checkpoint {step} in {store}"
    parsed = catalog.read_manifest(store, step)
    return _open_ours(folder, parsed, where, lambda: step in store.steps())


def find_file(
    location: Location, suffixes: tuple[str, ...], step: catalog.Step
) -> tuple[Store, str] | None:
    """The folder and the name of the file at `location`, if that has one of these suffixes."""
    text = os.fspath(location)
    if not text.endswith(suffixes) or os.path.isdir(os.path.expanduser(text)):
        return None
    if step is not None:
        raise CheckpointError(f"{text} is a single file, so it has no step {step!r}.")
    parent, slash, name = text.rpartition("/")
    store = open_store(parent + slash or ".")
    try:
        store.size(name)
    except FileNotFoundError:
        raise CheckpointError(f"There is no file {text}.") from None
    return store, name


def _open_ours(folder: Store, parsed: Manifest, where: str, is_kept: Callable[[], bool]) -> Saved:
    def open_reader() -> Reader:
        sizes = folder.each_request(folder.size, parsed.files)
        for name, size in zip(parsed.files, sizes, strict=True):
            if size != parsed.files[name]:
                raise DamagedError(
                    f"{where} is damaged: {name} has {size} bytes, not {parsed.files[name]}."
                )
        table = parsed.check_index(folder.read(manifest.INDEX), where)
        return bundle.Reader(folder, parsed.data_files(), table, where)

    return Saved(where, parsed, open_reader, is_kept)


def _open_flat(store: Store, name: str) -> Saved:
    def open_reader() -> Reader:
        with tempfile.TemporaryDirectory(prefix="stepkeeper-") as local:
            store.fetch(name, Path(local, name))
            return flat.Reader(Path(local, name), where)

    where = str(store.below(name))
    return Saved(where, None, open_reader)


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


def _open_stock(store: Store, prefix: str) -> Saved:
    def open_reader() -> Reader:
        local = tempfile.mkdtemp(prefix="stepkeeper-")
        weakref.finalize(checkpoint, shutil.rmtree, local, ignore_errors=True)
        for name in store.names():
            if name.startswith((f"{prefix}.index", f"{prefix}.data-")):
                store.fetch(name, Path(local, "bundle" + name.removeprefix(prefix)))
        return foreign.StockReader(Path(local, "bundle"), where)

    where = f"Checkpoint {prefix} in {store}"
    checkpoint = Saved(where, None, open_reader)
    return checkpoint
