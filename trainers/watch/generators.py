"""Sees which random generators of Python, NumPy and PyTorch are drawn from."""

import contextlib
import inspect
import pickle
import random
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from trainers.watch.places import Place
from trainers.watch.values import differences

_MODULES: dict[str, Any] = {"np.random": np.random, "random": random}
_GLOBAL = {label: module.shuffle.__self__ for label, module in _MODULES.items()}


def is_generator(value: Any) -> bool:
    """Whether it is a generator with a state that can be read."""
    kinds = (np.random.Generator, np.random.RandomState, random.Random)
    of_torch = (torch := sys.modules.get("torch")) and isinstance(value, torch.Generator)
    return bool(of_torch) or (isinstance(value, kinds) and type(value) is not random.SystemRandom)


def own_generators(places: Iterable[Place]) -> dict[str, Any]:
    """The generators in these places, by label, once each and without the global ones."""
    labels: dict[Any, str] = {}
    for place in places:
        if is_generator(value := place.get()) and value not in _GLOBAL.values():
            labels.setdefault(value, place.label)
    return {label: generator for generator, label in labels.items()}


def global_generators(used_in: list[Place] | None = None) -> dict[str, Any]:
    """The generators behind `random` and `np.random`.

    Args:
        used_in: Only those whose functions the code of these places calls. That tells a step's
            draws from those that the data's threads make meanwhile.
    """
    return {
        label: generator
        for label, generator in _GLOBAL.items()
        if used_in is None or any(_uses(place, _MODULES[label], generator) for place in used_in)
    }


def _uses(place: Place, module: Any, generator: Any) -> bool:
    def is_draw(value: Any) -> bool:
        return inspect.isroutine(value) and getattr(value, "__self__", None) is generator

    value, prefix = place.get(), "."
    if value is np:
        value, prefix = np.random, ".random."
    draws = [n for n in place.names if is_draw(vars(module).get(n))] if value is module else []
    return is_draw(value) or any(place.is_read(prefix + name) for name in draws)


@contextlib.contextmanager
def drawing(generators: dict[str, Any]) -> Iterator[list[str]]:
    """Collects the labels of the generators whose state moves inside."""
    before = {label: _state(generator) for label, generator in generators.items()}
    drawn_from: list[str] = []
    yield drawn_from
    drawn_from += differences(before, {label: _state(generators[label]) for label in before})


def _state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    is_numpy = isinstance(generator, np.random.Generator | np.random.RandomState)
    return pickle.dumps(generator) if is_numpy else generator.get_state().tolist()
