"""Finds the generators and datasets that a piece of the user's code can get at."""

import collections
import functools
import inspect
import itertools
import random
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainers import closures
from trainers.sources import tf_internals
from trainers.sources.base import Source

_DEPTH = 10
_ITEMS = 32  # Of one container. Larger ones hold examples.
_OBJECTS = 5000
_PLAIN = (str, bytes, int, float, type, np.ndarray, tf.Tensor, types.ModuleType, Source)
_PRIVATE_RANDOM = {"default_rng", "Random", "RandomState"}
_LIBRARIES = {"keras", "numpy", "pandas", "tensorflow", "torch", *sys.stdlib_module_names}


class Reach:
    """What some objects refer to, by closures, globals and the attributes that their code names.

    Attributes:
        generators: Those of Python, NumPy and PyTorch, and the variables of TensorFlow's and
            Keras's. They come in the same order in each run of a program.
        datasets: Each stage of each `tf.data.Dataset`.
        names_random: The code seems to draw from `random` or `np.random` directly.
    """

    def __init__(self, *roots: Any) -> None:
        generators: dict[int, Any] = {}
        self.datasets: list[tf.data.Dataset] = []
        self.names_random = False
        seen: dict[tuple, Any] = {}
        queue = collections.deque((root, frozenset[str](), 0) for root in roots)
        while queue and len(seen) < _OBJECTS:
            value, names, depth = queue.popleft()
            is_dataset = isinstance(value, tf.data.Dataset)
            key = id(value), None if is_dataset else names
            if value is None or isinstance(value, _PLAIN) or key in seen or depth > _DEPTH:
                continue
            seen[key] = value
            if (own := _generators_in(value)) is not None:
                generators |= {id(generator): generator for generator in own}
            elif is_dataset:
                self.datasets.append(value)
                queue.extend((part, frozenset(), depth) for part in tf_internals.inputs(value))
                queue.extend((f, frozenset(), depth) for f in tf_internals.stage_functions(value))
            else:
                used = _names_in(value.__code__ if isinstance(value, types.FunctionType) else None)
                self.names_random |= "random" in used and not used & _PRIVATE_RANDOM
                deeper = depth + (not isinstance(value, types.MethodType))
                queue.extend((*part, deeper) for part in _parts(value, names))
        self.generators = list(generators.values())


def _generators_in(value: Any) -> list | None:
    """The state of a generator, or of a layer's. None for anything else."""
    torch = sys.modules.get("torch")
    if isinstance(value, tf.random.Generator):
        return [value.state]
    if isinstance(value, keras.random.SeedGenerator):
        return [value.state.value]
    if isinstance(value, keras.Layer):
        weights = {id(weight) for weight in value.weights}
        return [v.value for v in value.variables if id(v) not in weights and "seed" in v.name]
    if isinstance(value, random.SystemRandom):
        return []
    if isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
        return [value]
    return [value] if torch and isinstance(value, torch.Generator) else None


def _parts(value: Any, names: frozenset[str]) -> Iterator[tuple[Any, frozenset[str]]]:
    """What `value` refers to, each with the attribute names that are used on it."""
    if isinstance(value, types.FunctionType):
        used = _names_in(value.__code__)
        parts = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        parts += [closures.contents(cell) for cell in value.__closure__ or ()]
        if (value.__module__ or "").partition(".")[0] not in _LIBRARIES:
            parts += [value.__globals__.get(name) for name in sorted(used)]
        yield from ((part, used) for part in parts)
    elif isinstance(value, types.MethodType):
        yield value.__func__, frozenset()
        yield value.__self__, _names_in(getattr(inspect.unwrap(value.__func__), "__code__", None))
    elif isinstance(value, functools.partial):
        used = _names_in(getattr(value.func, "__code__", None))
        yield from ((part, used) for part in (value.func, *value.args, *value.keywords.values()))
    elif isinstance(value, tf.types.experimental.PolymorphicFunction):
        yield value.python_function, names
    elif type(value) in (list, tuple, dict):
        items = value.values() if isinstance(value, Mapping) else value
        yield from ((item, names) for item in itertools.islice(items, _ITEMS))
    elif isinstance(attributes := getattr(value, "__dict__", None), dict):
        # A loader is read by code that is not in sight, so all of it counts.
        whole = hasattr(type(value), "__iter__") or hasattr(type(value), "__getitem__")
        yield from ((part, names) for name, part in attributes.items() if whole or name in names)
        for name in sorted(names | {"__call__", "__getitem__", "__iter__"}):
            method = getattr(type(value), name, None)
            if isinstance(method := getattr(method, "fget", method), types.FunctionType):
                yield types.MethodType(method, value), frozenset()


def _names_in(code: Any) -> frozenset[str]:
    if not isinstance(code, types.CodeType):
        return frozenset()
    return frozenset(code.co_names).union(*map(_names_in, code.co_consts))
