"""Lets a step be saved again. Its old checkpoint lies aside until the new one is complete."""

import contextlib
import json
import re
from collections.abc import Mapping

import numpy as np

from checkpointing import saved
from checkpointing.errors import DamagedError
from checkpointing.format import bundle, dtypes
from checkpointing.format.manifest import Manifest
from checkpointing.stores import Store
from checkpointing.stores.base import folder_name

SUFFIX = ".replaced"


def is_stored(store: Store, manifest: Manifest, tensors: Mapping[str, np.ndarray]) -> bool:
    """Whether the checkpoint of the manifest's step already holds this very state."""
    specs = {key: dtypes.spec_of(x) for key, x in tensors.items() if key != bundle.OBJECT_GRAPH}
    with contextlib.suppress(DamagedError):
        old = saved.open_step(store, manifest.step)
        if old.specs == specs and json.dumps(old.manifest.objects) == json.dumps(manifest.objects):
            shards = bundle.shards({key: spec.nbytes for key, spec in specs.items()})
            stored = (item for shard in shards for item in old.read(shard).items())
            return all(_bits(array) == _bits(tensors[key]) for key, array in stored)
    return False


def settle(store: Store) -> None:
    """Deletes an old checkpoint that lies aside, or puts it back if its successor is not whole."""
    for name in store.names():
        if match := re.fullmatch(rf"step-([0-9]+){re.escape(SUFFIX)}", name):
            if _is_whole(store, step := int(match[1])):
                store.delete(step, SUFFIX)
            else:
                store.move(name, folder_name(step))


def _is_whole(store: Store, step: int) -> bool:
    with contextlib.suppress(DamagedError):
        # To read the specs is to check the size of each file.
        return step in store.steps() and saved.open_step(store, step).specs is not None
    return False


def _bits(array: np.ndarray) -> object:
    return array.tolist() if array.dtype.hasobject else array.tobytes()
