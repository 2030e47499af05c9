"""The user's state as the manager is to see it, and the weights in it."""

import collections
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from checkpointing import CheckpointError
from checkpointing.internal import Entry, Inventory, is_plain
from trainers.errors import TrainingError
from trainers.frameworks import is_a, leaves
from trainers.own.sharded import refuse_sharded
from trainers.run.record import OWN
from trainers.watch import digests
from trainers.watch.values import attributes, contents, is_helper

FOUND = "found "
"""How the name starts of a model, an optimizer or a generator that the user has not listed."""


class State(MutableMapping):
    """A live view of the user's dict. The manager gets what it can restore, and the Watch the rest.

    Attributes:
        given: The user's dict.
        watched: Its names for plain values and helper objects, such as an environment.
        found: The parts that the loop uses and the dict lacks, by `FOUND` and their label.
        sources: The labels of the data whose position the run keeps.
    """

    def __init__(self, given: Any) -> None:
        if not isinstance(given, Mapping):
            raise TypeError(f'state is a {type(given).__name__}; give a dict: {{"model": model}}.')
        if OWN in given:
            raise ValueError(f"The name {OWN!r} in state is the run's own; choose another.")
        refuse_sharded({f"state[{name!r}]": value for name, value in given.items()})
        self.given: Any = given
        self.found: dict[str, Any] = {}
        self.sources: list[str] = []
        self.own: dict[str, Any] = {}
        self.watched = [name for name, value in given.items() if _is_watched(name, value)]

    def __getitem__(self, name: str) -> Any:
        return collections.ChainMap(self.found, self.own) if name == OWN else self.given[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self.given[name] = value

    def __delitem__(self, name: str) -> None:
        del self.given[name]

    def __iter__(self) -> Iterator[str]:
        return iter([*(name for name in self.given if name not in self.watched), OWN])

    def __len__(self) -> int:
        return len([*iter(self)])

    def holders(self) -> list[Any]:
        """The objects that hold the weights, by which a later block knows the same state again."""
        inventory = Inventory(self)
        keys = [*inventory.variables, *(k for k, x in inventory.roles.items() if x == "weights")]
        held = [x for key in keys for x in _holders(inventory, key) if not key.startswith(OWN)]
        return [x for x in held if type(x).__weakrefoffset__]


def _holders(inventory: Inventory, key: str) -> list[Any]:
    if isinstance(item := inventory.objects.get(key), Entry):
        return [leaf for _, leaf in leaves(item.state_dict())]
    return [inventory.parts[key]]


def _is_watched(name: str, value: Any) -> bool:
    try:
        inventory = Inventory({name: value})
        return not (inventory.variables or inventory.objects) and (value is None or is_plain(value))
    except CheckpointError:
        if not (is_plain(value) or is_helper(value.__class__)) or isinstance(value, np.ndarray):
            raise
    for part in filter(_is_opaque, contents(value, quick=True)):
        raise TrainingError(
            f"state[{name!r}] holds a {type(part).__name__}, whose insides Python cannot see.",
            "Wrap it in an object with state_dict and load_state_dict. If each epoch resets it "
            "with a seed and takes no run.batches, leave it out of the state.",
        )
    return True


def _is_opaque(value: Any) -> bool:
    """Whether it is an object of an extension module, such as a physics engine's world."""
    cls = value.__class__
    is_foreign = is_helper(cls) and cls.__new__ is not object.__new__ and not attributes(value)
    return cls.__name__ == "SwigPyObject" or (
        is_foreign and not isinstance(value, tuple | list | dict)
    )


def weights(inventory: Inventory, *, with_slots: bool) -> dict[str, Any]:
    """The arrays of floats that training goes on from, by key.

    Args:
        with_slots: Also those of optimizers.
    """
    roles = inventory.roles
    left_out = tuple(
        f"{k}/" for k, x in roles.items() if x == "metric" or (x == "optimizer" and not with_slots)
    )
    arrays = {k: x for k, x in inventory.variables.items() if not k.startswith(left_out)}
    for key, item in inventory.objects.items():
        if roles.get(key) == "weights" or (with_slots and roles.get(key) == "optimizer"):
            arrays |= leaves(item.state_dict(), key)
    return {k: x for k, x in arrays.items() if _is_float(x)}


def non_finite(inventory: Inventory) -> list[str]:
    """The keys of the weights and slots that hold NaN or infinity."""
    return [key for key, x in weights(inventory, with_slots=True).items() if not _is_finite(x)]


def _is_float(value: Any) -> bool:
    is_lazy = is_a(value, "torch.nn.parameter.UninitializedTensorMixin")
    return not is_lazy and hasattr(value, "shape") and "float" in str(getattr(value, "dtype", ""))


def _is_finite(array: Any) -> bool:
    if is_a(array, "torch.Tensor"):
        return bool(array.is_sparse or array.isfinite().all())
    return bool(np.isfinite(digests.as_numpy(array)).all())
