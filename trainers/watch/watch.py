"""Tells which values have changed, and saves and restores them."""

import contextlib
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from checkpointing import CheckpointError
from checkpointing.internal import Inventory, is_plain, pack, unpack
from trainers.watch.places import Place
from trainers.watch.values import (
    ABSENT,
    CONTAINERS,
    attributes,
    differences,
    fingerprint,
    is_helper,
    set_attribute,
)


class Watch:
    """The values in some places. One counts as state once it has been seen to change.

    The others are settings or examples, which a restarted program provides again.

    Attributes:
        places: By label.
        changed: The labels of the values that are state.
    """

    def __init__(self, places: Iterable[Place]) -> None:
        self.places = {place.label: place for place in places}
        self.changed: set[str] = set()
        self._original = self.values()  # The objects that a restarted program makes again.

    def values(self) -> dict[str, Any]:
        return {label: place.get() for label, place in self.places.items()}

    def fingerprints(self, *, quick: bool = False, skip: Collection[str] = ()) -> dict[str, Any]:
        values = self.values().items()
        return {label: fingerprint(v, quick=quick) for label, v in values if label not in skip}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Notes what the code inside changes. It is quick enough to go around each batch."""
        before = self.fingerprints(quick=True, skip=self.changed)
        yield
        self.changed.update(differences(before, self.fingerprints(quick=True, skip=self.changed)))

    def state_dict(self, known: Collection[int] = (), *, everything: bool = False) -> dict:
        """Copies the changed data, and the variables and generators in any other value.

        Under "lost" it lists the values that have changed and cannot be saved.

        Args:
            known: The ids of the variables that are saved elsewhere.
            everything: Copy the unchanged data too.
        """
        state: dict[str, Any] = {"data": {}, "helpers": {}, "parts": {}, "replaced": [], "lost": []}
        for label, value in self.values().items():
            is_original = value is self._original.get(label)
            is_wanted = everything or label in self.changed
            if value is ABSENT or (is_original and not is_wanted and label in self._original_data):
                continue
            if is_plain(value):
                state["data"] |= {label: pack(value)} if is_wanted else {}
                state["replaced"] += [label] if is_wanted and not is_original else []
            elif is_original and is_data(value):
                state["helpers"][label] = pack(attributes(value))
            else:
                state["parts"][label] = {
                    key: part.state_dict() if hasattr(part, "state_dict") else part.numpy()
                    for key, part in _parts(value).items()
                    if id(part) not in known
                }
                if label in self.changed and not hasattr(value, "state_dict"):
                    state["lost"].append(label)
        return state | {"changed": sorted(self.changed)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Fills an object that was changed in place, which others may share, and sets the rest."""
        values = self.values()
        for label, packed in state["data"].items():
            value = unpack(packed, values.get(label), fill=label not in state["replaced"])
            if value is not values.get(label, ABSENT):
                self.assign(label, value)
        for label, packed in state["helpers"].items():
            helper: Any = values.get(label)
            if is_helper(helper.__class__):
                for name, value in unpack(packed, attributes(helper), fill=True).items():
                    set_attribute(helper, name, value)
        for label, saved in state["parts"].items():
            for key, part in _parts(values.get(label)).items():
                if key in saved:
                    (getattr(part, "load_state_dict", None) or part.assign)(saved[key])
        self.changed.update(self.values().keys() & state["changed"])

    @functools.cached_property
    def _original_data(self) -> set[str]:
        """Spares each save a search for variables in what may be a whole data set."""
        return {label for label, value in self._original.items() if is_data(value)}

    def assign(self, label: str, value: Any) -> None:
        if (place := self.places.get(label)) and place.set:
            place.set(value)


class AttributeWatch(Watch):
    """All of one object's attributes but those in `skip`, even the ones that it gets later."""

    def __init__(self, owner: Any, skip: Collection[str]) -> None:
        self._owner, self._skip = owner, skip
        super().__init__([])
        self._before = self.fingerprints()

    def values(self) -> dict[str, Any]:
        shared = {
            name: value
            for cls in reversed(type(self._owner).__mro__)
            for name, value in vars(cls).items()
            if isinstance(value, (*CONTAINERS, np.ndarray)) and not name.startswith("__")
        }
        values = shared | attributes(self._owner)
        return {name: value for name, value in values.items() if name not in self._skip}

    def notice(self) -> None:
        """Notes what has changed since the last look. Unlike `watching`, it looks at everything."""
        before, self._before = self._before, self.fingerprints(skip=self.changed)
        self.changed.update(differences(before, self._before), self._before.keys() - before.keys())

    def note_setup(self) -> None:
        """Takes the objects that the owner has by now for ones that it makes in every attempt."""
        self.notice()
        self._original = self.values()
        self.changed = {name for name in self.changed if is_data(self._original.get(name))}
        self._before = self.fingerprints(skip=self.changed)

    def assign(self, label: str, value: Any) -> None:
        set_attribute(self._owner, label, value)


def is_data(value: Any) -> bool:
    """Whether it can be saved whole: a plain value, or a helper that holds only such values."""
    has_fields = is_helper(value.__class__) and not hasattr(value, "state_dict")
    return is_plain(value) or (has_fields and is_plain(attributes(value)))


def _parts(value: Any) -> dict[str, Any]:
    """The variables, random generators and objects with a `state_dict` in `value`."""
    try:
        inventory = Inventory({"part": value})
    except CheckpointError:
        return {}
    return inventory.variables | {
        key: part
        for key, part in inventory.objects.items()
        if key in inventory.random
        or (part is inventory.parts[key] and key not in inventory.writers)
    }
