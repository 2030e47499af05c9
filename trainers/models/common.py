"""What several bundled models need."""

import math
import sys
from typing import Any

import numpy as np


class Facts(dict[str, Any]):
    """What `predict` must know of the data, such as a vocabulary. It goes in the state as "facts".

    Its values are JSON values and NumPy arrays.
    """

    def state_dict(self) -> dict[str, Any]:
        return dict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.update(state)


def announce(source: str) -> None:
    """Says which data is being used."""
    print(f"Data: {source}.", file=sys.stderr)


def require_positive(config: Any, *names: str) -> None:
    """Refuses sizes and rates of a `Config` that are not above 0."""
    for name in names:
        if not (value := getattr(config, name)) > 0:
            raise ValueError(f"--{name.replace('_', '-')} is {value}; give a number above 0.")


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
