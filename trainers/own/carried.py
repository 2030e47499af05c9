"""Saves and restores what a loop carries outside its state: totals, buffers and environments."""

import dataclasses
import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

from checkpointing import CheckpointError
from checkpointing.internal import Entry, Inventory, is_state
from trainers.errors import TrainingError
from trainers.frameworks import is_a
from trainers.own import hazards
from trainers.own.links import find_links, restore_links
from trainers.own.script import Script, keep_names, local_place
from trainers.own.sharded import refuse_sharded
from trainers.own.side import Side, attribute
from trainers.own.state import FOUND, State
from trainers.run.outside import refuse_lost
from trainers.sources.planned import distributed_sampler
from trainers.sources.reach import Reach
from trainers.watch import frames, liveness
from trainers.watch.description import is_authored
from trainers.watch.generators import global_generators
from trainers.watch.objects import Originals, belongs_to_process
from trainers.watch.places import Place
from trainers.watch.values import ABSENT, CONTAINERS, fingerprint, has_index, index_of, is_helper
from trainers.watch.watch import Watch, is_small


class Carried:
    """The values that one loop can reach. Those with a state of their own join `state.found`.

    Args:
        names: What `names` was when the checkpoint was saved, if there is one.

    Attributes:
        places: Where the values are.
        names: The label of each variable, by its place in the code, since it may be renamed.
        datasets: The `tf.data` stages that the loop can reach.
    """

    def __init__(
        self, script: Script, state: State, sides: Sequence[Side], names: Mapping[str, str]
    ) -> None:
        self._script, self._state, self._earlier_names = script, state, names
        state.found.clear()
        inventory = Inventory(state)
        places = script.places(_authored_models(inventory))
        self._variables = [(x.name, x) for x in places if script.is_variable(x)]
        self.names = keep_names(places, names)
        self.places = places + [_entry(state.given, name) for name in state.watched]
        self._inner: list[tuple[str, Place]] = []
        self._needed: set[str] = set()
        self._at_first_step: dict[str, Any] = {}
        self._data: Any = None
        self._labels: dict[int, str] = {}

        self._find(self.places)
        reach = Reach(script.function)
        self.datasets, inventory = reach.datasets, Inventory(state)
        held = {*map(id, [*inventory.parts.values(), *inventory.variables.values()])}
        held |= {*map(id, global_generators().values())}
        deep = (generator for generator in reach.generators if id(generator) not in held)
        state.found |= {f"{FOUND}generator {index}": x for index, x in enumerate(deep)}
        self._always_found = dict(state.found)

        inventory = Inventory(state)
        for side in sides:
            side.prepare(inventory)
        self._entries = self._bindable(inventory)
        self._containers = [
            k for k, x in state.items() if type(x) in (list, dict) and k not in inventory.objects
        ]
        self._attributes = [place for side in sides for place in side.attributes(inventory)]
        samplers = {x.label: distributed_sampler(x.get()) for x in self.places}
        self._attributes += [attribute(k, x, "epoch") for k, x in samplers.items() if x is not None]
        self._known = _ids_of_whole_parts(inventory) | {id(state.given)}
        watched = [self._filtered(place) for place in self.places] + self._attributes
        self._watch = Watch(watched, known=self._known)
        self._labels = {id(x): k for k, x in reversed(self._watch.originals.by_label.items())}

    def label_of(self, value: Any) -> str | None:
        """That of an object which the program had made before the loop."""
        return self._labels.get(id(value))

    # Within an epoch.

    def enter_pass(self, inside: Sequence[FrameType], data: Any) -> None:
        """Adds the variables of the functions between the inner loop and the outer one."""
        script, self._inner, self._data = self._script, [], data
        self._needed = script.needed_at(script.frame)
        for frame in inside:
            scope, path = frames.Scope(frame), frames.path_to(frame)
            assigned = set().union(*map(liveness.assigned, path[0].body)) if path else scope.own  # type: ignore[attr-defined]
            names = sorted(scope.own & assigned & (script.needed_at(frame) if path else scope.own))
            places = [local_place(scope, name) for name in names]
            self.names |= keep_names(places, self._earlier_names)
            for name, place in zip(names, places, strict=True):
                place.label = f"{inside.index(frame)}:{place.label}"
                self._inner.append((name, place))
        needed = [x for name, x in self._variables if name in self._needed] + [
            x for _, x in self._inner
        ]
        remade = [x for x in needed if self.label_of(x.get()) is None and x.get() is not data]
        self._find(remade)
        self._watch.originals.places |= {x.label: self._filtered(x) for _, x in self._inner}
        self._at_first_step = {x.label: fingerprint(x.get(), quick=True) for x in remade}

    def leave_pass(self) -> None:
        for _, place in self._inner:
            del self._watch.originals.places[place.label]
            self._watch.changed.discard(place.label)
        self._inner, self._needed, self._at_first_step, self._data = [], set(), {}, None
        self._state.found.clear()
        self._state.found |= self._always_found

    # Saving and restoring.

    def publish(self) -> list[str]:
        """Brings the state's pytrees up to date with their variables. Returns their names."""
        rebound = [key for key, (place, first) in self._entries.items() if place.get() is not first]
        for key in rebound:
            self._state.given[key] = self._entries[key][0].get()
        return rebound

    def state_dict(self) -> dict[str, Any]:
        """Raises `TrainingError` if the loop carries a value that cannot be saved."""
        rebound = self.publish()
        self._notice()
        self._watch.changed.update(place.label for _, place in self._inner)
        # All that has a state of its own is the manager's, or else is a loader.
        saved = self._watch.state_dict(self._labels.keys())
        self._refuse(saved.pop("lost"))
        indices = {x.label: index_of(x.get()) for x in self._iterators() if has_index(x.get())}
        values = {k: x for k, x in self._watch.values().items() if k in saved["values"]}
        variables = {place.label for _, place in self._variables + self._inner}
        return saved | {
            "rebound": rebound,
            "indices": indices,
            "links": find_links(values, variables),
        }

    def make_room(self, saved: Mapping[str, Any]) -> None:
        """Keeps a restore from filling the first pytrees, which other variables may still hold."""
        for key in self._entries.keys() & saved["rebound"]:
            self._state.given[key] = sys.modules["jax"].tree.map(
                lambda x: x, self._state.given[key]
            )

    def live_graphs(self) -> set[int]:
        """Of the tensors that the loop may yet read."""
        unread = {
            x.label for name, x in self._variables if name not in self._needed and len(x.code) < 2
        }
        values = (x for label, x in self._watch.values().items() if label not in unread)
        return hazards.live_graphs(values) if "torch" in sys.modules else set()

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """To be called once the state has been restored."""
        self._notice()
        self._watch.load_state_dict(saved)
        restore_links(saved["links"], self._watch.values(), self._watch.originals.places)
        for key in self._entries.keys() & saved["rebound"]:
            self._entries[key][0].set(self._state.given[key])  # type: ignore[misc]
        for place in self._iterators():
            if has_index(place.get()) and place.label in saved["indices"]:
                place.get().__setstate__(saved["indices"][place.label])

    def _notice(self) -> None:
        """A list or a dict of arrays that the manager fills needs no second copy."""
        watch, given = self._watch, self._state.given
        watch.notice()
        listed = {id(given.get(name)) for name in self._containers}
        values = {label: x for label, x in watch.values().items() if id(x) in listed}
        if all(x is watch.originals.by_label.get(label) for label, x in values.items()):
            watch.forget(values)

    def _refuse(self, lost: list[str]) -> None:
        script, values = self._script, self._watch.values()
        names = {place.label: name for name, place in self._variables}
        inner = {place.label for _, place in self._inner}
        for label in lost:
            now = fingerprint(values[label], quick=True)
            is_remade = self._at_first_step.get(label) == now or callable(values[label])
            if label in names:
                is_shared = any(len(x.code) > 1 for _, x in self._variables if x.label == label)
                is_dead = names[label] not in self._needed and not is_shared
                is_remade = is_remade and self._needed
                if names[label] not in script.carried and (is_dead or is_remade):
                    continue
            elif label in inner and is_remade:
                continue
            if _has_own_state(values[label]):
                raise TrainingError(
                    f"The loop puts a new {type(values[label]).__name__} into "
                    f"{names.get(label, label)}, which a restart would not make.",
                    "Make it before the loop, or in each epoch.",
                )
            codes = {code for _, x in self._inner for code in x.code}
            codes |= {code for place in self.places for code in place.code}
            refuse_lost("The loop", [names.get(label, label.rpartition(":")[2])], codes)
        for place in (x for x in self._iterators() if not has_index(x.get())):
            raise TrainingError(
                f"The loop reads an iterator of its own ({place.name}), which cannot be saved.",
                "Give it to run.batches itself, and break where an epoch ends. Or index a list by "
                "run.step.",
            )

    def _iterators(self) -> Iterator[Place]:
        """Those that the loop takes items from, across its rounds."""
        names = {place.label: name for name, place in self._variables}
        for place in [*self.places, *(x for _, x in self._inner)]:
            value, name = place.get(), names.get(place.label)
            is_opaque = isinstance(value, Iterator) and not (
                is_helper(type(value)) or is_state(value)
            )
            is_live = name is None or name in self._script.carried or name in self._needed
            is_data = value is self._data or self.label_of(value) in self._state.sources
            is_read = "next" in place.names or name in self._script.carried
            if is_opaque and is_live and is_read and not (is_data or belongs_to_process(value)):
                yield place

    def _filtered(self, place: Place) -> Place:
        """Hides a value that need not be saved, since nothing reads it or each start remakes it."""
        script = self._script
        name = next((name for name, x in self._variables if x is place), None)
        is_own = name in script.assigned and len(place.code) == 1
        is_temporary = is_own and name not in script.carried | script.read_later
        is_bound, first = any(place is x for x, _ in self._entries.values()), place.get()

        def get() -> Any:
            value = place.get()
            if is_bound or belongs_to_process(value):
                return ABSENT
            is_found = value is not first and any(value is x for x in self._state.found.values())
            if (is_found or value is self._data is not None) and self.label_of(value) is None:
                return ABSENT
            is_unread = is_temporary and name not in self._needed
            return ABSENT if is_unread and value is not first and not is_small(value) else value

        return dataclasses.replace(place, get=get)

    def _bindable(self, inventory: Inventory) -> dict[str, tuple[Place, Any]]:
        """For each pytree in the state, the variable that holds it too and gets its updates."""
        entries = {}
        for key, value in self._state.given.items():
            if isinstance(inventory.objects.get(key), Entry):
                holders = [
                    x
                    for name, x in self._variables
                    if x.get() is value and name in self._script.assigned
                ]
                if holders:  # Of several, such as a moving average, the first to be assigned.
                    order = [key, *self._script.assigned_in_order]
                    names = {id(place): name for name, place in self._variables}
                    entries[key] = min(holders, key=lambda x: order.index(names[id(x)])), value
        return entries

    def _find(self, places: list[Place]) -> None:
        """Adds the objects in these places that the manager can save, and that the state lacks."""
        inventory = Inventory(self._state)
        held = _ids_of_parts(inventory) | {*map(id, global_generators().values())}
        known = _ids_of_whole_parts(inventory) | {id(self._state.given)}
        values = Originals(places, None, (), known).by_label
        refuse_sharded({k: x for k, x in values.items() if not isinstance(x, CONTAINERS)})
        # Models come first, so that their variables are not found by themselves.
        for label, value in sorted(values.items(), key=lambda x: hasattr(x[1], "shape")):
            if id(value) not in held and _has_own_state(value) and not _only_wraps(value, held):
                self._state.found[FOUND + label] = value
                held |= _ids_of_parts(Inventory({"part": value}))


def _has_own_state(value: Any) -> bool:
    if is_a(value, "torch.Tensor"):
        return value.requires_grad and value.is_leaf
    is_nnx = any(base.__module__.startswith("flax.nnx") for base in type(value).__mro__)
    if not (is_state(value) or is_nnx) or is_a(value, "torch.utils.data.DataLoader"):
        return False
    try:
        Inventory({"part": value})
    except CheckpointError:
        return False
    return True


def _only_wraps(value: Any, held: set[int]) -> bool:
    """Whether it is a `DistributedDataParallel` around weights that are saved already."""
    modules = value.modules() if is_a(value, "torch.nn.Module") else ()
    is_wrapper = any(is_a(x, "torch.nn.parallel.DistributedDataParallel") for x in modules)
    return is_wrapper and held >= {*map(id, [*value.parameters(), *value.buffers()])}


def _authored_models(inventory: Inventory) -> list[Any]:
    """PyTorch keeps a module's children where the Watch would not look."""
    parts = list(inventory.parts.values())
    parts += [x for part in parts if is_a(part, "torch.nn.Module") for x in part.modules()]
    kinds = "torch.nn.Module", "keras.Layer", "tensorflow.Module"
    return [x for x in parts if is_a(x, *kinds) and is_authored(type(x).__module__)]


def _ids_of_parts(inventory: Inventory) -> set[int]:
    parts = [*inventory.parts.values(), *inventory.variables.values()]
    for module in [x for x in parts if is_a(x, "torch.nn.Module")]:
        parts += [*module.modules(), *module.parameters(), *module.buffers()]
    return set(map(id, parts))


def _ids_of_whole_parts(inventory: Inventory) -> set[int]:
    """Those that the manager saves with all that is in them. A model has plain attributes too."""
    objects = (k for k, item in inventory.objects.items() if not isinstance(item, Entry))
    parts = [inventory.parts[key] for key in [*objects, *inventory.variables]]
    modules = [part for part in parts if is_a(part, "torch.nn.Module")]
    tensors = [x for module in modules for x in (*module.parameters(), *module.buffers())]
    return {*map(id, [*parts, *tensors])} - {*map(id, modules)}


def _entry(state: Any, name: str) -> Place:
    put = functools.partial(state.__setitem__, name)
    return Place(f"state[{name}]", (), functools.partial(state.get, name, ABSENT), put)
