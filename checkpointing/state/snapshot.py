"""Reads the values of a live state, and writes them back."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from checkpointing.format import keys, values
from checkpointing.state.inventory import Inventory, State, unwrap


def find_variables(state: State) -> dict[str, tf.Variable]:
    """Every tf.Variable that a save would store, by key."""
    return Inventory(state).variables


def components(variable: Any) -> tuple[tf.Variable, ...]:
    """A variable's copy on each local replica; just itself if it is not replicated."""
    variable = unwrap(variable)
    if isinstance(variable, tf.distribute.DistributedValues):
        return tuple(variable.distribute_strategy.experimental_local_results(variable))
    return (variable,)


# The raw ops go around a strategy's aggregation, and cost a fraction of the methods.


def read(variable: tf.Variable) -> list[tf.Tensor]:
    """Each component's value. It shares the variable's memory until that is next updated."""
    return [
        tf.raw_ops.ReadVariableOp(resource=copy.handle, dtype=copy.dtype)
        for copy in components(variable)
    ]


def assign(variable: tf.Variable, saved: Sequence[tf.Tensor]) -> None:
    """Sets each component from `saved`, which may come from another number of replicas."""
    copies = components(variable)
    if len(saved) != len(copies):
        if is_summed(variable):
            saved = [tf.add_n(saved)] + [tf.zeros_like(saved[0])] * (len(copies) - 1)
        else:
            saved = [saved[0]] * len(copies)
    for copy, value in zip(copies, saved, strict=True):
        tf.raw_ops.AssignVariableOp(resource=copy.handle, value=value)


def is_summed(variable: tf.Variable) -> bool:
    """Whether the variable's value is the sum of its components, as a metric's is."""
    return (
        variable.aggregation == tf.VariableAggregation.SUM
        and variable.synchronization == tf.VariableSynchronization.ON_READ
    )


class Snapshot:
    """The values of a state at one moment, in memory. Variables are copied only once they change.

    Attributes:
        inventory: what the state held.
        documents: each object's `state_dict()`, as JSON.
    """

    def __init__(self, state: State, only_random: bool = False) -> None:
        self.inventory = found = Inventory(state)
        self._arrays: dict[str, np.ndarray] = {}
        self.documents = {
            key: values.encode(item.state_dict(), key + keys.ARRAYS, self._arrays)
            for key, item in found.objects.items()
            if not only_random or key in found.random
        }
        self._values = {
            key: read(variable)
            for key, variable in found.variables.items()
            if not only_random or key in found.random
        }

    def restore(self, *, writers: bool = True, logs: bool = True) -> None:
        """Puts the values back. What the state has gained since is left alone."""
        for key, document in self.documents.items():
            if (writers and logs) or key not in self.inventory.writers:
                self.inventory.objects[key].load_state_dict(values.decode(document, self._arrays))
        for key, saved in self._values.items():
            assign(self.inventory.variables[key], saved)

    def tensors(self) -> dict[str, tf.Tensor]:
        """What to store, by key. Replicas that agree are stored once."""
        with tf.device("CPU:0"):
            tensors = {key: tf.constant(array) for key, array in self._arrays.items()}
        for key, (first, *others) in self._values.items():
            tensors[key] = first
            if others and (is_summed(self.inventory.variables[key]) or _differ(first, others)):
                for replica, value in enumerate(others, start=1):
                    tensors[f"{key}{keys.REPLICA}{replica}"] = value
        return tensors


def _differ(first: tf.Tensor, others: Sequence[tf.Tensor]) -> bool:
    # Bytes, because NaN differs from itself and -0.0 equals 0.0.
    reference = np.asarray(first).tobytes()
    return any(np.asarray(other).tobytes() != reference for other in others)
