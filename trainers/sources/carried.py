"""What data carries from one epoch into the next: generators, shuffles and plain attributes."""

import copy
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from trainers.frameworks import is_a
from trainers.seeding import accessors
from trainers.watch.code import effects
from trainers.watch.values import attributes, fingerprint, set_attribute

if TYPE_CHECKING:
    from trainers.sources.pipeline import Pipeline

Copies = dict[tuple[int, str], Any]
"""Values of attributes, by the index of their owner and their name."""

_COPY_BYTES = 2**26
_ONE_ITERATOR = 2
_MANY_ITERATORS = 2**12  # Setting a counter takes time in proportion to its value.


def get_states(generators: Sequence) -> list[Any]:
    """The state of each generator or variable, as values that a checkpoint can hold."""
    return [_get_state(generator) for generator in generators]


def set_states(generators: Sequence, states: Sequence) -> None:
    """The inverse of `get_states`. States that are of other generators are left out."""
    for generator, state in zip(generators, states, strict=False):
        if state is not None and _outline(state) == _outline(_get_state(generator)):
            _set_state(generator, state)


def changed(generators: Sequence, states: Sequence) -> list[Any]:
    """The generators that have been drawn from since they had those states."""
    pairs = zip(generators, states, strict=False)
    return [x for x, state in pairs if fingerprint(_get_state(x)) != fingerprint(state)]


def _get_state(generator: Any) -> Any:
    state = accessors(generator)[0]()
    if isinstance(state, tuple):  # Python's, whose 625 numbers are best saved as an array.
        return {"version": state[0], "words": np.array(state[1], np.uint32), "gaussian": state[2]}
    return state


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(state, dict) and "words" in state:
        state = state["version"], tuple(state["words"].tolist()), state["gaussian"]
    accessors(generator)[1](state)


def _outline(state: Any) -> Any:
    return (state.get("bit_generator"), {*state}) if isinstance(state, dict) else np.shape(state)


class Counters:
    """The integers that a `PyDataset` assigns as it reads a batch, in the guise of a variable."""

    def __init__(self, dataset: Any) -> None:
        self._places = [
            (owner, name)
            for owner in _owners(dataset)
            for path in sorted(effects(type(owner).__getitem__.__code__))
            if type(attributes(owner).get(name := path.removeprefix("self."))) is int
        ]

    def __bool__(self) -> bool:
        return bool(self._places)

    def numpy(self) -> np.ndarray:
        return np.array([getattr(owner, name) for owner, name in self._places])

    def assign(self, values: np.ndarray) -> None:
        for (owner, name), value in zip(self._places, values.tolist(), strict=True):
            set_attribute(owner, name, value)


def _owners(loader: Any) -> list[Any]:
    """A loader, and the `PyDataset`s that it wraps."""
    return [loader, *(x for x in attributes(loader).values() if is_a(x, "keras.utils.PyDataset"))]


class Shuffles:
    """Sets each `shuffle` to an epoch, whoever else has iterated it and however often.

    An epoch gets the order that it has when nothing else iterates the dataset.

    Attributes:
        inner: The shuffles that the pipeline's functions refer to, and open as they are called.
    """

    def __init__(self, datasets: Sequence, pipeline: "Pipeline | None", of_function: bool) -> None:
        self.stages = [dataset for dataset in datasets if _internals().reshuffles(dataset)]
        # How many numbers each draws in an epoch. None until they have been counted.
        strides: dict[int, int | None] = {}
        self.inner = []
        if pipeline:
            known = {id(stage.dataset) for stage in pipeline.stages}
            self.inner = [stage for stage in self.stages if id(stage) not in known]
            strides = dict.fromkeys(map(id, self.inner))
            for stage in pipeline.opened_late():
                strides[id(stage.dataset)] = _MANY_ITERATORS if stage.is_cut_off else None
        self._usual = usual = _MANY_ITERATORS if of_function else _ONE_ITERATOR
        self._strides = [strides.get(id(stage), usual) for stage in self.stages]
        self._starts = [0] * len(self.stages)
        self._counters: list[Any] = []

    @property
    def are_counted(self) -> bool:
        """Whether any epoch can be set. If not, `count` is due after the first."""
        return None not in self._strides

    def set_epoch(self, epoch: int) -> None:
        for counter, start, stride in zip(self._open(), self._starts, self._strides, strict=True):
            counter.set(start + epoch * (stride or self._usual))

    def count(self) -> None:
        for index, counter in enumerate(self._open()):
            if self._strides[index] is None:
                self._strides[index] = max(counter.get() - self._starts[index], _ONE_ITERATOR)

    def start_here(self) -> None:
        """Lets the first epoch follow the iterators made so far, as it did in format 1."""
        if not self._counters:
            self._starts = [counter.get() - _ONE_ITERATOR for counter in self._open()]

    def state_dict(self) -> dict[str, Any]:
        return {"starts": list(self._starts), "strides": list(self._strides)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state["starts"]) == len(self.stages):
            self._starts, self._strides = list(state["starts"]), list(state["strides"])

    def _open(self) -> list[Any]:
        self._counters = self._counters or [_internals().ShuffleCounter(x) for x in self.stages]
        return self._counters


def _internals() -> Any:
    """Only a program that has a dataset may import TensorFlow."""
    from trainers.sources import tf_internals

    return tf_internals


class LoaderMemory:
    """Remembers the attributes that a loader changes in its first epoch, such as its order.

    Putting those back takes the loader to its start, from where any epoch can be reached again.
    """

    def __init__(self, loader: Any) -> None:
        self._owners = _owners(loader)
        self._before: Copies = {}
        self._initial: Copies = {}

    def read(self) -> Copies:
        """Copies the attributes that are numbers, lists or small arrays."""
        return {
            (index, name): copy.copy(value)
            for index, owner in enumerate(self._owners)
            for name, value in attributes(owner).items()
            if isinstance(value, int | float | list | None)
            or (type(value) is np.ndarray and value.nbytes <= _COPY_BYTES)
        }

    def moved(self, before: Copies) -> Copies:
        """Those of the copies that differ from the loader's values by now."""
        now = [attributes(owner) for owner in self._owners]
        return {
            (index, name): value
            for (index, name), value in before.items()
            if not _is_same(value, now[index].get(name))
        }

    def remember(self) -> None:
        self._before = self.read()

    def compare(self, *, last: bool) -> None:
        """Notes what has changed since `remember`. After the `last` time, the rest is let go."""
        self._initial = self.moved(self._before) | self._initial
        self._before = {} if last else self._before

    def reset(self) -> bool:
        """Puts back what was seen to change. Returns whether there was anything."""
        for (index, name), value in self._initial.items():
            set_attribute(self._owners[index], name, copy.copy(value))
        return bool(self._initial)


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, list) and isinstance(other, list):  # Its items may be a whole data set.
        return len(one) == len(other) and all(map(operator.is_, one, other))
    return one is other or np.array_equal(one, other)
