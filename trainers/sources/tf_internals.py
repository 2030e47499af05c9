"""The private parts of tf.data that the sources need. A test fails if any of them changes."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.core.framework import tensor_pb2
from tensorflow.python.eager import context

_IGNORE_STATEFUL_OPS = 1
_ENTRY = b"\n\x14tensorflow::Iterator"  # How each entry of a saved iterator starts.
DRAWS = b"epoch_num_random_samples"
"""The key under which a saved iterator holds the count of one shuffle's draws."""


def inputs(stage: tf.data.Dataset) -> list[tf.data.Dataset]:
    """The datasets that a stage reads."""
    return stage._inputs()


def stage_name(stage: tf.data.Dataset) -> str:
    """The transformation that made a stage: "Shuffle", "Repeat" and so on."""
    return type(stage).__name__.removeprefix("_").partition("Dataset")[0]


def stage_graphs(stage: tf.data.Dataset) -> list[tf.Graph]:
    """The graphs of the functions that a stage applies."""
    return [wrapper.function.graph for wrapper in stage._functions()]


def stage_functions(stage: tf.data.Dataset) -> list[Callable]:
    """The Python functions from which those graphs were traced."""
    return [wrapper._func for wrapper in stage._functions()]


def argument(stage: tf.data.Dataset, name: str) -> Any:
    """What a stage was given as `count`, `buffer_size` and so on; None if it does not keep that."""
    value = getattr(stage, f"_{name}", None)
    return value.numpy() if isinstance(value, tf.Tensor) else value


def reshuffles(stage: tf.data.Dataset) -> bool:
    """Whether a stage draws new seeds for each iterator."""
    return bool(argument(stage, "reshuffle_each_iteration") or argument(stage, "rerandomize"))


def as_graph(dataset: tf.data.Dataset) -> tf.compat.v1.GraphDef:
    """The dataset's definition, with a copy of its tensors. It shares shuffles and caches."""
    serialized = tf.raw_ops.DatasetToGraphV2(
        input_dataset=tf.data.experimental.to_variant(dataset),
        external_state_policy=_IGNORE_STATEFUL_OPS,
        strip_device_assignment=True,
    )
    return tf.compat.v1.GraphDef.FromString(serialized.numpy())


def from_graph(graph: tf.compat.v1.GraphDef, spec: Any) -> tf.data.Dataset:
    """The dataset for such a definition, whose functions must have names that are not in use."""
    # The op looks functions up in the process's library, and the dataset then keeps copies.
    for function in graph.library.function:
        context.context().add_function_def(function)
    try:
        with tf.device("CPU"):
            variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    finally:
        for function in graph.library.function:
            context.context().remove_function(function.signature.name)
    return tf.data.experimental.from_variant(variant, spec)


def stop_iterator(iterator: tf.data.Iterator, dataset: tf.data.Dataset) -> None:
    """Ends an iterator's threads now, whoever may still refer to it."""
    empty = tf.data.experimental.to_variant(dataset.take(0))
    tf.raw_ops.MakeIterator(dataset=empty, iterator=iterator._iterator_resource)


def save_iterator(iterator: tf.data.Iterator) -> bytes:
    state = tf.raw_ops.SerializeIterator(
        resource_handle=iterator._iterator_resource, external_state_policy=_IGNORE_STATEFUL_OPS
    )
    with tf.device("CPU"):
        return tf.io.serialize_tensor(state).numpy()


def restore_iterator(iterator: tf.data.Iterator, state: bytes) -> None:
    with tf.device("CPU"):
        entries = tf.io.parse_tensor(state, tf.variant)
    tf.raw_ops.DeserializeIterator(resource_handle=iterator._iterator_resource, serialized=entries)


class ShuffleCounter:
    """How many numbers a shuffle has drawn for its seeds. Each new iterator draws two.

    TensorFlow offers no way to read or set this count. But it is part of a saved iterator, and
    restoring one sets it for all that come later. So this keeps an iterator that is never read.
    """

    def __init__(self, stage: tf.data.Dataset) -> None:
        self._name = stage_name(stage)
        self._iterator = _idle_iterator(stage)

    def get(self) -> int:
        """The count. This takes about 15 µs for each place in the shuffle's buffer."""
        (entry,) = _entries(save_iterator(self._iterator), containing=DRAWS)
        keys = _keys(entry)
        with tf.device("CPU"):
            values = tf.raw_ops.UncompressElement(
                compressed=tf.io.parse_tensor(entry.tensors[0].SerializeToString(), tf.variant),
                output_types=[tf.int64] * len(keys),
                output_shapes=[[]] * len(keys),
            )
        return int(values[keys.index(DRAWS)])

    def set(self, count: int) -> None:
        state = tensor_pb2.TensorProto(dtype=tf.variant.as_datatype_enum)
        for entry in _entries(_small_state(self._name)):
            # An iterator that has no input and an empty buffer.
            values = [{DRAWS: count, b"end_of_input_sequence": 1}.get(k, 0) for k in _keys(entry)]
            tensors = [tf.make_tensor_proto(value, tf.int64) for value in values]
            state.variant_val.add(
                type_name=entry.type_name, metadata=entry.metadata, tensors=tensors
            )
        state.tensor_shape.dim.add(size=len(state.variant_val))
        restore_iterator(self._iterator, state.SerializeToString())


def _idle_iterator(stage: tf.data.Dataset) -> tf.data.Iterator:
    options = tf.data.Options()
    options.autotune.enabled = options.experimental_warm_start = False
    options.experimental_symbolic_checkpoint = False
    options.experimental_optimization.apply_default_optimizations = False
    return iter(stage.with_options(options))


@functools.cache
def _small_state(name: str) -> bytes:
    one = tf.data.Dataset.range(1)
    stage = one.shuffle(1, seed=1) if name == "Shuffle" else one.random(1, True)
    return save_iterator(_idle_iterator(stage))


def _entries(state: bytes, containing: bytes = b"") -> Iterator[tensor_pb2.VariantTensorDataProto]:
    for piece in tensor_pb2.TensorProto.FromString(state).tensor_content.split(_ENTRY)[1:]:
        if containing in piece:
            yield tensor_pb2.VariantTensorDataProto.FromString(_ENTRY + piece)


def _keys(entry: tensor_pb2.VariantTensorDataProto) -> list[bytes]:
    return [key.rpartition(b":")[2] for key in entry.metadata.split(b"@@")[1:]]
