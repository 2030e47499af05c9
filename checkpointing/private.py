"""Every private name of Keras that this package relies on."""

import contextlib
from typing import Any

import keras
from keras.src.backend import common
from keras.src.saving import saving_lib

# The base of every backend's variables. Layers in a tf.data pipeline have TensorFlow's on any.
Variable = common.KerasVariable

# Attributes in which the libraries list an object's parts a second time, in an order of their own,
# the running means that `Model.fit` resets each epoch, and the scratch tables of `adapt`.
BOOKKEEPING = frozenset(
    {
        "_compile_loss",
        "_compile_metrics",
        "_compiled_trainable_state",
        "_functional",
        "_layers",
        "_loss_tracker",
        "_metrics",
        "_non_trainable_variables",
        "_operations",
        "_operations_by_depth",
        "_seed_generators",
        "_torch_params",
        "_trainable_variables",
        "_variables",
        "token_counts",
        "token_document_counts",
    }
)
TRACKING_PREFIX = "_self_"

# Keras 2's names for some weights, where Keras 3 has others.
KERAS_2_NAMES = {"kernel": "depthwise_kernel", "adapt_mean": "mean", "adapt_variance": "variance"}


def optimized_variables(optimizer: keras.Optimizer) -> list[Any]:
    """The variables that an optimizer was built for, in the order of its slots."""
    # Keras 3.10's LossScaleOptimizer leaves the list to the optimizer inside it.
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    return optimizer._trainable_variables or inner._trainable_variables


def scope_of(optimizer: keras.Optimizer) -> contextlib.AbstractContextManager:
    """That of the TensorFlow strategy that an optimizer was made under, if any."""
    strategy = getattr(optimizer, "_distribution_strategy", None)
    return strategy.scope() if strategy else contextlib.nullcontext()


def own_attributes(owner: Any) -> dict[str, Any]:
    """`vars(owner)`, with the layers that PyTorch's backend keeps in a table instead."""
    attributes = dict(vars(owner))
    return attributes | attributes.pop("_modules") if _is_torch(owner) else attributes


def torch_tensors(layer: Any) -> dict[str, Any]:
    """On PyTorch's backend, the layer's own buffers and parameters, by name."""
    tensors = layer._buffers | layer._parameters if _is_torch(layer) else {}
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def _is_torch(owner: Any) -> bool:
    return "_forward_hooks" in vars(owner)


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """The layers inside a layer, at any depth."""
    return layer._flatten_layers(include_self=False) if layer._layers else []


def nodes_of(model: keras.Function) -> list[Any]:
    """The calls of layers and ops in a functional model, each after those that feed it."""
    by_depth = model._nodes_by_depth
    return [node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth]]


def direction_of(metric: keras.Metric) -> str | None:
    """Whether a Keras metric is best at its "min" or its "max", if it says."""
    return {"down": "min", "up": "max"}.get(getattr(metric, "_direction", ""))


class _NoWeights(saving_lib.H5IOStore):
    """Keras 3.10 takes no None for a store of weights, but passes over one that is false."""

    def __init__(self) -> None:
        self.has_path = bool

    def __bool__(self) -> bool:
        return False


def call_load_assets_with_paths(model: keras.Layer) -> None:
    """Walks a model as Keras's loader does, and gives each `load_assets` its path in a file."""
    paths = saving_lib.DiskIOStore("", mode="r")
    paths.get, paths.has_path = str, bool
    saving_lib._load_state(
        model,
        _NoWeights(),
        paths,
        "",
        visited_saveables=set(),
        failed_saveables=set(),
        error_msgs={},
    )
