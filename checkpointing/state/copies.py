"""What another process's copy of a state has of its own, so that the rest is saved only once."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import xxhash

from checkpointing.format import keys
from checkpointing.format.filling import Filled
from checkpointing.state.inventory import GRADIENTS, Inventory, State
from checkpointing.state.snapshot import capture, in_order, load

Copy = dict[str, Any]
"""Of one object: its state as JSON text under "json", and "arrays" by their keys."""


def digest_objects(state: State) -> dict[str, Copy]:
    """Each object's state, with a digest in place of each array."""
    inventory = _inventory(state)
    return {key: _digested(_copy(inventory, key)) for key in _compared(inventory)}


def differing_objects(state: State, digests: Mapping[str, Copy]) -> dict[str, Copy]:
    """The objects that differ from those with these digests, with the arrays that differ."""
    inventory, copies = _inventory(state), {}
    for key in _compared(inventory):
        copy = _copy(inventory, key)
        ours, theirs = _digested(copy), digests.get(key, {"arrays": {}})
        if ours != theirs:
            # A checkpoint may leave gradients out, so none of them can be counted on.
            same = {} if inventory.roles.get(key) == GRADIENTS else theirs["arrays"]
            own = {k: x for k, x in copy["arrays"].items() if ours["arrays"][k] != same.get(k)}
            copies[key] = copy | {"arrays": own}
    return copies


def load_objects(state: State, copies: Mapping[str, Copy], skip: Collection[str]) -> None:
    """Loads what `differing_objects` gave into a state that has the other process's values."""
    inventory = _inventory(state)
    wanted = (key for key in copies if key in inventory.objects and not keys.under(key, skip))
    for key in in_order(inventory, wanted):
        arrays, filled = _copy(inventory, key)["arrays"] | copies[key]["arrays"], Filled()
        load(inventory, key, json.loads(copies[key]["json"]), arrays, filled)
        filled.write(for_good=True)


def _inventory(state: State) -> Inventory:
    inventory = Inventory(state)
    inventory.add_gradients(None)
    return inventory


def _compared(inventory: Inventory) -> list[str]:
    return [key for key in inventory.objects if key not in inventory.writers]


def _copy(inventory: Inventory, key: str) -> Copy:
    arrays: dict[str, np.ndarray] = {}
    return {"json": json.dumps(capture(inventory, key, arrays)), "arrays": arrays}


def _digested(copy: Copy) -> Copy:
    return copy | {"arrays": {name: _digest(array) for name, array in copy["arrays"].items()}}


def _digest(array: np.ndarray) -> tuple:
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    return array.shape, array.dtype.name, xxhash.xxh3_128_digest(content)
