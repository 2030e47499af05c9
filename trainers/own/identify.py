"""Describes what a loop of the user's own computes. There is no graph, so its code counts."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from checkpointing.internal import Entry, Inventory
from trainers import draws
from trainers.frameworks import is_a
from trainers.own.script import Script
from trainers.own.side import Side
from trainers.own.state import State, weights
from trainers.run.identity import Start, measure
from trainers.run.record import OWN
from trainers.sources.arrays import Arrays
from trainers.watch.description import Describer, Description, Parts
from trainers.watch.digests import is_array
from trainers.watch.outline import outline_of
from trainers.watch.places import find
from trainers.watch.values import is_helper

_DATA = (
    *("torch.utils.data.DataLoader", "torch.utils.data.Dataset"),
    *("tensorflow.data.Dataset", "keras.utils.PyDataset"),
)


def describe_loop(script: Script, state: State, sides: Sequence[Side]) -> Description:
    """The state's parts go by their keys. All else goes by its place in the code."""
    inventory = Inventory({name: state[name] for name in state.given if name not in state.watched})
    found = Inventory(state.found)
    parts = {
        key: item.state_dict() if isinstance(item := inventory.objects.get(key), Entry) else part
        for key, part in inventory.parts.items()
        if any(side.is_described(key, inventory) for side in sides) or _has_settings(key, inventory)
    }
    saved = [*parts, *inventory.variables, *inventory.objects]
    known = {id(inventory.parts[key]): key for key in saved} | {id(state.given): "the state"}
    known |= {id(variable): key for key, variable in inventory.variables.items()}
    # Starting weights may be random, and are judged by themselves.
    known |= dict.fromkeys(map(id, _weights_in(found) + _weights_in(inventory)), "a weight")

    arrays = [x for x in weights(inventory, with_slots=False).values() if not is_a(x, "jax.Array")]
    layouts = [{*x.state_dict()} for x in inventory.parts.values() if is_a(x, "torch.nn.Module")]
    layouts = list(filter(None, layouts))

    def special(value: Any) -> str | Parts | None:
        if isinstance(value, Mapping) and {*value} in layouts:
            return "a copy of the weights"
        if is_array(value) and id(value) not in known and _is_copy(value, arrays):
            return "a weight"
        return next(filter(None, (side.describe(known, value) for side in sides)), None)

    parts |= {name: state.given[name] for name in state.watched}
    describer = Describer(special, known, [script.function, *parts.values()])
    for key, part in parts.items():
        describer.add(f"state/{key.replace('/', '.')}", key, part, is_root=True)
    known |= {id(part): key for key, part in parts.items() if is_helper(part.__class__)}
    for index, (name, data) in enumerate(_data_in(script)):
        describer.add(f"data/{index}", f"data ({name})", data)
        known[id(data)] = "the data"
    describer.add("loop", "the loop", script.function)
    return describer.entries


def start_of(inventory: Inventory, sides: Sequence[Side], values: Iterable[Any]) -> Start:
    """The weights that are not left to chance. `values` are the script's variables."""
    generators = (x for x in values if isinstance(x, np.random.Generator))
    entropies = [getattr(x.bit_generator.seed_seq, "entropy", 0) for x in generators]
    has_drawn = bool(draws.moved_since_import()) and not draws.numpy_is_seeded()
    is_fixed = not (has_drawn or any(isinstance(x, int) and x > 2**64 for x in entropies))
    has_seed = any(side.seed() is not None for side in sides)
    measures = {
        key: measure(array)
        for key, array in weights(inventory, with_slots=False).items()
        if not key.startswith(OWN)
        if (is_fixed if isinstance(array, np.ndarray) or is_a(array, "jax.Array") else has_seed)
    }
    seeds = [each for side in sides for each in side.start_seeds(inventory)]
    return Start(measures, seeds or [0])


def _is_copy(value: Any, arrays: list[Any]) -> bool:
    same = [x for x in arrays if type(x) is type(value) and x.shape == value.shape]
    return any(0 != measure(x) == measure(value) for x in same if x.dtype == value.dtype)


def _has_settings(key: str, inventory: Inventory) -> bool:
    """As a scheduler has, or an object of the user's with a `state_dict`."""
    part = inventory.parts[key]
    return inventory.objects.get(key) is part and key not in {*inventory.writers, *inventory.random}


def _weights_in(inventory: Inventory) -> list[Any]:
    parts = [*inventory.parts.values()]
    modules = [part for part in parts if is_a(part, "torch.nn.Module")]
    trained = [part for part in parts if getattr(part, "requires_grad", False) is True]
    variables = [x for key, v in inventory.variables.items() for x in (v, inventory.parts[key])]
    return [*trained, *variables, *(x for module in modules for x in module.parameters())]


def _data_in(script: Script) -> list[tuple[str, Any]]:
    """Only for data does a path stand for its file, as the loop may write other files."""
    order = outline_of(script.function.__code__).names
    places = [
        x for x in find(script.function) if (not x.owners and x.name in script.scope) or x.owners
    ]
    places.sort(key=lambda x: order.index(x.name) if x.name in order else len(order))
    data = {
        id(value): (place.label, value)
        for place in places[::-1]
        if is_a(value := place.get(), *_DATA)
        or isinstance(value, Arrays)
        or inspect.isgenerator(value)
        or (script.is_variable(place) and place.name in script.data_names)
    }
    return sorted(data.values(), key=lambda x: [place.label for place in places].index(x[0]))
