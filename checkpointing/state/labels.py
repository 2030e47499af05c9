"""Reads the names that the user gave to the layers, metrics, modules and variables in a list."""

import functools
import re
import sys
import weakref
import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import keras

from checkpointing import private
from checkpointing.format.encoding import LONG
from checkpointing.state.frameworks import Kind
from checkpointing.state.kinds import kind_of
from checkpointing.state.names import Label

# The layers and ops whose result does not depend on the order of their inputs.
_COMMUTATIVE = ("Add", "Average", "Maximum", "Minimum", "Multiply")

# A functional model never changes, so its graph is read only once.
_graphs: "weakref.WeakKeyDictionary[Any, list[Label]]" = weakref.WeakKeyDictionary()


def of_items(items: Sequence[Any], owner: Any = None) -> list[Label]:
    """The label of each item. If `owner` is a functional model, the items are its layers."""
    if not isinstance(owner, keras.Function):
        return [Label(name := given_name(item), "" if name else _inside(item)) for item in items]
    if owner not in _graphs:
        contexts, wirings = _ancestries(owner, ordered=False), _ancestries(owner, ordered=True)
        _graphs[owner] = [Label(given_name(x), contexts[id(x)], wirings[id(x)]) for x in items]
    return _graphs[owner]


def shape_of(item: Any) -> Hashable:
    """Equal for two items if nothing but a name could tell their states apart."""
    is_variable = kind_of(item.__class__) is Kind.VARIABLE
    variables = [item] if is_variable else getattr(item, "variables", ())
    return type(item), *(str(variable.shape) for variable in variables)


def given_name(item: Any) -> str:
    """Empty unless the user has named the item."""
    name = getattr(item, "name", None) if _is_named(item) else None
    is_variable = kind_of(item.__class__) is Kind.VARIABLE  # whose class may be a strategy's
    return _unless_generated(name, "Variable" if is_variable else type(item).__name__)


def _is_named(item: Any) -> bool:
    of_tensorflow = (tf.Module, tf.Variable) if (tf := sys.modules.get("tensorflow")) else ()
    return isinstance(item, (keras.Operation, keras.Metric, keras.Variable, *of_tensorflow))


@functools.lru_cache(maxsize=1 << 16)
def _unless_generated(name: str | None, class_name: str) -> str:
    """Keras and TensorFlow generate a name from that of the class, and may add a counter."""
    name = str(name or "").removesuffix(":0")
    stem = re.sub(r"_[0-9]+$", "", name).replace("_", "").lower()
    return "" if stem == re.sub(r"[\W_]", "", class_name).lower() else name


def _inside(item: Any) -> str:
    """A digest of the names in a block of layers, or in a pair such as `(column, layer)`."""
    if isinstance(item, keras.Layer):
        return _digest(sorted(map(given_name, private.sublayers(item))))
    if not isinstance(item, list | tuple) or len(item) > LONG:
        return ""
    return _digest(given_name(x) or _inside(x) for x in item if _is_named(x))


def _ancestries(model: keras.Function, ordered: bool) -> dict[int, str]:
    """For the id of each layer, a digest of its own name and of all that lead to it."""
    by_node: dict[int, str] = {}
    by_layer = defaultdict(list)
    for node in private.nodes_of(model):
        layer, inputs = node.operation, [by_node.get(id(n), "") for n in node.parent_nodes]
        if not ordered or type(layer).__name__ in _COMMUTATIVE:
            inputs.sort()
        by_node[id(node)] = _digest([given_name(layer) or _inside(layer), *inputs])
        by_layer[id(layer)].append(by_node[id(node)])
    return {layer: _digest(sorted(calls)) for layer, calls in by_layer.items()}


def _digest(texts: Iterable[str]) -> str:
    """Empty if all of `texts` are, so that a model without names has no labels."""
    texts = list(texts)
    return f"{zlib.crc32(repr(texts).encode()):08x}" if any(texts) else ""
