"""Reads a Keras optimizer's learning rate, as quickly as its schedule allows."""

from typing import Any

import keras

from trainers import keras_private
from trainers.watch.digests import as_numpy


class KerasRate:
    """Gives the rate of an optimizer's coming step, or None if its schedule has none."""

    def __init__(self, optimizer: keras.Optimizer) -> None:
        self._optimizer = getattr(optimizer, "inner_optimizer", optimizer)
        self._is_tensorflow = keras.backend.backend() == "tensorflow"
        self._traced: tuple[Any, Any] = None, None

    def __call__(self) -> float | None:
        given = keras_private.given_rate(self._optimizer)
        if self._is_tensorflow and type(given).__module__.startswith("keras.src.optimizers."):
            import tensorflow as tf

            from trainers import tf_internals

            # Keras's own schedules take dozens of ops, and depend only on their attributes.
            if self._traced[0] != (settings := (id(given), repr(vars(given)))):
                function = tf.function(lambda: self._optimizer.learning_rate, autograph=False)
                self._traced = settings, function.get_concrete_function()
            return float(tf_internals.call_unchecked(self._traced[1], ()).numpy())
        try:
            rate = self._optimizer.learning_rate
            return float(as_numpy(rate))
        except Exception:  # A schedule of the user's need not have a value beyond the last step.
            return None
