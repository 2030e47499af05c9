"""A model's graph, and names for its weights."""

import collections
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any


def graph_def(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bytes:
    """Returns the serialized graph of a function or model, traced on these arguments."""
    import tensorflow as tf

    if isinstance(target, tf.types.experimental.ConcreteFunction):
        target = target.graph
    if isinstance(target, tf.Graph):
        return target.as_graph_def(add_shapes=True).SerializeToString()
    if not callable(target):
        raise ValueError(f"expected a tf.function or a Keras model, got {target!r:.60}")
    if not (args or kwargs) and (inputs := getattr(target, "inputs", None)):
        structure = inputs[0] if len(inputs) == 1 else target.input
        args = [tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), structure)]
    function = target if hasattr(target, "get_concrete_function") else tf.function(target)
    try:
        return graph_def(function.get_concrete_function(*args, **kwargs), (), {})
    except TypeError as error:
        raise ValueError(f"expected example inputs after the model or function: {error}") from None


def named_weights(model: Any) -> dict[str, Any]:
    """Returns each weight under a name of its own, the same whenever the model is built."""
    if isinstance(model, Mapping):
        return {str(name): weight for name, weight in model.items()}
    if hasattr(model, "named_parameters"):  # PyTorch
        return dict(model.named_parameters())
    weights = getattr(model, "weights", None) or getattr(model, "variables", model)
    if not isinstance(weights, list | tuple) or not weights:
        raise ValueError(f"expected a built model or a list of variables, got {model!r:.60}")
    paths = [getattr(w, "path", None) or getattr(w, "name", "weight") for w in weights]
    named: dict[str, Any] = {}
    for path, weight in zip(_renumbered(paths), weights, strict=True):
        name, copies = path, 0
        while name in named:
            copies += 1
            name = f"{path}_{copies}"
        named[name] = weight
    return named


def _renumbered(paths: Sequence[str]) -> Iterator[str]:
    """Numbers Keras's generated names within the model: Keras numbers them within the process."""
    keras = sys.modules.get("keras")
    classes = _class_names(keras.Layer) if keras else set()
    siblings: dict[tuple[str, str], dict[str, int]] = collections.defaultdict(dict)
    for path in paths:
        *layers, leaf = path.removesuffix(":0").split("/")
        parent = ""
        for layer in layers:
            base = re.sub(r"_\d+$", "", layer)
            if base.replace("_", "") in classes:
                seen = siblings[parent, base]
                number = seen.setdefault(layer, len(seen))
                layer = f"{base}_{number}" if number else base
            parent += f"{layer}/"
        yield parent + leaf


def _class_names(base: type) -> set[str]:
    own = {base.__name__.lower().replace("_", "")}
    return own.union(*map(_class_names, base.__subclasses__()))
