"""Takes the values of a live state into memory, and puts them back."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from checkpointing.errors import CheckpointError
from checkpointing.format import keys
from checkpointing.format.decoding import Decoder
from checkpointing.format.encoding import Encoder, Taking
from checkpointing.format.filling import Filled
from checkpointing.state import frameworks
from checkpointing.state.frameworks import adapter, variables
from checkpointing.state.identity import Origins, has_places, places
from checkpointing.state.inventory import GRADIENTS, Inventory, State
from checkpointing.state.kinds import is_array
from checkpointing.state.python import Entry, Held


class Snapshot:
    """The values of a state at one moment, in memory.

    A TensorFlow variable is copied only when it is next updated, unless it was ever read or
    updated sparsely. Everything else is copied at once.

    Args:
        state: A dict like that of a `CheckpointManager`.
        only_random: Take only the positions of the random generators.
        only_objects: Leave the variables out.
        skip: Parts of the state, such as variables or generators, to neither read nor put back.

    Attributes:
        inventory: What the state held.
        documents: The state of each of its objects, as JSON.

    Example:
        >>> import numpy as np
        >>> counts = np.zeros(2)
        >>> before = Snapshot({"counts": counts})
        >>> counts += 1
        >>> before.restore()
        >>> counts
        array([0., 0.])
    """

    def __init__(
        self,
        state: State,
        only_random: bool = False,
        *,
        only_objects: bool = False,
        skip: Iterable[object] = (),
    ) -> None:
        self.inventory = inventory = Inventory(state)
        wanted = inventory.random if only_random else inventory.parts.keys()
        if skipped := set(map(id, skip)):
            held = [*inventory.parts.items(), *inventory.variables.items()]
            roots = [key for key, part in held if id(part) in skipped]
            wanted = {key for key in wanted if not keys.under(key, roots)}
        self._arrays: dict[str, np.ndarray] = {}
        self.documents = {
            key: capture(inventory, key, self._arrays) for key in inventory.objects if key in wanted
        }
        self._origins = Origins()
        self._origins.note(inventory, self.documents)
        held_now = places(inventory, self.documents, queued=True)
        self._shared = self._origins.shared(inventory, held_now)
        self._values = {
            key: variables(variable).read(variable)
            for key, variable in inventory.variables.items()
            if key in wanted and not only_objects
        }

    def restore(self, *, writers: bool = True) -> None:
        """Puts the values back. What the state has gained since is left alone.

        Args:
            writers: Take the writers back too.
        """
        inventory = self.inventory
        live = places(inventory, self.documents)
        filled = Filled(live, self._shared, self._origins.replaced(live, only_in_use=False))
        for key in in_order(inventory, self.documents):
            if writers or key not in inventory.writers:
                load(inventory, key, self.documents[key], self._arrays, filled)
                filled.write(for_good=True)
        for key, saved in self._values.items():
            variables(variable := inventory.variables[key]).assign(variable, saved)

    def tensors(self) -> dict[str, np.ndarray]:
        """What a checkpoint would store, by key. Do not change these arrays."""
        tensors = dict(self._arrays)
        for key, values in self._values.items():
            variable = self.inventory.variables[key]
            tensors |= variables(variable).stored(key, variable, values)
        return tensors


def capture(
    inventory: Inventory,
    key: str,
    arrays: dict[str, np.ndarray] | None,
    anchors: set[str] | None = None,
    taking: Taking = "copies",
) -> Any:
    """Returns the state of one object as JSON, and puts copies of its arrays into `arrays`.

    `anchors` receives the keys of what can be restored only if the program has made it by then.
    """
    item = inventory.objects[key]
    is_held = isinstance(item, Held)
    parts = inventory.nested if is_held else ()
    encoder = Encoder(arrays, frameworks.in_use(), is_held, parts, taking)
    is_optimizer = inventory.roles.get(key) == "optimizer"  # only PyTorch's have a state_dict
    state = (
        adapter("torch_optimizers").state_dict(item, inventory.parts)
        if is_optimizer
        else item.state_dict()
    )
    document = encoder.encode(state, key + keys.ARRAYS)
    if anchors is not None:
        anchors.update(encoder.anchors)
        if is_held:  # JAX's arrays cannot be restored into NumPy's, so the two are told apart.
            anchors.add(key + keys.ARRAYS if isinstance(item, Entry) else key)
    return document


def load(
    inventory: Inventory, key: str, document: Any, arrays: Mapping[str, np.ndarray], filled: Filled
) -> None:
    """Gives one object the state that `capture` returned. Its arrays wait in `filled`."""
    item = inventory.objects[key]
    is_held = isinstance(item, Held)
    # PyTorch's modules and optimizers move what they are given. A second copy might not fit.
    on_host = not is_held and key in inventory.roles
    needs_no_types = key in inventory.writers or inventory.roles.get(key) in ("random", GRADIENTS)
    like = item.state_dict() if is_held or not needs_no_types else None
    decoder = Decoder(arrays, frameworks.in_use(), filled if is_held else None, on_host)
    state = decoder.decode(document, like, key if has_places(item) else None)
    if inventory.roles.get(key) == "optimizer":
        adapter("torch_optimizers").load(item, state, inventory.parts)
    else:
        item.load_state_dict(state)


def in_order(inventory: Inventory, objects: Iterable[str]) -> list[str]:
    """The order in which to load objects.

    Listed arrays come first, as only they cannot be replaced. Generators follow the objects that
    might draw from them as they load, and writers come last.
    """
    return sorted(
        objects,
        key=lambda key: (
            key in inventory.writers,
            key in inventory.random,
            not is_array(inventory.parts[key]),
        ),
    )


def is_plain(value: Any) -> bool:
    """Whether a checkpoint can hold `value` as data, and give it back with its types.

    Variables, generators and most objects that have a `state_dict` are not plain. A `defaultdict`
    with a factory of its own is, though it gets that factory from the value that it replaces.
    """
    try:
        Encoder(None, frameworks.in_use(), in_place=True).encode(value, "")
    except CheckpointError:
        return False
    return True
