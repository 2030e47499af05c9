"""Puts one checkpoint into a live state: all of it, or nothing."""

import contextlib
import functools
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

import numpy as np

from checkpointing.errors import MismatchError, describe, mismatch
from checkpointing.format import keys
from checkpointing.format.dtypes import Spec
from checkpointing.format.filling import Filled
from checkpointing.format.manifest import Manifest
from checkpointing.state import frameworks
from checkpointing.state.frameworks import adapter
from checkpointing.state.identity import places
from checkpointing.state.inventory import GRADIENTS, Inventory
from checkpointing.state.python import Held
from checkpointing.state.snapshot import capture, in_order, load

_UNEXPECTED = "unexpected, saved but not in this state"
_OWN_STATE_ONLY = ("torch.", "trainers.")  # the modules whose objects load nothing else


class Restoration:
    """Pairs a checkpoint with a live state. Only `apply` changes a value.

    Args:
        with_writers: The run goes on from this checkpoint, so its writers go back too.

    Attributes:
        live: What the state holds.
    """

    def __init__(
        self,
        take_inventory: Callable[[Manifest], Inventory],
        manifest: Manifest,
        specs: Mapping[str, Spec],
        selection: keys.Selection,
        with_writers: bool,
    ) -> None:
        self._take_inventory, self._manifest, self._specs = take_inventory, manifest, specs
        self._selection, self._with_writers = selection, with_writers
        self.live = take_inventory(manifest)
        self._unbuilt = self._buildable_optimizers()

    def prepare(self, where: str) -> None:
        """Builds the optimizers that the checkpoint has slots for, or raises MismatchError."""
        problems = self.mismatches()
        if self._unbuilt and not problems:
            for key, variables in self._unbuilt.items():
                adapter("keras").build_optimizer(self.live.parts[key], variables)
            self.live, self._unbuilt = self._take_inventory(self._manifest), {}
            problems = self.mismatches()
        if problems:
            extra = [key for key, problem in problems.items() if problem == _UNEXPECTED]
            how = "warm_start(..., skip=[...]) loads the rest"
            if len(extra) == len(problems):
                how = "restore(only=[...]) loads the parts that you name"
            remedy = how_to_build(self.live, extra) or f"Use another folder. In Python, {how}."
            raise mismatch(where, list(problems.items()), remedy)

    def apply(self, tensors: Mapping[str, np.ndarray]) -> None:
        documents = {key: self._manifest.objects[saved] for key, saved in self._objects().items()}
        # Gradients are on their way to an optimizer. They would disturb one that starts afresh.
        optimizers = [key for key, role in self._manifest.roles.items() if role == "optimizer"]
        goes_on = not optimizers or self._selection.among(optimizers, self._manifest.aliases)
        gradients = (key for key, role in self.live.roles.items() if role == GRADIENTS)
        for key, saved in self._pair(gradients).items():
            documents[key] = self._manifest.objects.get(saved, {}) if goes_on else {}
        filled = Filled(
            places(self.live, documents), self._manifest.shared, self._manifest.replaced
        )
        put(self.live, self._variables(), documents, tensors, filled)

    def _pair(self, live: Iterable[str]) -> dict[str, str]:
        """For each selected live key, the key under which the checkpoint would have it."""
        chosen = self._selection.among(live, self.live.aliases)
        return {key: keys.resolve(key, self._manifest.aliases) for key in chosen}

    def _variables(self) -> dict[str, str]:
        return self._pair(self.live.variables)

    def _objects(self) -> dict[str, str]:
        live = self.live
        paired = self._pair(self._compared(live.objects, live.writers, live.roles))
        return {
            key: saved
            for key, saved in paired.items()
            # Format 1 stored nothing of an empty collection.
            if saved in self._manifest.objects or not _is_empty_collection(live.parts[key])
        }

    def _compared(
        self, objects: Iterable[str], writers: Container[str], roles: Mapping[str, str]
    ) -> list[str]:
        """The keys of the objects that both sides must have. Gradients may be absent."""
        wanted = (key for key in objects if self._with_writers or key not in writers)
        return [key for key in wanted if roles.get(key) != GRADIENTS]

    def _buildable_optimizers(self) -> dict[str, list[Any]]:
        """Optimizers that were built when saved and are not now, with the variables they had."""
        buildable, live = {}, self.live
        optimizers = (key for key, role in live.roles.items() if role == "optimizer")
        for key, saved in self._pair(k for k in optimizers if k not in live.objects).items():
            if not live.parts[key].built:
                owners = self._manifest.optimizers.get(saved, [])
                owners = [keys.resolve(owner or "", live.aliases) for owner in owners]
                if owners and all(owner in live.variables for owner in owners):
                    buildable[key] = [live.parts[str(owner)] for owner in owners]
        return buildable

    def mismatches(self) -> dict[str, str]:
        """What does not fit, by key. The slots of optimizers that can be built are passed over."""
        manifest, live, selection = self._manifest, self.live, self._selection
        variables, objects = self._variables(), self._objects()
        saved_objects = self._compared(manifest.objects, manifest.logs, manifest.roles)
        unexpected = {*filter(keys.is_variable, self._specs)}.difference(variables.values())
        unexpected |= set(saved_objects).difference(objects.values())

        problems = [
            (key, f"saved from a {manifest.classes[key]}, now a {name}")
            for key in selection.among(live.classes, live.aliases)
            if manifest.classes.get(key, name := live.classes[key]) != name
        ]
        stateful = [key for key in (*variables, *objects) if key not in live.random]
        problems += [
            (key, reason)
            for key, reason in live.doubts.items()
            if any(keys.under(part, [key]) for part in stateful)
        ]
        takers: dict[str, str] = {}
        for key, saved in variables.items():
            if saved not in self._specs:
                problems.append((key, "missing from the checkpoint"))
            elif takers.setdefault(saved, key) != key:
                problems.append((key, f"was shared with {takers[saved]}, and no longer is"))
            elif problem := live.misfit(key, self._specs[saved]):
                problems.append((key, problem))
        problems += [
            (key, "missing from the checkpoint")
            for key, saved in objects.items()
            if saved not in manifest.objects
        ]
        extra = selection.among(sorted(unexpected), manifest.aliases)
        extra = [key for key in extra if not keys.under(key, self._unbuilt)]
        problems += [(key, _UNEXPECTED) for key in extra]
        problems += [
            (prefix, "named in `only`, but no part of this state")
            for prefix in selection.only or ()
            if keys.resolve(prefix, live.aliases) not in live.parts
            and not any(keys.under(key, [prefix]) for key in live.parts)
        ]
        return dict(problems)


def put(
    live: Inventory,
    variables: Mapping[str, str],
    documents: Mapping[str, Any],
    tensors: Mapping[str, np.ndarray],
    filled: Filled | None = None,
) -> None:
    """Gives objects their `documents`, and `variables` the tensors that they map to."""
    # Objects go first, since only they can still refuse.
    filled = filled or Filled()
    order, rehearsed = in_order(live, documents), []
    readers = {key for key in order if _may_read_others(live, key)}
    with contextlib.ExitStack() as undo:
        undo.callback(filled.undo)
        for key in order:
            item = live.objects[key]
            is_held = isinstance(item, Held)
            if key in readers:
                readers.remove(key)
                filled.write(for_good=False)
            if live.roles.get(key) == "weights" and not (is_held or readers):
                rehearsed.append(adapter("torch_modules").Loading(item, documents[key], tensors))
                undo.callback(rehearsed[-1].undo)
                attempt = rehearsed[-1].rehearse
            else:
                arrays: dict[str, np.ndarray] = {}
                before = capture(live, key, arrays, taking="originals" if is_held else "copies")
                undo.callback(load, live, key, before, arrays, Filled())
                attempt = functools.partial(load, live, key, documents[key], tensors, filled)
            try:
                attempt()
            except Exception as error:
                raise MismatchError(
                    f"{key!r} refused its saved state, so nothing was restored: {describe(error)}",
                    [key],
                ) from error
        undo.pop_all()
    filled.write(for_good=True)
    for loading in rehearsed:
        loading.finish()
    for key, saved in variables.items():
        copies = [tensors[saved]]
        while (name := f"{saved}{keys.REPLICA}{len(copies)}") in tensors:
            copies.append(tensors[name])
        frameworks.variables(variable := live.variables[key]).assign(variable, copies)
    if variables:
        adapter("keras").refresh(live.parts, variables)


def how_to_build(live: Inventory, homeless: Iterable[str]) -> str | None:
    """The remedy, if some of these saved keys belong to a Keras object that is not built yet."""
    return adapter("keras").how_to_build(live.parts, homeless) if sys.modules.get("keras") else None


def _may_read_others(live: Inventory, key: str) -> bool:
    """Whether an object's `load_state_dict` is the user's, which may count on those before it."""
    item = live.objects[key]
    if isinstance(item, Held) or key in live.roles or key in live.writers:
        return False
    return not str(getattr(item.load_state_dict, "__module__", "")).startswith(_OWN_STATE_ONLY)


def _is_empty_collection(value: Any) -> bool:
    return isinstance(value, deque | defaultdict | Counter) and not value
