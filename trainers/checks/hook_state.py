"""Notices what a hook remembers from one call to the next."""

import collections
import contextlib
import numbers
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from trainers.watch.generators import drawing, own_generators
from trainers.watch.places import Place, find
from trainers.watch.watch import Watch

_EFFECTS = {
    *("assign", "assign_add", "assign_sub", "set_weights", "learning_rate", "trainable", "stop"),
    *("writer", "eval_writer", "save", "save_weights", "export"),
}
_MEMORY = (numbers.Number, np.bool_, str, list, collections.deque)


class HookState:
    """Finds the Python values that hooks both read and change, such as a patience.

    A hook that only prints or collects results may forget what it likes. So only those count whose
    code names something that changes the run, its curves or its files.
    """

    def __init__(self, hooks: Sequence[Callable]) -> None:
        self._hooks, self._calls = hooks, 0
        self._places: list[list[Place]] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[list[Place]]:
        """Collects those that the hooks change inside."""
        self._calls += 1
        if self._calls.bit_count() == 1:  # Ever less often: hooks set themselves up early.
            self._places = list(filter(_has_effects, map(find, self._hooks)))
        changed: list[Place] = []
        with contextlib.ExitStack() as stack:
            for places in self._places:
                stack.enter_context(_remembering(places, changed))
            yield changed


def _has_effects(places: list[Place]) -> bool:
    names = {name for place in places for name in place.names}
    return bool(names & _EFFECTS) and not any(name.startswith("time/") for name in names)


@contextlib.contextmanager
def _remembering(places: list[Place], remembered: list[Place]) -> Iterator[None]:
    watch = Watch(place for place in places if isinstance(place.get(), _MEMORY))
    with watch.watching(), drawing(own_generators(places)) as drawn_from:
        yield
    changed = [place for place in places if place.label in {*watch.changed, *drawn_from}]
    # A list counts as changed with the objects in it, which may well be saved.
    owners = {id(owner) for place in changed for owner in place.owners}
    remembered += [x for x in changed if id(x.get()) not in owners and x.is_read()]
