"""Saves what a callback changes outside itself: globals, closures, and attributes of others."""

import contextlib
import itertools
import types
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainers import closures
from trainers.fitting import attributes

_SAMPLE = 64


class Surroundings:
    """The values that a callback's own code names, other than its attributes.

    One of them is the callback's state once it has changed during a call of the callback. What the
    data changes is not, since a resume makes the data do that again.

    Attributes:
        names_variables: Its code names a TensorFlow variable, which it may assign at any time.
    """

    def __init__(self, callback: keras.callbacks.Callback) -> None:
        hooks = [getattr(callback, name) for name in dir(type(callback)) if name.startswith("on_")]
        code = [*hooks, *filter(callable, attributes.of(callback, {"_model"}).values())]
        found = [reference for function in code for reference in closures.references(function)]
        self.names_variables = any(isinstance(x.get(), tf.Variable | keras.Variable) for x in found)
        self._places = {
            x.label: x
            for x in found
            if is_outside(x) and not any(map(attributes.is_saved_whole, x.owners))
        }
        self._remade = self._values()
        self._changed: set[str] = set()

    @property
    def has_set_values(self) -> bool:
        """Whether it has changed more than lists in variables, which are mostly logs."""
        places = (self._places[name] for name in self._changed)
        return any(place.owners or not isinstance(place.get(), list) for place in places)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        before = {k: _glance(x.get()) for k, x in self._places.items() if k not in self._changed}
        yield
        self._changed |= {k for k, was in before.items() if _glance(self._places[k].get()) != was}

    def state_dict(self, known: set[int]) -> dict[str, Any]:
        """Under "lost", it names the values that have changed and cannot be saved."""
        return attributes.save(self._values(), self._changed, self._changed, self._remade, known)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        values = self._values()
        for name, value in attributes.load(state, values).items():
            if name in values and value is not values[name]:
                self._places[name].set(value)
        self._changed |= values.keys() & {*state["plain"], *state["records"]}

    def _values(self) -> dict[str, Any]:
        return {name: place.get() for name, place in self._places.items()}


def is_outside(place: closures.Reference) -> bool:
    """Whether it can be assigned, and is not saved with a layer, an optimizer or a callback."""
    holder = place.owners[-1] if place.owners else None
    return place.can_be_set and not (
        isinstance(holder, keras.Layer | keras.Optimizer | keras.callbacks.Callback)
        or isinstance(place.get(), types.ModuleType | type | keras.callbacks.Callback)
    )


def _glance(value: Any, depth: int = 3) -> Any:
    """Like `attributes.mark`, but from a sample, as it is taken around each batch."""
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return id(value), value.flat[:: value.size // _SAMPLE**2 + 1].tobytes()
    if isinstance(value, attributes.CONTAINERS):
        items = itertools.islice(value.values() if isinstance(value, dict) else value, _SAMPLE)
        return len(value), [_glance(item, depth - 1) for item in items if depth]
    if depth and attributes.is_users_own(value):
        return id(value), _glance(getattr(value, "__dict__", None), depth)
    return attributes.mark(value, 0)
