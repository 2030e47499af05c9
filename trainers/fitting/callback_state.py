"""What a Keras callback remembers: its attributes, and what it changes outside itself."""

import contextlib
import copy
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from checkpointing.internal import is_plain
from trainers.checks.audit import is_advanced
from trainers.fitting import format2, keras_internals
from trainers.frameworks import is_a
from trainers.run.outside import refuse_lost
from trainers.watch.clocks import may_be_of_process
from trainers.watch.places import Place, find
from trainers.watch.watch import Watch


def hooks_of(callback: keras.callbacks.Callback) -> list[Callable]:
    """Its `on_` methods, and the functions that it was given."""
    methods = [getattr(callback, name) for name in dir(type(callback)) if name.startswith("on_")]
    given = [x for x in vars(callback).values() if callable(x) and not isinstance(x, keras.Layer)]
    return methods + given


class CallbackState:
    """Saves a callback by its own `state_dict`, or else by what is seen to change.

    Args:
        matters: It can change the training, so it is refused if its state cannot be saved.

    Attributes:
        outside: The globals, closures and attributes of others that the callback's code names. Call
            the callback inside its `watching`, since what the data changes there is no state: a
            resume makes the data do that again.
        names_variables: That code names a variable, which it may assign at any time.
    """

    def __init__(self, callback: keras.callbacks.Callback, name: str, *, matters: bool) -> None:
        self._callback, self._who, self._matters = callback, f"The callback {name}", matters
        self._saves_itself = all(hasattr(callback, x) for x in ("state_dict", "load_state_dict"))
        remade = [v for kind, v in keras_internals.NOT_STATE.items() if isinstance(callback, kind)]
        self._own = Watch(owner=callback, skip=set().union(*remade))
        self.outside, self.names_variables = Watch(), False
        self._code: set[types.CodeType] = set()

    @property
    def has_set_values(self) -> bool:
        """Whether it has changed more outside than lists in variables, which are mostly logs."""
        values = self.outside.values() if self.outside.changed else {}
        return any("." in x or not isinstance(values.get(x), list) for x in self.outside.changed)

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        """Surrounds each call of the callback."""
        with self.outside.watching(), self._own.clocks.watching(vars(self._callback)):
            yield

    def begin(self, saved: Mapping[str, Any]) -> None:
        """Follows `on_train_begin`. It restores the outside now too, as the data is opened next."""
        if self._saves_itself:
            return
        own = self._own
        own.notice()
        values = own.values()
        kept = (label for label in own.changed if not may_be_of_process(values.get(label)))
        own.changed = {label for label in kept if is_plain(values.get(label))}
        own.take_stock()  # The other objects that it has by now, it makes in every attempt.
        places = find(*hooks_of(self._callback))
        self._code = {code for place in places for code in place.code if self._matters}
        refuse_lost(self._who, [place.label for place in places if is_advanced(place)], self._code)
        variables = (is_a(place.get(), "keras.Variable", "tensorflow.Variable") for place in places)
        self.names_variables = any(variables)
        known = {
            id(value)
            for value in own.values().values()
            if not is_plain(value) or hasattr(value, "__setitem__")
        }
        self.outside = Watch(filter(_is_outside, places), known=known)
        if "outside" in saved:
            self.outside.load_state_dict(format2.upgrade(saved["outside"]))

    def state_dict(self, known: Collection[int]) -> dict[str, Any]:
        """Leaves out the variables and generators whose ids are `known`."""
        if self._saves_itself:
            return {"own": copy.deepcopy(self._callback.state_dict())}
        self._own.notice()
        state = self._own.state_dict(known, variables=True)
        state["outside"] = self.outside.state_dict(known, variables=True)
        refuse_lost(self._who, state.pop("lost") + state["outside"].pop("lost"), self._code)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "own" not in state:
            self._own.notice()
            self._own.load_state_dict(format2.upgrade(state))
            self.outside.load_state_dict(format2.upgrade(state["outside"]))
        elif self._saves_itself:
            self._callback.load_state_dict(state["own"])


def _is_outside(place: Place) -> bool:
    """Whether a value is not saved with a layer, an optimizer or a callback, and is no code."""
    holder = place.owners[-1] if place.owners else None
    if isinstance(holder, keras.Layer):
        return isinstance(place.get(), np.ndarray)
    return not (
        isinstance(holder, keras.Optimizer | keras.callbacks.Callback)
        or isinstance(place.get(), types.ModuleType | type | keras.callbacks.Callback)
    )
