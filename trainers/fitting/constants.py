"""The Python values that a model's code reads from outside it, and that a callback changes."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from trainers.fitting import keras_internals
from trainers.fitting.callback_state import is_outside
from trainers.watch.places import find
from trainers.watch.values import differences
from trainers.watch.watch import Watch

_KINDS = (int, float, str, np.number)


class Constants:
    """Numbers and strings such as a global in a loss function, or an attribute of a `Loss`.

    A trace fixes them, and a restart traces at another time. So for the two to agree, each change
    must be saved and must take effect.
    """

    def __init__(self, model: keras.Model) -> None:
        steps = model.train_step, model.test_step, model.compute_loss
        losses = keras.tree.flatten(getattr(model, "loss", None))
        places = find(*steps, *losses, *keras_internals.layers_of(model))
        self._watch = Watch(x for x in places if isinstance(x.get(), _KINDS) and is_outside(x))

    def read(self) -> dict[str, Any]:
        return self._watch.fingerprints(quick=True)

    def notice(self, before: Mapping[str, Any]) -> list[str]:
        """Takes in, and names, those that have changed since they were `read`."""
        changed = differences(before, self.read())
        self._watch.changed.update(changed)
        return changed

    def state_dict(self) -> dict[str, Any]:
        values = self._watch.values().items()
        return {k: v for k, v in values if k in self._watch.changed and isinstance(v, _KINDS)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for label in state.keys() & self._watch.places.keys():
            self._watch.assign(label, state[label])
            self._watch.changed.add(label)
