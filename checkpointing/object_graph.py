"""The object graph by which stock `tf.train.Checkpoint` finds our tensors."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from checkpointing import bundle, private
from checkpointing.inventory import Inventory, State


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
