"""What a Keras callback remembers: its attributes, and what it changes outside itself."""

import copy
import types
from collections.abc import Collection, Mapping
from typing import Any

import keras
import tensorflow as tf

from trainers.fitting import format2, keras_internals
from trainers.watch.places import Place, find
from trainers.watch.watch import AttributeWatch, Watch, is_data


class CallbackState:
    """Saves a callback by its own `state_dict`, or else by what is seen to change.

    Attributes:
        outside: The globals, closures and attributes of others that the callback's code names. Call
            the callback inside its `watching`, since what the data changes there is no state: a
            resume makes the data do that again.
        names_variables: That code names a TensorFlow variable, which it may assign at any time.
    """

    def __init__(self, callback: keras.callbacks.Callback) -> None:
        self._callback = callback
        self._saves_itself = all(hasattr(callback, x) for x in ("state_dict", "load_state_dict"))
        remade = [v for kind, v in keras_internals.NOT_STATE.items() if isinstance(callback, kind)]
        self._own = AttributeWatch(callback, skip=set().union(*remade))
        self.outside, self.names_variables = Watch([]), False

    @property
    def has_set_values(self) -> bool:
        """Whether it has changed more outside than lists in variables, which are mostly logs."""
        places = (self.outside.places[label] for label in self.outside.changed)
        return any(place.owners or not isinstance(place.get(), list) for place in places)

    def begin(self, saved: Mapping[str, Any]) -> None:
        """Follows `on_train_begin`. It restores the outside now too, as the data is opened next."""
        if self._saves_itself:
            return
        self._own.note_setup()
        callback, own = self._callback, self._own.values().values()
        hooks = [getattr(callback, name) for name in dir(type(callback)) if name.startswith("on_")]
        places = find(*hooks, *filter(callable, own))
        self.names_variables = any(
            isinstance(x.get(), tf.Variable | keras.Variable) for x in places
        )
        self.outside = Watch(_outside(places, own))
        if "outside" in saved:
            self.outside.load_state_dict(format2.upgrade(saved["outside"]))

    def state_dict(self, known: Collection[int], *, everything: bool = False) -> dict[str, Any]:
        """Takes the arguments of `Watch.state_dict`, and has its "lost"."""
        if self._saves_itself:
            return {"own": copy.deepcopy(self._callback.state_dict()), "lost": []}
        self._own.notice()
        state = self._own.state_dict(known, everything=everything)
        state["outside"] = self.outside.state_dict(known)
        state["lost"] += state["outside"].pop("lost")
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "own" not in state:
            self._own.load_state_dict(format2.upgrade(state))
            self.outside.load_state_dict(format2.upgrade(state["outside"]))
        elif self._saves_itself:
            self._callback.load_state_dict(state["own"])


def is_outside(place: Place) -> bool:
    """Whether a value is not saved with a layer, an optimizer or a callback, and is no code."""
    holder = place.owners[-1] if place.owners else None
    return not (
        isinstance(holder, keras.Layer | keras.Optimizer | keras.callbacks.Callback)
        or isinstance(place.get(), types.ModuleType | type | keras.callbacks.Callback)
    )


def _outside(places: list[Place], own: Collection[Any]) -> list[Place]:
    """Leaves out the parts of data that is saved whole, and what could not be put back."""
    whole = {id(value) for value in own if is_data(value)}
    outside = []
    for place in filter(is_outside, places):
        if whole.isdisjoint(map(id, place.owners)):
            is_new_data = id(place.get()) not in whole and is_data(place.get())
            whole |= {id(place.get())} if is_new_data else set()
            outside += [place] if place.set or is_new_data else []
    return outside
