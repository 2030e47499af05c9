"""The private parts of tf.data that the sources need. A test fails if any of them changes."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf
from tensorflow.core.framework import tensor_pb2
from tensorflow.python.data.ops import structured_function
from tensorflow.python.data.util import structure
from tensorflow.python.eager import context

_IGNORE_STATEFUL_OPS = 1
_KEPT_AS = {"dataset": "_input_dataset", "options": "_options_attr"}
_ENTRY = b"\n\x14tensorflow::Iterator"  # How each entry of a saved iterator starts.
DRAWS = b"epoch_num_random_samples"
"""The key under which a saved iterator holds the count of one shuffle's draws."""


def inputs(stage: tf.data.Dataset) -> list[tf.data.Dataset]:
    """The datasets that a stage reads."""
    return stage._inputs()


def reading_of(reader: tf.data.Dataset) -> tf.data.Dataset:
    """The `flat_map` or `interleave` over paths that a reader such as `TextLineDataset` hides."""
    return reader._impl


def stage_name(stage: tf.data.Dataset) -> str:
    """The transformation that made a stage: "Shuffle", "Repeat" and so on."""
    return type(stage).__name__.removeprefix("_").partition("Dataset")[0]


def stage_graphs(stage: tf.data.Dataset) -> list[tf.Graph]:
    """The graphs of the functions that a stage applies."""
    return [wrapper.function.graph for wrapper in stage._functions()]


def stage_wrappers(stage: tf.data.Dataset) -> list[Any]:
    """What tf.data keeps of each of a stage's functions. Its `function` is the concrete one."""
    return stage._functions()


def with_arguments(stage: tf.data.Dataset, change: Callable[[Any], Any], **more: Any) -> Any:
    """A stage like this one, with `change` applied to the datasets that it reads.

    Its functions are not traced again. Raises `LookupError` if it has not kept its arguments.
    """
    arguments = {}
    for name, parameter in list(inspect.signature(type(stage).__init__).parameters.items())[1:]:
        if (kept := _KEPT_AS.get(name, f"_{name}")) in vars(stage):
            arguments[name] = _as_argument(vars(stage)[kept], change)
        elif parameter.default is parameter.empty:
            raise LookupError(f"its {stage_name(stage)} stage cannot be made again")
    if "_seed2" in vars(stage):
        arguments["seed"] = int(stage._seed2)
    if isinstance(choice := arguments.get("deterministic"), str):
        arguments["deterministic"] = {"true": True, "false": False}.get(choice)
    return type(stage)(**arguments | more)


def stage_callable(stage: tf.data.Dataset) -> Callable:
    return _as_callable(stage._functions()[0])


def _as_argument(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, structured_function.StructuredFunctionWrapper):
        return _as_callable(value)
    if isinstance(value, tf.Tensor) and value.shape.rank == 0 and value.dtype.is_integer:
        return int(value)  # TensorFlow 2.19 takes no tensor for the size of a prefetch.
    leaves = tf.nest.flatten(value) if isinstance(value, list | tuple | dict) else [value]
    has_datasets = leaves and all(isinstance(leaf, tf.data.Dataset) for leaf in leaves)
    return tf.nest.map_structure(change, value) if has_datasets else value


def _as_callable(wrapper: Any) -> Callable:
    """Calls a stage's function as it was traced. Python's values may be others by now."""

    def call(*element: Any) -> Any:
        return call_traced(
            wrapper, element if type(wrapper._input_structure) is tuple else element[0]
        )

    return in_place_of(wrapper, call, is_seeded=is_seeded(wrapper))


def in_place_of(wrapper: Any, function: Callable, *, is_seeded: bool) -> Callable:
    """Marks a function that calls a stage's, so that the user's own can still be found."""
    marked = tf.autograph.experimental.do_not_convert(function)
    vars(marked).update(original=python_of(wrapper), is_seeded=is_seeded)
    return marked


def is_seeded(wrapper: Any) -> bool:
    """Whether a stage's function draws only from its element's seed."""
    return getattr(wrapper._func, "is_seeded", False)


def python_of(wrapper: Any) -> Callable:
    return getattr(wrapper._func, "original", wrapper._func)


def call_traced(wrapper: Any, element: Any, handles: Mapping[int, tf.Tensor] | None = None) -> Any:
    """Calls the graph of a stage's function. `handles` replace those that it captured, by id."""
    function, tensors = (
        wrapper.function,
        structure.to_tensor_list(wrapper._input_structure, element),
    )
    captured = [(handles or {}).get(id(x), x) for x in function.captured_inputs]
    results = tf.nest.flatten(function._call_flat(tensors, captured))
    return structure.from_compatible_tensor_list(wrapper.output_structure, results)


def traced_again(wrapper: Any, name: str) -> Any:
    """A stage's function, traced now, in a graph whose name starts with `name`."""
    return structured_function.StructuredFunctionWrapper(
        wrapper._func, f"{name}()", input_structure=wrapper._input_structure
    )


def local_variable(value: tf.Tensor) -> tf.Tensor:
    """The handle of a variable that each call of the function under trace makes anew."""
    handle = tf.raw_ops.VarHandleOp(
        dtype=value.dtype, shape=value.shape, shared_name=context.anonymous_name()
    )
    tf.raw_ops.AssignVariableOp(resource=handle, value=value)
    return handle


def stage_functions(stage: tf.data.Dataset) -> list[Callable]:
    """The Python functions from which those graphs were traced."""
    return list(map(python_of, stage._functions()))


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


def undistributed(data: Any) -> Any:
    """For a distributed dataset, this process's batches. Anything else stays as it is."""
    if not isinstance(data, tf.distribute.DistributedDataset):
        return data
    if (dataset := getattr(data, "_original_dataset", None)) is not None:
        return dataset
    (dataset,), replicas = data._datasets, len(data._strategy.extended.worker_devices)
    if replicas == 1:
        return dataset
    # Each of a function's batches is meant for one replica.
    return dataset.rebatch(replicas * tf.nest.flatten(next(iter(dataset)))[0].shape[0])
