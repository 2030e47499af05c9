"""Looks in the Python that a step runs for what a restart would lose."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from checkpointing.internal import Inventory
from trainers.errors import TrainingError
from trainers.sources import Source
from trainers.watch.generators import drawing, global_generators
from trainers.watch.places import Place
from trainers.watch.values import has_index, is_helper


class Audit:
    """Checks a step against the state that is saved for it.

    Args:
        can_restart: The run has a folder. Without one, nothing can be lost.
    """

    def __init__(self, source: Source, warn: Callable[[str], None], can_restart: bool) -> None:
        self._source, self._warn, self._can_restart = source, warn, can_restart

    @contextlib.contextmanager
    def python_in_step(self, state: Mapping[str, Any], places: list[Place]) -> Iterator[None]:
        """Checks the Python that one call of a step runs, eagerly or through `numpy_function`."""
        shared = global_generators(used_in=places) if self._source.runs_python else {}
        with drawing(shared) as modules:
            yield
        self._check_shared_draws("train_step", modules)
        inventory = Inventory(state)
        for place in places:
            if is_advanced(place) and not (has_index(place.get()) or is_saved(place, inventory)):
                self.refuse_iterator("train_step", place.label)

    def refuse_iterator(self, who: str, label: str) -> None:
        self._refuse(
            f"{who} reads an iterator of its own ({label}), whose position cannot be saved",
            "Join it to the run's data, as tf.data.Dataset.zip does, or index a list by the step.",
        )

    def _check_shared_draws(self, who: str, modules: Collection[str]) -> None:
        for name in sorted(modules):
            self._warn(
                f"{who} draws from {name}, which cannot be seeded for it while the data runs "
                "Python on other threads. Use an np.random.default_rng(seed) that is in the state."
            )

    def _refuse(self, problem: str, remedy: str) -> None:
        if self._can_restart:
            raise TrainingError(f"{problem}, so a restart would lose that.", remedy)


def is_advanced(place: Place) -> bool:
    """Whether it holds an iterator that its code takes items from."""
    is_opaque = isinstance(value := place.get(), Iterator) and not is_helper(type(value))
    return is_opaque and "next" in place.names and not hasattr(value, "state_dict")


def is_saved(place: Place, inventory: Inventory) -> bool:
    """Whether the state holds a value itself, or an object that is trusted to save it."""
    value, parts = place.get(), inventory.parts
    savers = {id(parts.get(key)) for key in inventory.objects}
    is_part = any(value is part for part in parts.values())
    return is_part or any(id(owner) in savers for owner in place.owners)
