"""Iterates a user's data, whether it is a `tf.data.Dataset` or any other iterable."""

import collections
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import tensorflow as tf

from trainers.graphs import op_types, written_variables
from trainers.tf_internals import stage_graphs, stage_name, stages

END: Any = object()
"""Stands for the batch after the last."""

_ALL = 2**62


def check_batches(data: Any, name: str) -> None:
    """Refuses what is not an iterable of batches, or would be misread as one."""
    columns = isinstance(data, tuple) and data and all(hasattr(part, "shape") for part in data)
    if columns or isinstance(data, Mapping):
        raise ValueError(
            f"{name} is a {type(data).__name__} of arrays, which does not say how to batch them. "
            "Use tf.data.Dataset.from_tensor_slices(data).batch(size), or a list of batches."
        )
    iterable = isinstance(data, Iterable) or hasattr(data, "__getitem__")
    if isinstance(data, str | bytes) or not iterable:
        raise TypeError(
            f"{name} is a {type(data).__name__}; give a tf.data.Dataset or an iterable of batches."
        )


def is_function(data: Any) -> bool:
    """Whether `data` is to be called for its batches rather than iterated."""
    return callable(data) and not isinstance(data, Iterable)


def length(data: Any) -> float | None:
    """The number of batches in a pass, which may be infinite, or None if it is not known."""
    if isinstance(data, tf.data.Dataset):
        count = int(data.cardinality())
        special = {tf.data.INFINITE_CARDINALITY: np.inf, tf.data.UNKNOWN_CARDINALITY: None}
        return special.get(count, count)
    return len(data) if isinstance(data, Sized) else None


def runs_python(data: Any) -> bool:
    """Whether `data` is a dataset that calls into Python, from threads of its own."""
    return any("PyFunc" in op_type for graph in _graphs(data) for op_type in op_types(graph))


def fingerprint(batch: Any) -> str:
    """A hash of a batch's shapes and values."""
    digest = hashlib.blake2b(digest_size=8)
    for leaf in tf.nest.flatten(batch, expand_composites=True):
        if tf.is_tensor(leaf):
            array = np.asarray(leaf)
            digest.update(repr(array.shape).encode())
            digest.update(
                repr(array.tolist()).encode() if leaf.dtype == tf.string else array.tobytes()
            )
    return digest.hexdigest()


class Epochs:
    """Counts the epochs of data that may come in a new order each time it is iterated.

    Attributes:
        variables: Those that a pass changes, as Keras's augmentation layers do their seeds.
    """

    def __init__(self, data: Any) -> None:
        self.data = _without_autotuning(data) if isinstance(data, tf.data.Dataset) else data
        self.variables = [v for graph in _graphs(data) for v in written_variables(graph)]
        self.runs_python = runs_python(data)
        self._opened = 0

    def catch_up(
        self,
        number: int,
        progress: Callable[[int], None] = lambda done: None,
        values: Sequence[np.ndarray] = (),
    ) -> None:
        """Brings the data to where it is after `number` passes.

        The `values` that its variables had by then spare it from reading those passes whole.
        """
        fit = [v.shape for v in self.variables] == [np.shape(value) for value in values]
        if self._opened < number:
            behind = _batches_that_fix_the_order(self.data) if fit else _ALL
            for done in range(self._opened, number) if behind else ():
                progress(done)
                skip(self.open(), behind)
        self._opened = max(self._opened, number)
        for variable, value in zip(self.variables, values if fit else (), strict=False):
            variable.assign(value)

    def abandon(self, iterator: Iterator) -> None:
        """Leaves a pass that has been started, so that the next comes as after a whole one."""
        if self.variables or _batches_that_fix_the_order(self.data) == _ALL:
            skip(iterator, _ALL)

    def open(self) -> Iterator:
        """Starts the next pass."""
        self._opened += 1
        if isinstance(self.data, tf.data.Dataset):
            return iter(self.data)
        return (tf.nest.map_structure(_as_tensor, batch) for batch in self.data)


def skip(iterator: Iterator, count: int) -> None:
    """Draws and drops up to `count` batches."""
    # `Dataset.skip` would not do: it need not run the stages before it, whose random draws count.
    if isinstance(iterator, tf.data.Iterator) and count > 1:
        _skip_in_graph(iterator, tf.constant(count, tf.int64))
    else:
        collections.deque(itertools.islice(iterator, count), maxlen=0)


@tf.function(autograph=False)
def _skip_in_graph(iterator: tf.data.Iterator, count: tf.Tensor) -> None:
    def draw(left: tf.Tensor, more: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return left - 1, iterator.get_next_as_optional().has_value()

    tf.while_loop(lambda left, more: more & (left > 0), draw, (count, True))


def _without_autotuning(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Turns tf.data's tuning thread off, unless the user has set that option.

    On a busy machine the thread misses its cancellation, and dropping an iterator then blocks for
    up to a minute. Without it, `AUTOTUNE` means one call for each core and a growing buffer.
    """
    if dataset.options().autotune.enabled is not None:
        return dataset
    options = tf.data.Options()
    options.autotune.enabled = False
    # Tuning would have added a prefetch too. It must not race with others for a variable.
    if not any(graph.variables for graph in _graphs(dataset)):
        dataset = dataset.prefetch(tf.data.AUTOTUNE)
    return dataset.with_options(options)


def _graphs(data: Any) -> list[tf.Graph]:
    """The graphs of the functions that a dataset applies. Other data has none."""
    found = stages(data) if isinstance(data, tf.data.Dataset) else ()
    return [graph for stage in found for graph in stage_graphs(stage)]


def _batches_that_fix_the_order(data: Any) -> int:
    """How much of a pass must be drawn for the next one to come in its proper order."""
    if isinstance(data, list | tuple | range | np.ndarray | tf.Tensor | Iterator):
        return 0
    if not isinstance(data, tf.data.Dataset):
        return 1  # Enough for an `__iter__` that shuffles as it starts.
    names = [stage_name(stage) for stage in stages(data)]
    # These two open their input again, or late, and a shuffle draws a seed each time it is opened.
    reopens = any(
        stage_name(stage) in ("Repeat", "Concatenate")
        and any(stage_name(source) == "Shuffle" for source in stages(stage))
        for stage in stages(data)
    )
    if reopens:
        return _ALL
    return 1 if {"Shuffle", "Random"} & set(names) or runs_python(data) else 0


def _as_tensor(leaf: Any) -> Any:
    if isinstance(leaf, bool | int | float | complex | str | bytes):
        return tf.constant(leaf)
    if hasattr(leaf, "__array__") and not tf.is_tensor(leaf):
        return tf.constant(np.array(leaf))  # A copy, as a generator may fill its buffer again.
    return leaf
