"""Checks at each save that the same program, started again, could take the state back."""

import warnings
import weakref
from typing import Any

from checkpointing.errors import CheckpointError
from checkpointing.format import keys
from checkpointing.state.frameworks import adapter
from checkpointing.state.identity import Origins
from checkpointing.state.inventory import Inventory
from checkpointing.state.python import Entry
from checkpointing.state.snapshot import HostSnapshot, capture


class Readiness:
    """Knows what the state held when it was last ready to be restored into.

    That is when its manager was made, and at each call of `restore`. Making one raises
    CheckpointError if the state cannot be saved.
    """

    def __init__(self, inventory: Inventory) -> None:
        self._anchors: set[str] = set()
        self._arrays: list[weakref.ref[Any]] | None = []
        self.origins = Origins()
        self.renew(inventory)

    def renew(self, inventory: Inventory) -> None:
        for key in inventory.objects:
            capture(inventory, key, None, self._anchors)
        self.origins.note(inventory, inventory.objects)

    def check(self, snapshot: HostSnapshot) -> None:
        if late := sorted(snapshot.anchors - self._anchors):
            raise CheckpointError(
                f"Cannot save {keys.flat(late[0])!r}: it can be restored only into an object of "
                "its kind that exists by then, and the state had none when the manager was made or "
                "restored.",
                "Make it earlier. If it is an item of a list or dict that grows, make that a field "
                "of a dataclass or SimpleNamespace, and list that.",
            )
        self._check_pytrees(snapshot.inventory)

    def _check_pytrees(self, inventory: Inventory) -> None:
        """A loop that rebinds its own name for a pytree leaves the first one in the state."""
        trees = {
            k: item.state_dict() for k, item in inventory.objects.items() if isinstance(item, Entry)
        }
        if not trees or self._arrays is None:
            return
        arrays = adapter("jax").arrays_in(list(trees.values()))
        if arrays and [id(ref()) for ref in self._arrays] == list(map(id, arrays)):
            self._arrays, key = None, next(iter(trees))
            warnings.warn(
                "No JAX array in the state has changed since the last save. If the loop makes new "
                f"ones, put them into the state before saving, as in state[{key!r}] = {key}.",
                stacklevel=4,
            )
        else:
            self._arrays = list(map(weakref.ref, arrays))
