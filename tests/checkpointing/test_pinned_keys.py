"""Keys come from Keras's attribute names, so a rename there would strand every checkpoint.

`keys.txt` has the keys of every Keras optimizer, and of every layer that holds state. A failure
here calls for a translation of the new name, never for an edit of the old line. For a class that
is new, `python -m tests.checkpointing.test_pinned_keys` prints the line to add.
"""

import importlib.util
import inspect
from pathlib import Path

import keras
import pytest
from keras import layers, optimizers

from checkpointing.internal import Inventory

STORED = Path(__file__).with_name("keys.txt")

# For arguments without a default.
ARGUMENTS = {
    **dict.fromkeys(["units", "filters", "input_dim", "output_dim", "key_dim", "head_dim"], 2),
    **dict.fromkeys(["kernel_size", "num_heads", "num_query_heads", "num_key_value_heads"], 1),
    **dict.fromkeys(["height", "width", "num_bins", "size", "n", "pool_size", "output_size"], 2),
    **dict.fromkeys(["rate", "stddev", "factor", "height_factor", "width_factor", "scale"], 0.5),
}
SEQUENCE = (1, 2, 2)
SPECIAL = {
    "AdditiveAttention": (lambda: layers.AdditiveAttention(dropout=0.5), [[SEQUENCE] * 2]),
    "Attention": (lambda: layers.Attention(True, "concat", 0.5), [[SEQUENCE] * 2]),
    "Bidirectional": (lambda: layers.Bidirectional(layers.GRU(2, stateful=True)), [SEQUENCE]),
    "EinsumDense": (lambda: layers.EinsumDense("ab,bc->ac", 2, bias_axes="c"), [(1, 2)]),
    "GroupNormalization": (lambda: layers.GroupNormalization(1), [SEQUENCE]),
    "Discretization": (lambda: layers.Discretization([0.0]), [(1, 2)]),
    "RandomPosterization": (lambda: layers.RandomPosterization(4), [(1, 2, 2, 3)]),
    "GroupedQueryAttention": (lambda: layers.GroupQueryAttention(2, 1, 1, 0.5), [SEQUENCE] * 2),
    "MultiHeadAttention": (lambda: layers.MultiHeadAttention(1, 2, dropout=0.5), [SEQUENCE] * 2),
    "RNN": (lambda: layers.RNN(layers.SimpleRNNCell(2), stateful=True), [SEQUENCE]),
    "SpectralNormalization": (lambda: layers.SpectralNormalization(layers.Dense(2)), [(1, 2)]),
    "StackedRNNCells": (lambda: layers.StackedRNNCells([layers.GRUCell(2)]), [(1, 2)]),
    "TimeDistributed": (lambda: layers.TimeDistributed(layers.Dense(2)), [SEQUENCE]),
}
STATEFUL_IF_ASKED = {"stateful": True, "dropout": 0.5}


def classes(module, base):
    defined = (cls for cls in vars(module).values() if isinstance(cls, type))
    return {cls.__name__: cls for cls in defined if issubclass(cls, base) and cls is not base}


def keys_of(state):
    inventory = Inventory(state)
    return sorted(
        k.removeprefix("x/") for k in (*inventory.variables, *inventory.objects) if k != "w"
    )


def optimizer_keys(name, cls):
    options = {"use_ema": True, "gradient_accumulation_steps": 2}
    extras = {"amsgrad": True, "momentum": 0.5, "centered": True}
    options |= {k: v for k, v in extras.items() if k in inspect.signature(cls).parameters}
    inner = optimizers.SGD(momentum=0.5)
    wrapped = {"LossScaleOptimizer": inner, "MultiOptimizer": lambda variable: inner}
    optimizer = cls(wrapped[name]) if name in wrapped else cls(**options)
    weight = keras.Variable([[1.0, 2.0], [3.0, 4.0]], name="w")
    optimizer.build([weight])
    return keys_of({"x": optimizer, "w": weight})


def layer_keys(name, cls):
    """The keys of one that is built from the plainest arguments, or None if that fails."""
    if name in SPECIAL:
        make, shapes = SPECIAL[name]
        (layer := make()).build(*shapes)
        return keys_of({"x": layer})
    parameters = inspect.signature(cls).parameters
    required = [k for k, p in parameters.items() if p.default is p.empty and k != "kwargs"]
    options = {k: ARGUMENTS.get(k) for k in required}
    options |= {k: v for k, v in STATEFUL_IF_ASKED.items() if k in parameters}
    if name.startswith("ConvLSTM"):
        options |= STATEFUL_IF_ASKED
    for rank in (3, 4, 5, 6, 2):
        try:
            (layer := cls(**options)).build((1, *[3] * (rank - 1)))
        except Exception:
            continue
        return keys_of({"x": layer})
    return None


def current():
    by_layer = {n: layer_keys(n, cls) for n, cls in classes(layers, keras.Layer).items()}
    every = classes(optimizers, keras.Optimizer)
    return by_layer | {n: optimizer_keys(n, cls) for n, cls in every.items()}


@pytest.mark.filterwarnings("ignore")
def test_every_optimizer_and_stateful_layer_has_the_keys_that_it_always_had():
    stored = {name: keys for name, *keys in map(str.split, STORED.read_text().splitlines())}
    live = current()
    if keras.__version__.startswith("3.10."):
        del live["Muon"]  # It had other slots then.
    if not importlib.util.find_spec("scipy"):
        del live["STFTSpectrogram"]  # It cannot be built without.
    assert {name: keys for name, keys in live.items() if keys or name in stored} == {
        name: keys for name, keys in stored.items() if name in live
    }


if __name__ == "__main__":
    for name, keys in sorted(current().items()):
        if keys:
            print(name, *keys)
