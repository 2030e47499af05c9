"""The private names of TensorFlow that the Trainer needs. Each is under a test."""

import contextlib
import random
import re
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.eager import context, record
from tensorflow.python.framework import config, op_callbacks, random_seed
from tensorflow.python.ops import control_flow_v2_func_graphs, summary_ops_v2

Outputs = Sequence[tf.Tensor]

# For each graph, the name scopes in which `tf.vectorized_map` is tracing a body.
_vectorizing = weakref.WeakKeyDictionary[tf.Graph, set[str]]()


@contextlib.contextmanager
def temporary_seed(seed: int | None) -> Iterator[None]:
    """Replaces TensorFlow's global seed for the ops and datasets that are made inside.

    `tf.random.set_seed` cannot be undone, and it drops every cached kernel, so that each call
    would have the training step optimized and instantiated again.
    """
    eager = context.context()
    before = eager._seed, getattr(eager, "_rng", None)
    replace_seed(seed)
    try:
        yield
    finally:
        eager._seed, eager._rng = before


def replace_seed(seed: int | None) -> None:
    """For use inside `temporary_seed`."""
    context.context()._seed, context.context()._rng = seed, random.Random(seed)


def seeds_chosen(graph: tf.Graph) -> int:
    """How many ops of a graph TensorFlow has given a seed, from 0 up, since they had none."""
    return random_seed._graph_to_seed_dict.get(graph, 0)


def is_loop_body(graph: tf.Graph) -> bool:
    """Such a graph's first input counts the rounds."""
    return isinstance(graph, control_flow_v2_func_graphs.WhileBodyFuncGraph)


def capture_from_caller(graph: tf.Graph, read: Callable, spec: tf.TensorSpec) -> tf.Tensor:
    """A tensor for which each call of the function passes `read()`, run in the caller's graph.

    The public `capture_call_time_value` runs it only once, at the outermost call.
    """
    placeholder = graph.capture_call_time_value(read, spec, key=read)
    graph.function_captures.add_or_replace(read, read, placeholder, spec, is_by_ref=True)
    return placeholder


def clear_kernel_cache() -> None:
    """Makes each eager random op start its sequence again."""
    context.context().clear_kernel_cache()


def ops_are_deterministic() -> bool:
    return config.is_op_determinism_enabled()


def is_compiling_with_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def has_summary_writer() -> bool:
    """Whether `tf.summary` calls have somewhere to go."""
    return summary_ops_v2.has_default_writer()


@contextlib.contextmanager
def intercepting_ops(see: Callable[[str, Sequence, Outputs, Any], Any]) -> Iterator[None]:
    """Calls `see(type, inputs, outputs, attrs)` after each op that this thread runs or traces.

    While tracing, what it returns stands in for the outputs.
    """

    def callback(
        op_type: str, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> Any:
        op_type = op_type if type(op_type) is str else tf.compat.as_str(op_type)
        if graph is not None and op_name and (op_type == "PlaceholderWithDefault" or _vectorizing):
            _follow_vectorizing(tf.compat.as_str(op_name), graph)
        results = see(op_type, inputs, outputs or (), attrs) or outputs
        return results and list(results)  # Else `tf.split` and its kin would return a tuple.

    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


def reroute(tensor: tf.Tensor, replacement: tf.Tensor) -> None:
    """Makes the ops that take `tensor` take `replacement`."""
    for op in tensor.consumers():
        for index, given in enumerate(list(op.inputs)):
            if given is tensor:
                op._update_input(index, replacement)


def variable_of(handle: tf.Tensor) -> tf.Variable | None:
    """The variable behind a resource handle, if there is one and it is still alive."""
    variable = getattr(handle, "_parent_trackable", lambda: None)()
    return variable if isinstance(variable, tf.Variable) else None


def function_library(name: str) -> list[Any]:
    """The `FunctionDef` of a function that was called eagerly, and of all that it calls."""
    library, names = {}, [name]
    for name in names:
        if name not in library and context.context().has_function(name):
            library[name] = definition = context.context().get_function_def(name)
            names += [a.func.name for node in definition.node_def for a in node.attr.values()]
    return list(library.values())


def functions_of(graph: tf.Graph) -> dict[str, Any]:
    """The `FunctionDef`s that a graph can call, by name. `as_graph_def` would copy all of it."""
    return {tf.compat.as_str(name): x.cached_definition for name, x in graph._functions.items()}


def forget_traces(called: Collection[str], values: Iterable) -> None:
    """Makes the `tf.function`s behind the `called` functions run their Python again.

    Args:
        values: Such functions, and the objects that have them as attributes or methods.
    """
    names = {m[1] for name in called if (m := re.fullmatch(r"__[a-z]+_(.*)_\d+", name))}
    kind = tf.__internal__.function.Function
    for value in values if names else ():
        members = {n: x for cls in type(value).__mro__ for n, x in vars(cls).items()}
        members |= getattr(value, "__dict__", {})
        own = [getattr(value, name) for name, x in members.items() if isinstance(x, kind)]
        for function in [value] if isinstance(value, kind) else own:
            if any(concrete.graph.name in names for concrete in function._function_cache.values()):
                function._function_cache.clear()
        if isinstance(value, keras.Model):
            value.predict_function = value.test_function = None


def is_vectorizing() -> bool:
    """Whether `tf.vectorized_map` is tracing its body, which it then runs once for all rows.

    Only the ops that `intercepting_ops` has seen can show that.
    """
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function and not _vectorizing.get(graph):
        graph = graph.outer_graph
    return bool(_vectorizing.get(graph))


def _follow_vectorizing(op_name: str, graph: tf.Graph) -> None:
    """A body begins with a placeholder for the row's index, and ends where its conversion does."""
    if start := re.fullmatch(r"(.*)loop_body[_\d]*/PlaceholderWithDefault", op_name):
        _vectorizing.setdefault(graph, set()).add(start[1])
    elif scopes := _vectorizing.get(graph):
        scopes -= {scope for scope in scopes if op_name.startswith(f"{scope}pfor")}


def is_taping() -> bool:
    """Whether a `tf.GradientTape` is recording."""
    return bool(record.could_possibly_record())


def read_only_inputs(node: Any) -> list[int] | None:
    """Which resource inputs the `NodeDef` of a call, branch or loop only reads; else None."""
    name = "_read_only_resource_inputs"
    return list(node.attr[name].list.i) if name in node.attr else None


def cluster_spec(strategy: tf.distribute.ParameterServerStrategy) -> tf.train.ClusterSpec:
    """This strategy's public `cluster_resolver` is always None."""
    return strategy._cluster_resolver.cluster_spec()


def call_unchecked(function: Any, arguments: Any) -> Any:
    """Calls a concrete function on tensors that fit it. Checking them can outlast the call."""
    tensors = tf.nest.flatten(arguments, expand_composites=True)
    return function._call_flat(tensors, function.captured_inputs)
