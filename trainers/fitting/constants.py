"""The Python numbers that a model's code reads from outside it, and that a callback changes."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from trainers import closures
from trainers.fitting import keras_internals, surroundings

_NUMBERS = (int, float, np.number)


class Constants:
    """Such as a global in a loss function, or an attribute of a `Loss`.

    A trace fixes them, and a restart traces at another time. So for the two to agree, each change
    must be saved and must take effect.
    """

    def __init__(self, model: keras.Model) -> None:
        steps = model.train_step, model.test_step, model.compute_loss
        losses = keras.tree.flatten(getattr(model, "loss", None))
        places = {
            (place.label, *map(id, place.owners)): place
            for code in (*steps, *losses, *keras_internals.layers_of(model))
            for place in closures.references(code)
            if isinstance(place.get(), _NUMBERS) and surroundings.is_outside(place)
        }
        self._places: dict[str, closures.Reference] = {}
        for place in places.values():
            name = place.label
            while name in self._places:
                name += "'"
            self._places[name] = place
        self._changed: set[str] = set()

    def read(self) -> dict[str, Any]:
        return {name: place.get() for name, place in self._places.items()}

    def notice(self, before: Mapping[str, Any]) -> list[str]:
        """Takes in, and names, those that have changed since they were `read`."""
        now = {name: value for name, value in self.read().items() if isinstance(value, _NUMBERS)}
        changed = [name for name, value in now.items() if repr(value) != repr(before[name])]
        self._changed.update(changed)
        return changed

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in self.read().items() if name in self._changed}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in state.keys() & self._places.keys():
            self._places[name].set(state[name])
            self._changed.add(name)
