"""Reads `.keras` and `.h5` files with Keras's own loader, without letting it change a weight."""

import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from checkpointing.errors import DamagedError, MismatchError, mismatch
from checkpointing.state.inventory import Inventory

_REMEDY = (
    "Keras loads a file by the structure of the model, so build the model that was saved, or name "
    "each layer that differs in `skip`, by a key such as model/layers/2."
)


def choose_model(state: Mapping[str, Any], live: Inventory, name: str | None, where: str) -> str:
    """The key of the model to load into: the one with this name, or else the only one."""
    names = [name] if name else list(state)
    models = [key for key in names if isinstance(live.parts.get(key), keras.Layer)]
    if len(models) != 1:
        raise MismatchError(
            f"{where} holds one Keras model, and it is not clear which part of this state that is. "
            "Name it with rename={'': 'model'}."
        )
    if not live.parts[models[0]].built:
        remedy = "Call its build(input_shape), or call it on one batch, before loading."
        raise mismatch(where, [(models[0], "not built yet")], remedy)
    return models[0]


def read(path: Path, live: Inventory, key: str, lenient: bool, where: str) -> dict[str, np.ndarray]:
    """The values that the file has for the weights of the model at `key`, by their keys.

    Args:
        lenient: Leave out the layers that do not fit, rather than raise.
    """
    model = live.parts[key]
    try:
        with warnings.catch_warnings(), keras.StatelessScope() as scope:
            warnings.simplefilter("ignore")  # of an optimizer's variables, and of skipped layers
            keras.saving.load_weights(model, str(path), skip_mismatch=lenient)
    except (OSError, zipfile.BadZipFile) as error:
        raise DamagedError(f"{where} is damaged, or is no Keras file: {error}") from error
    except (ValueError, KeyError) as error:
        cause = " ".join(str(error).partition("Target variable:")[0].split())  # values follow
        raise mismatch(where, [(key, cause[:600])], _REMEDY) from error
    finally:
        for layer in live.parts.values():  # these have made copies of the values in the file
            if isinstance(layer, keras.layers.Normalization) and layer.built:
                layer.finalize_state()
    values = {live.key_of(weight): scope.get_current_value(weight) for weight in model.weights}
    return {name: value.numpy() for name, value in values.items() if name and value is not None}
