"""The adapter of Python and NumPy: random generators, and data that is put back where it is."""

import random
from collections import deque
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np

from checkpointing.state.frameworks import Kind

_KINDS = {
    Kind.UNSAVABLE: (random.SystemRandom,),
    Kind.GENERATOR: (
        np.random.Generator,
        np.random.BitGenerator,
        np.random.RandomState,
        random.Random,
    ),
    Kind.MAPPING: (Mapping,),
    Kind.SEQUENCE: (list, tuple, deque),
    Kind.SET: (set, frozenset),
}


def kind_of(cls: type) -> Kind | None:
    return next((kind for kind, classes in _KINDS.items() if issubclass(cls, classes)), None)


class GeneratorState:
    """A generator's position, or that of the module `random` or `np.random`."""

    def __init__(self, value: Any) -> None:
        self._generator: Any = (
            value.bit_generator if isinstance(value, np.random.Generator) else value
        )

    def state_dict(self) -> dict[str, Any]:
        if hasattr(self._generator, "getstate"):
            version, words, gauss = self._generator.getstate()
            return {"version": version, "words": np.array(words, np.uint32), "gauss": gauss}
        if hasattr(self._generator, "get_state"):
            return dict(self._generator.get_state(legacy=False))
        spawned = getattr(self._generator.seed_seq, "n_children_spawned", 0)
        return {**self._generator.state, "spawned": spawned}

    def load_state_dict(self, state: Any) -> None:
        if hasattr(self._generator, "setstate"):
            words = tuple(state["words"].tolist())
            self._generator.setstate((state["version"], words, state["gauss"]))
        elif hasattr(self._generator, "set_state"):
            self._generator.set_state(state)
        else:
            seeds, spawned = self._generator.seed_seq, state.pop("spawned", None)
            if spawned is not None and isinstance(seeds, np.random.SeedSequence):
                seeds = np.random.SeedSequence(**{**seeds.state, "n_children_spawned": spawned})
            self._generator.__setstate__((state, seeds))


class Held:
    """Data that the program holds on to: an array, a record, a queue. Decoding fills it."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def state_dict(self) -> Any:
        return self._value

    def load_state_dict(self, value: Any) -> None:
        if value is not self._value:
            raise ValueError(
                f"it was saved as {describe(value)}, and is now {describe(self._value)}."
            )


class Entry(Held):
    """Immutable data, such as JAX's arrays, which the program replaces in a dict of the state."""

    def __init__(self, parent: MutableMapping[Any, Any], name: Any) -> None:
        self._parent, self._name = parent, name

    def state_dict(self) -> Any:
        return self._parent[self._name]

    def load_state_dict(self, value: Any) -> None:
        self._parent[self._name] = value


def describe(value: Any) -> str:
    if hasattr(value, "shape"):
        return f"{value.dtype} {tuple(value.shape)}"
    if isinstance(value, deque):
        return f"a deque with maxlen={value.maxlen}"
    return f"a {type(value).__name__}"
