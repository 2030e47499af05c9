"""The object graph by which stock `tf.train.Checkpoint` finds our tensors."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from checkpointing import private
from checkpointing.format import bundle
from checkpointing.state.inventory import Inventory, State


def serialize(state: State, inventory: Inventory) -> bytes:
    """Lays out `state` as `tf.train.Checkpoint(**state)` sees it, pointing at our keys."""
    graph = private.TrackableObjectGraph()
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
    """For each variable's key, the tensor that stock TensorFlow would give it from this graph."""
    nodes = private.TrackableObjectGraph.FromString(serialized).nodes
    found = {}
    pairs: list[tuple[Any, int]] = [(state, 0)] if nodes else []
    seen = {0}
    for item, number in pairs:  # grows while it is read
        if isinstance(item, tf.Variable | keras.Variable):
            if (key := inventory.key_of(item)) and nodes[number].attributes:
                found[key] = nodes[number].attributes[0].checkpoint_key.removesuffix(bundle.SUFFIX)
            continue
        children = {str(name): child for name, child in _children(item).items()}
        for edge in nodes[number].children:
            if edge.local_name in children and edge.node_id not in seen:
                seen.add(edge.node_id)
                pairs.append((children[edge.local_name], edge.node_id))
    return found


def _children(item: Any) -> Mapping[Any, Any]:
    if isinstance(item, private.AutoTrackable):
        return tf.train.TrackableView.children(item)
    if isinstance(item, Mapping):
        children = dict(item)
    elif isinstance(item, list | tuple):
        children = dict(enumerate(item))
    else:
        return {}
    tracked = (tf.Variable, keras.Variable, private.AutoTrackable, Mapping, list, tuple)
    return {name: child for name, child in children.items() if isinstance(child, tracked)}
