"""Turns the data arguments of `fit` into data that the Trainer takes.

Keras's own adapters check those arguments and cast the arrays, so both accept the same.
"""

import dataclasses
import inspect
import itertools
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from trainers.fitting import keras_internals
from trainers.frameworks import is_a
from trainers.seeding import PYTHON_AND_NUMPY, borrowing, derive_seed, keeping_generators, remember
from trainers.sources.arrays import Arrays
from trainers.sources.batches import length as length_of


@dataclasses.dataclass(frozen=True)
class Data:
    """Batches, and how Keras cuts them into epochs.

    Attributes:
        batches: What `Trainer` takes as `data`.
        given: The same as the user has given them, for the run's description.
        seed: Their order is a function of this.
        steps: The batches in an epoch, if the user has set that, in whole groups.
        length: The same as the user has set it, or else the batches in a pass, if that is known.
        spec: The backend's `batch_spec`, if it needs one.
        is_derived: A model's own `fit` has made them, and may have repeated them for each epoch.
    """

    batches: Any
    given: Any
    seed: int
    steps: int | None
    length: int | None
    spec: Any = None
    is_derived: bool = False


def adapt(
    x: Any,
    y: Any,
    sample_weight: Any,
    *,
    find_spec: Callable[[Any, Any], Any],
    seed: int,
    batch_size: int | None,
    steps: int | None,
    shuffle: bool | str = False,
    class_weight: dict | None = None,
    validates: bool = False,
    group: int = 1,
) -> Data:
    """Training data goes on from one epoch to the next. Validation data starts again, if it can.

    Args:
        find_spec: The backend's `batch_spec`.
        group: The model's `steps_per_execution`. Keras rounds `steps` up to a multiple of it.
    """
    if sys.modules.get("tensorflow"):
        from trainers.sources.tf_internals import undistributed

        x = undistributed(x)
    if (most := getattr(keras.config, "max_steps_per_epoch", int)()) and most < (steps or most + 1):
        warnings.warn(f"Limiting steps_per_epoch to {most}, as keras.config says.", stacklevel=6)
        steps = most
    given, is_generator = x, inspect.isgenerator(x)
    if is_generator:
        x = _with_own_generators(x, seed)
    # An adapter reads two batches, to learn their shapes.
    with keeping_generators(), borrowing(PYTHON_AND_NUMPY, seed):
        adapter = keras_internals.get_data_adapter(
            x, y, sample_weight, batch_size, steps, shuffle, class_weight
        )
        spec = find_spec(adapter, x)
    length = steps or adapter.num_batches
    steps = steps and -(-steps // group) * group
    limit = steps if validates else None
    if keras_internals.is_of_arrays(adapter):
        arrays = keras_internals.arrays_of(adapter)
        batches = _from_arrays(adapter, *arrays, shuffle, seed, limit)
        given = batches if isinstance(batches, Arrays) else arrays
        return Data(batches, given, seed, steps, length, spec)

    if batch_size and not validates:
        warnings.warn(f"batch_size={batch_size} has no effect: x is in batches.", stacklevel=6)
    is_dataset = is_a(x, "tensorflow.data.Dataset")
    if (
        (is_dataset or isinstance(x, keras.utils.PyDataset))
        and length_of(x) == math.inf
        and not steps
    ):
        name, argument = (
            ("validation_data", "validation_steps") if validates else ("x", "steps_per_epoch")
        )
        raise ValueError(f"{name} never ends; give {argument}=.")
    if is_dataset:
        x = adapter.get_tf_dataset().take(limit) if limit else adapter.get_tf_dataset()
    elif is_generator:
        x = keras_internals.generated_batches(adapter)
    elif isinstance(x, keras.utils.PyDataset):
        x = _KerasPyDataset(x, seed if shuffle else None, class_weight, limit)
    elif limit:
        x = _FirstBatches(x, limit)
    return Data(x, given, seed, steps, length, spec)


def _from_arrays(
    adapter: Any, arrays: Any, batch_size: int, shuffle: bool | str, seed: int, limit: int | None
) -> Any:
    leaves = keras.tree.flatten(arrays)
    if shuffle != "batch" and all(map(_is_dense, leaves)):
        rows = slice(limit and limit * batch_size)
        arrays = keras.tree.map_structure(lambda array: _as_array(array)[rows], arrays)
        return Arrays(keras.tree.lists_to_tuples(arrays), batch_size, shuffle=bool(shuffle))
    if not shuffle:
        return adapter.get_tf_dataset().take(limit or -1)
    return lambda epoch: keras_internals.shuffled_dataset(adapter, derive_seed(seed, epoch))


def _is_dense(array: Any) -> bool:
    return not (array is None or is_a(array, "tensorflow.SparseTensor", "tensorflow.RaggedTensor"))


def _as_array(array: Any) -> Any:
    return (
        array if is_a(array, "tensorflow.Tensor", "tensorflow.Variable") else np.asanyarray(array)
    )


def _with_own_generators(batches: Iterator, seed: int) -> Iterator:
    """Gives a generator its own `random` and `np.random`, so that a replay draws the same."""
    with borrowing(PYTHON_AND_NUMPY, seed):
        take_back = remember(PYTHON_AND_NUMPY)
    while True:
        with borrowing(PYTHON_AND_NUMPY):
            take_back()
            batch = next(batches, None)
            take_back = remember(PYTHON_AND_NUMPY)
        if batch is None:
            return
        yield keras.tree.map_structure(keras_internals.as_sparse_tensor, batch)


class _KerasPyDataset(keras.utils.PyDataset):
    """A PyDataset as Keras reads it: its batches in a shuffled order, and weighed by class."""

    def __init__(
        self,
        data: keras.utils.PyDataset,
        seed: int | None,
        class_weight: dict | None,
        limit: int | None,
    ) -> None:
        super().__init__(data.workers, data.use_multiprocessing, data.max_queue_size)
        self._data, self._seed, self._class_weight, self._limit = data, seed, class_weight, limit
        self._epoch = 0
        self._order: np.ndarray | None = None

    @property
    def num_batches(self) -> int | None:
        count = self._data.num_batches
        return min(count or self._limit, self._limit) if self._limit else count

    def __getitem__(self, index: int) -> Any:
        batch = self._data[index if self._order is None else int(self._order[index])]
        if isinstance(batch, dict):
            return batch
        batch = (batch,) if isinstance(batch, np.ndarray) else tuple(batch)
        if self._class_weight is not None and len(batch) == 2:
            batch += (keras_internals.class_weight_to_sample_weights(batch[1], self._class_weight),)
        return keras.tree.map_structure(keras_internals.as_sparse_tensor, batch)

    def on_epoch_begin(self) -> None:
        self._data.on_epoch_begin()
        if self._seed is not None and (count := self.num_batches):
            self._order = np.random.default_rng([self._seed, self._epoch]).permutation(count)

    def on_epoch_end(self) -> None:
        self._data.on_epoch_end()
        self._epoch += 1


@dataclasses.dataclass(frozen=True)
class _FirstBatches:
    data: Any
    count: int

    def __iter__(self) -> Iterator:
        return itertools.islice(self.data, self.count)
