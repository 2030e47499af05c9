"""Notices what a hook remembers from one call to the next."""

import collections
import contextlib
import copy
import numbers
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from trainers import closures
from trainers.closures import Reference

_EFFECTS = {
    *("assign", "assign_add", "assign_sub", "set_weights", "learning_rate", "trainable", "stop"),
    *("writer", "eval_writer", "save", "save_weights", "export"),
}


@contextlib.contextmanager
def watching(hooks: Sequence[Callable]) -> Iterator[list[Reference]]:
    """Collects the Python values that hooks both read and change inside, such as a patience.

    A hook that only prints or collects results may forget what it likes. So only those count whose
    code names something that changes the run, its curves or its files.
    """
    marks = [(found, _mark(found.get())) for hook in hooks for found in _watched(hook)]
    changed: list[Reference] = []
    yield changed
    # What was None has only been set up.
    changed += [found for found, mark in marks if mark not in (None, _mark(found.get()))]


def _watched(hook: Callable) -> list[Reference]:
    references = closures.references(hook)
    names = {name for reference in references for name in reference.names}
    is_timer = any(name.startswith("time/") for name in names)
    return [r for r in references if r.is_read] if names & _EFFECTS and not is_timer else []


def _mark(value: Any) -> Any:
    if isinstance(value, numbers.Number | np.bool_ | str):
        return repr(value)
    if isinstance(value, list | collections.deque):
        return len(value), id(value[-1]) if value else None
    is_generator = isinstance(value, np.random.Generator | np.random.RandomState | random.Random)
    if is_generator and not isinstance(value, random.SystemRandom):
        return copy.deepcopy(value).random()
    return None
