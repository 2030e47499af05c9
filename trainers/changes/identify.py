"""Describes what a Keras or TensorFlow program computes, so that the Run can tell a change."""

import collections
import functools
import inspect
import sys
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import keras
import numpy as np

from checkpointing.internal import Inventory
from trainers import keras_private
from trainers.changes import hyperparameters
from trainers.checks.finite import OWNERS, owner_of
from trainers.frameworks import TENSORS, is_a, is_symbolic
from trainers.run.identity import STEP, Start, measure
from trainers.run.settings import is_rate
from trainers.seeding import current_seed, is_seeded
from trainers.sources.reach import Reach
from trainers.variables import (
    Variable,
    count_of,
    is_floating,
    is_generator_state,
    shape_of,
    value_of,
)
from trainers.watch import digests
from trainers.watch.description import Description, Entry, Parts, describe, is_authored
from trainers.watch.places import Place, find
from trainers.watch.steering import by_name, steers
from trainers.watch.values import is_helper


def describe_program(
    state: Mapping[str, Any],
    step: Mapping[str, Any],
    data: Any,
    evaluation: Mapping[str, Any],
    hooks: Mapping[str, Any],
) -> Description:
    """Describes a state and the code around it. Each mapping has the names that users know.

    Args:
        hooks: Those that can change the training.
    """
    inventory = Inventory(state)
    parts = {k: part for k, part in inventory.parts.items() if is_described(k, part, inventory)}
    saved = [
        key for key in inventory.parts if key in inventory.variables or key in inventory.objects
    ]
    known = {id(inventory.parts[key]): key for key in [*parts, *saved]} | {id(state): "the state"}
    known |= {id(variable): key for key, variable in inventory.variables.items()}
    special = functools.partial(describe_special, known)
    entries = describe(STEP.rstrip("/"), {**step, **parts}, special, known)
    entries |= describe("data", {"data": data}, special, known)
    known |= {id(data): "the data"} if data is not None else {}
    entries |= describe("evaluation", evaluation, special, known)
    for name, hook in hooks.items():
        entries |= describe("hooks", {name: hook}, special, known)
    return entries


def is_described(key: str, part: Any, inventory: Inventory) -> bool:
    """A model's metrics are made as it is built, so those go by what it was compiled with."""
    if isinstance(part, keras.Metric):
        return owner_of(inventory, key) is None
    is_saved_whole = key in inventory.objects and is_helper(part.__class__)
    return is_a(part, *OWNERS) or is_saved_whole


def describe_special(known: Collection[int], value: Any) -> str | Parts | None:
    if is_a(value, "keras.Variable", "tensorflow.Variable"):  # One that the state lacks.
        return "a generator" if is_generator_state(value) else digests.of_array(value_of(value))
    if is_symbolic(value):
        return "a tensor"
    if sys.modules.get("tensorflow"):
        from trainers.sources.description import describe_tensorflows

        if described := describe_tensorflows(value):
            return described
    if isinstance(value, keras.DTypePolicy):
        return value.name
    if isinstance(value, keras.Initializer):  # Only its class, as the weights tell the rest.
        return type(value).__name__
    if isinstance(value, keras.KerasTensor | keras.random.SeedGenerator):
        return type(value).__name__
    if isinstance(value, keras.Loss | keras.Metric):  # Many keep their arguments only in a dict.
        return Parts(None, {f".{k}": x for k, x in keras_private.wrapped_arguments(value).items()})
    if isinstance(value, keras.Layer):
        return Parts(None, _more_of_layer(value, is_saved=id(value) in known))
    return None


def _more_of_layer(layer: keras.Layer, *, is_saved: bool) -> dict[str, Any]:
    """What the arguments of its class do not show. The weights of a saved one may change."""
    parts = {"precision": layer.dtype_policy} | (
        {} if is_saved else keras_private.insides_of(layer)
    )
    if table := vars(layer).get("lookup_table"):
        parts["vocabulary"] = table
    if isinstance(layer, keras.layers.TorchModuleWrapper):
        modules = dict(layer.module.named_modules(prefix="module"))
        parts |= {name: x for name, x in modules.items() if not isinstance(x, keras.Layer)}
    if isinstance(layer, keras.Model):
        parts |= keras_private.compiled_with(layer)
        if wiring := keras_private.wiring(layer):
            parts["the wiring"] = Entry("", digests.digest(wiring))
    return parts


# The weights.


def start_of(inventory: Inventory) -> Start:
    """The weights as they are now."""
    weights = {
        key: measure(value_of(variable))
        for key, variable in inventory.variables.items()
        if is_floating(variable) and not is_rate(key)
        if not isinstance(owner_of(inventory, key), keras.Optimizer | keras.Metric)
    }
    return Start(weights, start_seeds(inventory) or [current_seed()] * is_seeded())


def start_seeds(inventory: Inventory) -> list[int]:
    """Those that the layers' weights were drawn with."""
    layers = (part for part in inventory.parts.values() if isinstance(part, keras.Layer))
    return [seed for layer in layers for seed in keras_private.drawn_seeds(layer)]


def telltale(inventory: Inventory) -> tuple[str, Variable] | None:
    """A small weight that training changes. Biases come last, as they start alike in all runs."""
    weights = [
        (key, variable)
        for key, variable in inventory.variables.items()
        if inventory.parts[key].trainable and is_floating(variable)
    ]
    return min(weights, key=lambda x: (len(shape_of(x[1])) < 2, count_of(x[1])), default=None)


# The values that code can reach.


def step_places(step: Any, inventory: Inventory) -> list[Place]:
    """Those of the step's own code, and of the user's layers and losses in the state."""
    parts = inventory.parts.values()
    layers = [x for x in parts if isinstance(x, keras.Layer) and is_authored(type(x).__module__)]
    models = [x for x in parts if isinstance(x, keras.Model)]
    losses = keras.tree.flatten([getattr(model, "loss", None) for model in models])
    methods = [model.compute_loss for model in models if model in layers]
    return find(step, *methods, *filter(callable, losses), *layers)


def is_outside(place: Place) -> bool:
    """Whether it is no part of a layer or an optimizer that checkpoints hold anyway."""
    if not (place.owners and is_a(place.owners[-1], *OWNERS)):
        return True
    value = place.get()
    kinds = np.ndarray | collections.deque | list | dict | None
    is_data = isinstance(value, kinds) or is_a(value, *TENSORS) or is_helper(value.__class__)
    return is_data and any(is_authored(x.__module__) for x in type(place.owners[-1]).__mro__)


def is_scratch(value: Any) -> bool:
    """Whether each attempt makes it for itself."""
    return callable(value) or is_symbolic(value)


def steering(
    observers: Iterable[Any],
    step: Any,
    state: Mapping[str, Any],
    data: Any,
    also_read: Collection = (),
) -> dict[str, Any]:
    """By name, those of some hooks or callbacks that can change the training."""
    if not (observers := list(observers)):
        return {}
    inventory = Inventory(state)
    places = [*step_places(step, inventory), *Reach(data).authored_places]
    values = {id(place.get()) for place in places}
    read = {x.name for x in places if not (callable(x.get()) or inspect.ismodule(x.get()))}
    read |= {key.rpartition("/")[2] for key in hyperparameters.attributes(inventory)}
    read |= {*also_read}
    return by_name(x for x in observers if steers(_methods(x), read, is_shared=id(x) in values))


def _methods(observer: Any) -> list[Any]:
    if not isinstance(observer, keras.callbacks.Callback):
        return [observer if inspect.isroutine(observer) else observer.__call__, observer]
    classes = [x for x in type(observer).__mro__ if x not in keras.callbacks.Callback.__mro__]
    names = [name for cls in classes for name, x in vars(cls).items() if inspect.isfunction(x)]
    given = [value for value in vars(observer).values() if inspect.isroutine(value)]
    return [*(getattr(observer, name) for name in names if name != "__init__"), *given]
