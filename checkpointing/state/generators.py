"""Gives the random generators of NumPy and Python a `state_dict`."""

import random
from typing import Any

import numpy as np

GENERATORS = (np.random.Generator, np.random.BitGenerator, np.random.RandomState, random.Random)


class GeneratorState:
    """The state of one of the `GENERATORS`, read and set in place."""

    def __init__(self, generator: Any) -> None:
        is_wrapper = isinstance(generator, np.random.Generator)
        self._generator = generator.bit_generator if is_wrapper else generator

    def state_dict(self) -> dict[str, Any]:
        if isinstance(self._generator, random.Random):
            version, words, gauss = self._generator.getstate()
            return {"version": version, "words": np.array(words, np.uint32), "gauss": gauss}
        if isinstance(self._generator, np.random.RandomState):
            return dict(self._generator.get_state(legacy=False))
        return dict(self._generator.state)

    def load_state_dict(self, state: Any) -> None:
        if isinstance(self._generator, random.Random):
            words = tuple(state["words"].tolist())
            self._generator.setstate((state["version"], words, state["gauss"]))
        elif isinstance(self._generator, np.random.RandomState):
            self._generator.set_state(state)
        else:
            self._generator.state = state
