"""Describes what a loop of the user's own computes. There is no graph, so its code counts."""

import inspect
from collections.abc import Sequence
from typing import Any

from checkpointing.internal import Entry, Inventory
from trainers.frameworks import is_a
from trainers.own.script import Script
from trainers.own.side import Side
from trainers.own.state import State, weights
from trainers.run.identity import Start, measure
from trainers.run.record import OWN
from trainers.sources.arrays import Arrays
from trainers.watch.code import outline_of
from trainers.watch.description import Describer, Description, Parts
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

    def special(value: Any) -> str | Parts | None:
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


def start_of(inventory: Inventory, sides: Sequence[Side], seed: int | None) -> Start:
    """JAX's arrays are left out, since they are never random and so are part of the description."""
    arrays = weights(inventory, with_slots=False)
    measures = {
        k: measure(x)
        for k, x in arrays.items()
        if not k.startswith(OWN) and not is_a(x, "jax.Array")
    }
    seeds = [each for side in sides for each in side.start_seeds(inventory)]
    return Start(measures, seeds or ([] if seed is None else [seed]))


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
