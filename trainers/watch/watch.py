"""Tells which values have changed, and saves and restores them."""

import contextlib
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from checkpointing import CheckpointError
from checkpointing.internal import is_plain, pack, unpack
from summaries.internal import MASK, mask_secrets
from trainers.watch.clocks import Clocks
from trainers.watch.digests import is_array
from trainers.watch.objects import Originals
from trainers.watch.places import Place
from trainers.watch.values import ABSENT, ATOMS, contents, differences, fingerprint, set_attribute

_SMALL_BYTES = 1 << 20


class Watch:
    """The values in some places. One counts as state once it has been seen to change.

    The others are settings or examples, which a restarted program provides again. Each attribute
    of a helper object is a value by itself, even one that the object gets later.

    Args:
        owner: An object of any class whose attributes count too, but for those in `skip`.
        known: The ids of objects that are saved elsewhere, with all that is in them.
        shared: The labels of values that the data may change too, as it will again after a
            restart. Only `watching` takes those for changed.

    Attributes:
        changed: The labels of the values that are state.
        originals: The objects that were there at the start.
    """

    def __init__(
        self,
        places: Iterable[Place] = (),
        *,
        owner: Any = None,
        skip: Collection[str] = (),
        known: Collection[int] = (),
        shared: Collection[str] = (),
    ) -> None:
        self._given, self._shared = (list(places), owner, skip, known), shared
        self.changed: set[str] = set()
        self.clocks = Clocks()
        self._first: dict[str, Any] = {}
        self._had: set[str] = set()
        self.take_stock()

    def take_stock(self) -> None:
        """Takes the objects that are there by now for those that every attempt makes."""
        self.originals = Originals(*self._given)
        self.rebase()

    def rebase(self) -> None:
        """Takes the values as they are for the program's own. Only later changes count."""
        values = {k: v for k, v in self.values().items() if k not in self.changed}
        self._before = self._fingerprints()
        self._had |= {label for label, value in values.items() if value is not ABSENT}
        self._first |= {k: self._copy(k, v) for k, v in values.items() if is_small(v)}

    def values(self) -> dict[str, Any]:
        return self.originals.values()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Notes what the code inside changes. It is quick enough to go around each batch."""
        before = self._fingerprints(quick=True)
        try:
            yield
        finally:
            self._note(before, self._fingerprints(quick=True))

    def notice(self) -> None:
        """Notes what has changed since the last look. Unlike `watching`, it looks at everything."""
        before, self._before = self._before, self._fingerprints()
        self._note(before, self._before, skip=self._shared)

    def forget(self, labels: Collection[str]) -> None:
        """For objects whose contents are saved elsewhere. Only their replacement is a change."""
        self.changed.difference_update(labels)
        self._first |= {label: {"original": True} for label in labels}

    @property
    def can_go_back(self) -> bool:
        """Whether it has a copy of each changed value as the program had made it."""
        return self.changed & self._had <= self._first.keys()

    @property
    def has_changed_shared(self) -> bool:
        return any(_is_under(label, self._shared) for label in self.changed)

    def state_dict(self, known: Collection[int] = (), *, variables: bool = False) -> dict[str, Any]:
        """Copies the changed values, and the state of the generators and the like among all.

        Under "lost" it lists the values that have changed and cannot be saved.

        Args:
            known: The ids of more generators and variables that are saved elsewhere.
            variables: Also copy TensorFlow's variables.
        """
        changed = {k: v for k, v in self.values().items() if k in self.changed and v is not ABSENT}
        copies = {k: self._copy(k, v) for k, v in changed.items() if not _is_secret(k, v)}
        return {
            "values": {label: copy for label, copy in copies.items() if copy},
            "parts": self.originals.save_parts(known, variables),
            "lost": [label for label, copy in copies.items() if not copy],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Fills an object that was changed in place, which others may share, and sets the rest."""
        saved = state.get("values", {})
        changed_later = {
            k: self._first[k] for k in self.changed - saved.keys() if self._first.get(k)
        }
        for label, copy in (changed_later | saved).items():
            self._put_back(label, copy)
        self.originals.load_parts(state.get("parts", {}))
        self.changed.update(saved)

    def _fingerprints(self, *, quick: bool = False) -> dict[str, Any]:
        helpers = self.originals.helper_ids
        values = (item for item in self.values().items() if item[0] not in self.changed)
        return {label: fingerprint(v, quick=quick, by_identity=helpers) for label, v in values}

    def _note(self, before: dict[str, Any], after: dict[str, Any], skip: Collection = ()) -> None:
        labels = [*differences(before, after), *after.keys() - before.keys()]
        self.changed.update(label for label in labels if not _is_under(label, skip))

    def _copy(self, label: str, value: Any) -> dict[str, Any] | None:
        originals = self.originals
        in_place = value is originals.by_label.get(label, ABSENT)
        if reading := self.clocks.save(label, value):
            return reading
        if isinstance(value, ATOMS) and not isinstance(value, np.generic):
            return {"atom": value}
        if not originals.is_inside(label, value):
            with contextlib.suppress(CheckpointError):
                return {"plain": pack(value), "in_place": in_place}
        with contextlib.suppress(CheckpointError, RecursionError):
            return {"objects": pack(originals.flatten(value)), "in_place": in_place}
        return None

    def _put_back(self, label: str, copy: Mapping[str, Any]) -> None:
        originals, live = self.originals, self.values().get(label, ABSENT)
        original = originals.by_label.get(label) if copy.get("in_place") else None
        if "original" in copy:
            value = originals.by_label[label]
        elif "plain" in copy:
            like = live if original is None else original
            value = unpack(copy["plain"], None if like is ABSENT else like, fill=like is original)
        elif "objects" in copy:
            value = originals.inflate(unpack(copy["objects"], None, fill=False), original)
        else:
            value = self.clocks.load(label, copy) if "clock" in copy else copy["atom"]
        if value is not live and value is not ABSENT:
            prefix, _, name = label.rpartition(".")
            if (place := originals.places.get(label)) and place.set:
                place.set(value)
            elif prefix in originals.helpers:
                set_attribute(originals.helpers[prefix], name, value)


def _is_under(label: str, roots: Collection[str]) -> bool:
    return any(label == root or label.startswith((f"{root}.", f"{root}[")) for root in roots)


def is_small(value: Any) -> bool:
    """Whether it is worth keeping a copy of, in case the run goes back to before its change."""
    parts = contents(value, quick=True)
    lengths = (len(x) if isinstance(x, list | dict) else 0 for x in parts)
    size = sum(map(_size, filter(is_array, parts))) + 1024 * sum(lengths)
    return value is not ABSENT and size < _SMALL_BYTES and (len(parts) > 1 or is_plain(value))


def _size(array: Any) -> int:
    """In bytes. A tensor of TensorFlow has no `nbytes`, and may have no known shape."""
    return getattr(array, "nbytes", None) or 4 * math.prod(size or 0 for size in array.shape or ())


def _is_secret(label: str, value: Any) -> bool:
    """A token that a client renews is no state of the run."""
    return isinstance(value, str) and mask_secrets(value, label.rpartition(".")[2]) == MASK
