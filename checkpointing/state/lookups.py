"""Gives a `state_dict` to what Keras's preprocessing layers learn and keep in no variable.

A layer that has learned nothing yet is given the saved table. One with another table refuses it:
functions that were traced with that layer would go on using the old one.
"""

import weakref
from typing import Any

import keras
import numpy as np

_exported: "weakref.WeakKeyDictionary[Any, dict[str, np.ndarray]]" = weakref.WeakKeyDictionary()


def tables(layer: Any) -> dict[str, Any]:
    """The layer's tables, by name."""
    if isinstance(layer, keras.layers.StringLookup | keras.layers.IntegerLookup):
        return {"vocabulary": Vocabulary(layer)}
    if isinstance(layer, keras.layers.Discretization):
        return {"bin_boundaries": Boundaries(layer)}
    return {}


class Vocabulary:
    """A lookup layer's tokens in the order of their indices. Strings are joined, with `ends`."""

    def __init__(self, layer: Any) -> None:
        self._layer, self._first = layer, layer.lookup_table

    def state_dict(self) -> dict[str, np.ndarray]:
        return _export(self._layer.lookup_table, self._layer.invert)

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        first = _export(self._first, self._layer.invert)
        if first.keys() == state.keys() and all(np.array_equal(first[k], state[k]) for k in first):
            self._layer.lookup_table = self._first
        elif first:
            raise _another("vocabulary")
        elif "ends" in state:
            import tensorflow as tf  # The layer has imported it, on any backend.

            tokens = np.split(state["tokens"], state["ends"][:-1])
            self._layer.set_vocabulary(tf.constant([token.tobytes() for token in tokens]))
        else:
            self._layer.set_vocabulary(state["tokens"])


class Boundaries:
    """The bounds of a `Discretization` layer's bins."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self._first = self.state_dict()

    def state_dict(self) -> dict[str, Any]:
        bounds = self._layer.bin_boundaries
        return {} if bounds is None else {"bounds": np.asarray(bounds).tolist()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not self._first:
            self._layer.bin_boundaries = state.get("bounds")
        elif state != self._first:
            raise _another("set of bins")


def _export(table: Any, inverted: bool) -> dict[str, np.ndarray]:
    """A table never changes, so each is read only once."""
    if table not in _exported:
        arrays = {}
        if table.size():
            tokens, indices = (part.numpy() for part in table.export()[:: -1 if inverted else 1])
            arrays["tokens"] = tokens = tokens[np.argsort(indices)]
            if tokens.dtype.hasobject:
                arrays["tokens"] = np.frombuffer(b"".join(tokens), np.uint8)
                arrays["ends"] = np.cumsum([len(token) for token in tokens])
        _exported[table] = arrays
    return _exported[table]


def _another(what: str) -> ValueError:
    return ValueError(
        f"the layer has another {what} than the saved one. In Python, restore before adapting "
        "it, or leave it out with warm_start(..., skip=[...])."
    )
