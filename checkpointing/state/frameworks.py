"""Finds the adapter of each framework that the program uses. It never imports a framework first.

An adapter is a module of this folder, and an `encoding.Library`. If objects of its framework can
be listed in a state, it also has `kind_of(cls)`, and a `GeneratorState` for those of
`Kind.GENERATOR`. Keras has a module for its objects, and one for its variables on the backends
that have none of their own.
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
    names = ("keras", "tensorflow", "torch")
    return next((adapter(name) for name in names if name in _packages(cls)), None)


def variables(variable: Any) -> Any:
    """The adapter that reads and sets a variable."""
    return adapter(
        "tensorflow" if "tensorflow" in _packages(variable.__class__) else "keras_variables"
    )


@functools.lru_cache(maxsize=4096)
def _packages(cls: type) -> set[str]:
    return {base.__module__.partition(".")[0] for base in cls.__mro__}
