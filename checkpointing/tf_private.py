"""Every private name of TensorFlow that this package relies on."""

from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import trackable_object_graph_pb2

TrackableObjectGraph = trackable_object_graph_pb2.TrackableObjectGraph

# The base of tf.Module, tf.train.Checkpoint and loaded SavedModels.
AutoTrackable = tf.__internal__.tracking.AutoTrackable


def shared_numpy(tensor: tf.Tensor) -> Any:
    """Like `tensor.numpy()`, but without the copy if the tensor is in host memory."""
    return tensor._numpy()
