"""Lets a Keras optimizer take on variables that it was not built for, as when a layer thaws."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import keras

from checkpointing.internal import Inventory
from trainers import keras_private


def outermost(inventory: Inventory) -> dict[str, keras.Optimizer]:
    """A state's optimizers by key, without those that another one wraps."""
    every = {
        key: part for key, part in inventory.parts.items() if isinstance(part, keras.Optimizer)
    }
    return {key: part for key, part in every.items() if key.rpartition("/")[0] not in every}


def unbuild(optimizer: keras.Optimizer) -> None:
    """Drops an optimizer's slots. Its rate and its count of iterations stay."""
    for part in Inventory({"optimizer": optimizer}).parts.values():
        if isinstance(part, keras.Optimizer):
            keras_private.unbuild(part)


def extend(optimizer: keras.Optimizer, more: Iterable[keras.Variable]) -> None:
    """Gives a built optimizer fresh slots for `more` variables, and keeps those that it has."""
    known = keras_private.optimized_variables(optimizer)
    ids = set(map(id, known))
    if not (new := [variable for variable in more if id(variable) not in ids]):
        return
    state = {"optimizer": optimizer, "variables": known + new}
    before = Inventory(state).variables
    unbuild(optimizer)
    with keras_private.optimizer_scope(optimizer), keras.name_scope(optimizer.name):
        optimizer.build(known + new)
    after = Inventory(state)
    for part in after.parts.values():
        averages = keras_private.moving_averages(part) if isinstance(part, keras.Optimizer) else ()
        for average, variable in zip(averages, known + new, strict=False):
            if average is not None:
                average.assign(keras.ops.copy(variable))
    for key, old in before.items():
        if after.variables[key] is not old:
            after.variables[key].assign(old)


def adopt(state: Mapping[str, Any], thawed: Iterable[keras.Variable]) -> None:
    """Gives each thawed variable that no optimizer knows to those that train its neighbours."""
    inventory = Inventory(state)
    paths = {
        optimizer: [
            (inventory.key_of(variable) or "").split("/")
            for variable in keras_private.optimized_variables(optimizer)
        ]
        for optimizer in outermost(inventory).values()
        if optimizer.built
    }
    shares: dict[keras.Optimizer, list] = {optimizer: [] for optimizer in paths}
    for variable in thawed:
        path = (inventory.key_of(variable) or "").split("/")
        nearness = {
            optimizer: max((_shared_length(path, p) for p in known), default=0)
            for optimizer, known in paths.items()
        }
        for optimizer, near in nearness.items():
            if near == max(nearness.values()):
                shares[optimizer].append(variable)
    for optimizer, variables in shares.items():
        extend(optimizer, variables)


def _shared_length(a: list[str], b: list[str]) -> int:
    return sum(itertools.takewhile(bool, map(str.__eq__, a, b)))
