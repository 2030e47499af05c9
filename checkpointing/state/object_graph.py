"""The object graph by which stock `tf.train.Checkpoint` finds our tensors."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from checkpointing import private, tf_private
from checkpointing.format import bundle
from checkpointing.state.inventory import Inventory, State
from checkpointing.state.keras import attributes


def serialize(state: State, inventory: Inventory) -> bytes:
    """Lays out `state` as `tf.train.Checkpoint(**state)` sees it, pointing at our keys."""
    graph = tf_private.TrackableObjectGraph()
    nodes: list[Any] = [state]
    numbers = {id(state): 0}
    for item in nodes:  # grows while it is read
        node = graph.nodes.add()
        if isinstance(item, tf.Variable | keras.Variable):
            if key := inventory.key_of(item):
                node.attributes.add(name="VARIABLE_VALUE", checkpoint_key=key + bundle.SUFFIX)
            continue
        for name, child in _children(item).items():
            if id(child) not in numbers:
                numbers[id(child)] = len(nodes)
                nodes.append(child)
            node.children.add(node_id=numbers[id(child)], local_name=str(name))
    return graph.SerializeToString()


def match(state: State, inventory: Inventory, serialized: bytes) -> dict[str, str]:
    """For each variable's key, the tensor that a stock checkpoint's graph has in its place."""
    nodes = tf_private.TrackableObjectGraph.FromString(serialized).nodes
    if not nodes:
        return {}
    pairs: list[tuple[Any, int]] = [(state, 0)]
    if not any(edge.local_name in state for edge in nodes[0].children):
        # `model.save_weights` made the model itself the root.
        models = [part for part in state.values() if isinstance(part, keras.Layer | tf.Module)]
        pairs = [(models[0], 0)] if len(models) == 1 else []
    sources, seen = {}, {0}
    for item, number in pairs:  # grows while it is read
        if isinstance(item, tf.Variable | keras.Variable):
            if (key := inventory.key_of(item)) and nodes[number].attributes:
                sources[key] = (
                    nodes[number].attributes[0].checkpoint_key.removesuffix(bundle.SUFFIX)
                )
            continue
        children = _keras_2_children(item) | {str(n): c for n, c in _children(item).items()}
        for edge in nodes[number].children:
            if edge.local_name in children and edge.node_id not in seen:
                seen.add(edge.node_id)
                pairs.append((children[edge.local_name], edge.node_id))
    return sources


def _keras_2_children(item: Any) -> dict[str, Any]:
    """The parts of a layer under the names that Keras 2 gave them."""
    if not isinstance(item, keras.Layer):
        return {}
    children = attributes(item)
    children |= {name.removeprefix("_"): part for name, part in children.items()}
    children |= {
        old: children[new] for new, old in private.KERAS_2_NAMES.items() if new in children
    }
    if isinstance(item, keras.Sequential | keras.Function):
        weighted = [layer for layer in item.layers if layer.weights]
        children |= {f"layer_with_weights-{n}": layer for n, layer in enumerate(weighted)}
    return children


def _children(item: Any) -> Mapping[Any, Any]:
    if isinstance(item, tf_private.AutoTrackable):
        return tf.train.TrackableView.children(item)
    if isinstance(item, Mapping):
        children = dict(item)
    elif isinstance(item, list | tuple):
        children = dict(enumerate(item))
    else:
        return {}
    tracked = (tf.Variable, keras.Variable, tf_private.AutoTrackable, Mapping, list, tuple)
    return {name: child for name, child in children.items() if isinstance(child, tracked)}
