"""Keeps NaN and infinity out of checkpoints: a finite loss can still leave them in a weight."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from checkpointing import Inventory
from trainers.errors import NonFiniteError
from trainers.graphs import components


class FiniteCheck:
    """Raises if a trainable variable of a state is not finite. It looks on their device."""

    def __init__(self) -> None:
        self._compiled: dict[tuple[int, ...], Callable] = {}

    def __call__(self, state: Mapping[str, Any], step: int) -> None:
        found = Inventory(state)
        variables = {
            key: components(variable)[0]
            for key, variable in found.variables.items()
            # Freezing a Keras layer does not show in the tf.Variables behind it.
            if found.parts[key].trainable
            and (variable.dtype.is_floating or variable.dtype.is_complex)
        }
        if not variables:
            return
        if (ids := tuple(map(id, variables.values()))) not in self._compiled:
            check = lambda: tf.stack([_is_finite(v) for v in variables.values()])  # noqa: E731
            self._compiled = {ids: tf.function(check, autograph=False)}
        for key, finite in zip(variables, self._compiled[ids]().numpy(), strict=True):
            if not finite:
                raise NonFiniteError(
                    f"{key} is not finite after step {step}, which was therefore not saved. "
                    "Lower the learning rate, or clip the gradients."
                )


def _is_finite(value: tf.Variable) -> tf.Tensor:
    if value.dtype.is_complex:
        return _is_finite(tf.math.real(value)) & _is_finite(tf.math.imag(value))
    return tf.reduce_all(tf.math.is_finite(value))
