"""What several bundled models need."""

import math
import sys
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from trainers import devices

DataFormat = Literal["channels_last", "channels_first"]


class Metadata(dict[str, Any]):
    """What `predict` must know of the data, such as a vocabulary. It goes in the state as "facts".

    Its values are numbers, strings, lists and NumPy arrays. Weights mean something only together
    with them, so a run cannot go on with data that gives other values.
    """

    def state_dict(self) -> dict[str, Any]:
        return dict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if changed := [key for key in state if key in self and not _same(self[key], state[key])]:
            raise ValueError(
                f"This data differs in its {', '.join(changed)} from the data that the run was "
                "trained on. Use that data, or train into another --logdir."
            )
        self.update(state)


def _same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, np.ndarray) and ours.dtype.kind == "f" and ours.shape == np.shape(theirs):
        # Another processor may round a mean differently.
        return np.allclose(ours, theirs, rtol=1e-6, atol=1e-12, equal_nan=True)
    if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
        return len(ours) == len(theirs) and all(map(_same, ours, theirs))
    return np.array_equal(ours, theirs)


def announce(source: str) -> None:
    """Says which data is being used."""
    print(f"Data: {source}.", file=sys.stderr)


def require_positive(config: Any, *names: str) -> None:
    """Refuses sizes and rates of a `Config` that are not above 0. None stands for a default."""
    for name in names:
        value = getattr(config, name)
        if value is not None and not (np.size(value) and np.min(value) > 0):
            wanted = "numbers" if np.ndim(value) else "a number"
            raise ValueError(f"--{name.replace('_', '-')} is {value}; give {wanted} above 0.")


def require_fraction(config: Any, *names: str) -> None:
    """Refuses settings of a `Config`, such as dropout, that are not from 0 to below 1."""
    for name in names:
        if not 0 <= ((value := getattr(config, name)) or 0) < 1:
            raise ValueError(f"--{name} is {value}; give 0 or more, and less than 1.")


def require_layout(data_format: DataFormat) -> None:
    """Refuses a layout for which the device lacks some convolutions."""
    if data_format == "channels_first" and not devices.gpu_count():
        raise ValueError("channels_first needs a GPU; leave --data-format out.")


def score(labels: tf.Tensor, logits: tf.Tensor) -> dict[str, tf.Tensor]:
    """A classifier's mean cross-entropy and accuracy."""
    labels = tf.cast(labels, tf.int64)
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
    correct = tf.cast(tf.argmax(logits, axis=1) == labels, tf.float32)
    return {"loss": tf.reduce_mean(losses), "accuracy": tf.reduce_mean(correct)}


def use_cudnn(options: Mapping[str, Any]) -> bool | str:
    """For a recurrent layer. On a GPU Keras picks cuDNN's kernel, which XLA cannot compile."""
    return False if options.get("mode") == "xla" else "auto"


def grid(images: Any, columns: int | None = None) -> np.ndarray:
    """Lays images [count, height, width, ...] out in rows, as one image."""
    images = np.asarray(images)
    count, height, width, *channels = images.shape
    columns = columns or math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    cells = np.zeros((rows * columns, height, width, *channels), images.dtype)
    cells[:count] = images
    cells = cells.reshape(rows, columns, height, width, *channels).swapaxes(1, 2)
    return cells.reshape(rows * height, columns * width, *channels)
