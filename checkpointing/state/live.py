"""A manager's state, and what must be remembered of it from one save or restore to the next."""

import sys
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from checkpointing.errors import CheckpointError
from checkpointing.format import bundle, keys
from checkpointing.format.manifest import Manifest
from checkpointing.state.frameworks import adapter, variables
from checkpointing.state.identity import Origins, places
from checkpointing.state.inventory import GRADIENTS, Inventory, State
from checkpointing.state.python import Entry
from checkpointing.state.snapshot import capture

_ROOT_ONLY = b"\n\x00"  # the object graph of a state without TensorFlow's variables


class LiveState:
    """Takes the snapshots that become checkpoints, and refuses one that could not be restored."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._anchors: set[str] = set()
        self._origins = Origins()
        self._restored = Manifest(-1)  # later saves keep its keys, so that a run's all agree
        self._graph: tuple[object, bytes] = (None, b"")
        self._jax_arrays: list[weakref.ref[Any]] | None = []
        self.usage: Any = None  # a `gradients.Usage`, if PyTorch's optimizers are being watched

    def inventory(self, like: Manifest | None = None) -> Inventory:
        """What the state holds, under the keys that it has in `like` or in the last restored."""
        inventory = Inventory(self._state, (like or self._restored).labels_at)
        if sys.modules.get("torch"):
            inventory.add_gradients(self.usage)
        return inventory

    def note_ready(self, inventory: Inventory) -> None:
        """Notes what a restarted program would have made by the time that it restores.

        Raises:
            CheckpointError: If the state cannot be saved.
        """
        for key in inventory.objects:
            capture(inventory, key, None, self._anchors)
        self._origins.note(inventory, inventory.objects)

    def note_restored(self, manifest: Manifest) -> None:
        self._restored, self._graph = manifest, (None, b"")
        if self.usage and self.usage.are_dropped is None:
            self.usage.are_dropped = manifest.drops_gradients

    def snapshot(
        self, inventory: Inventory, step: int
    ) -> tuple[Manifest, Callable[[], dict[str, np.ndarray]]]:
        """Returns a checkpoint's manifest, and a function that hands its tensors over, once.

        Variables are fetched one at a time, so a snapshot holds no memory of an accelerator.
        """
        arrays: dict[str, np.ndarray] = {}
        anchors: set[str] = set()
        documents = {key: capture(inventory, key, arrays, anchors) for key in inventory.objects}
        self._refuse_late(anchors)
        self._warn_of_stale_pytrees(inventory)
        copies = {key: variables(x).fetch(x) for key, x in inventory.variables.items()}
        graph = self._object_graph(inventory)

        def hand_over() -> dict[str, np.ndarray]:
            for key, x in inventory.variables.items():  # comparing replicas need not delay training
                arrays.update(variables(x).stored(key, x, copies.pop(key)))
            arrays[bundle.OBJECT_GRAPH] = np.array(graph, object)
            return arrays

        return self._manifest(inventory, step, documents), hand_over

    def _manifest(self, inventory: Inventory, step: int, documents: dict[str, Any]) -> Manifest:
        roles, held = dict(inventory.roles), places(inventory, inventory.objects, queued=True)
        for key, role in inventory.roles.items():
            if role == GRADIENTS and not documents[key]:
                del roles[key], documents[key]
        manifest = Manifest(
            step,
            aliases=inventory.aliases,
            classes=inventory.classes,
            logs=sorted(inventory.writers),
            objects=documents,
            roles=roles,
            shared=self._origins.shared(inventory, held),
            replaced=self._origins.replaced(held, only_in_use=True),
            labels=inventory.labels,
            drops_gradients=self.usage and self.usage.are_dropped,
        )
        if inventory.variables:
            manifest.optimizers = adapter("keras").optimized(inventory.parts, inventory.key_of)
        return manifest

    def _object_graph(self, inventory: Inventory) -> bytes:
        if not any(variables(x).NAME == "tensorflow" for x in inventory.variables.values()):
            return _ROOT_ONLY
        layout = (list(inventory.variables), inventory.aliases)
        if layout != self._graph[0]:
            self._graph = (layout, adapter("object_graph").serialize(self._state, inventory))
        return self._graph[1]

    def _refuse_late(self, anchors: set[str]) -> None:
        if late := sorted(anchors - self._anchors):
            raise CheckpointError(
                f"Cannot save {keys.flat(late[0])!r}: it can be restored only into an object of "
                "its kind that exists by then, and the state had none when the manager was made or "
                "restored.",
                "Make it earlier. If it is an item of a list or dict that grows, make that a field "
                "of a dataclass or SimpleNamespace, and list that.",
            )

    def _warn_of_stale_pytrees(self, inventory: Inventory) -> None:
        """A loop that rebinds its own name for a pytree leaves the first one in the state."""
        trees = {
            k: item.state_dict() for k, item in inventory.objects.items() if isinstance(item, Entry)
        }
        if not trees or self._jax_arrays is None:
            return
        arrays = adapter("jax").arrays_in(list(trees.values()))
        if arrays and [id(ref()) for ref in self._jax_arrays] == list(map(id, arrays)):
            self._jax_arrays, key = None, next(iter(trees))
            warnings.warn(
                "No JAX array in the state has changed since the last save. If the loop makes new "
                f"ones, put them into the state before saving, as in state[{key!r}] = {key}.",
                stacklevel=4,
            )
        else:
            self._jax_arrays = list(map(weakref.ref, arrays))
