"""Finds the adapter of each framework that the program uses. It never imports a framework first.

An adapter is a module of this folder, and an `encoding.Library`. If objects of its framework can
be listed in a state, it also has `kind_of(cls)`, and a `GeneratorState` for those of
`Kind.GENERATOR`. Keras has a module of its own beside TensorFlow's.
"""

import enum
import functools
import importlib
import sys
from typing import Any

_NAMES = ("tensorflow", "torch", "jax")


class Kind(enum.Enum):
    """What the walk makes of a class."""

    VARIABLE = enum.auto()
    SEED = enum.auto()  # keeps its position in a variable
    GENERATOR = enum.auto()
    UNSAVABLE = enum.auto()
    OPTIMIZER = enum.auto()
    LAYER = enum.auto()
    METRIC = enum.auto()
    MODULE = enum.auto()
    MAPPING = enum.auto()
    SEQUENCE = enum.auto()
    SET = enum.auto()
    OTHER = enum.auto()


@functools.cache
def adapter(name: str) -> Any:
    return importlib.import_module(f"{__package__}.{name}")


def in_use() -> list[Any]:
    """The adapters of the frameworks that the program has imported."""
    return [adapter(name) for name in _NAMES if sys.modules.get(name)]


@functools.lru_cache(maxsize=4096)
def adapter_of(cls: type) -> Any:
    """The adapter of the framework that defines this class or one of its bases, or None."""
    roots = {base.__module__.partition(".")[0] for base in cls.__mro__}
    if "keras" in roots:
        roots.add("tensorflow")
    return next((adapter(name) for name in ("tensorflow", "torch") if name in roots), None)
