"""Reads what a traced function does off its graph."""

import re

import tensorflow as tf

from trainers.tf_internals import read_only_inputs

_WRITE = re.compile(r"Assign|Resource(Apply|SparseApply|Scatter|StridedSliceAssign|CountUp)|Rng")


def components(variable: tf.Variable) -> tuple[tf.Variable, ...]:
    """A variable's copy on each local replica; just itself if it is not replicated."""
    return variable.values if isinstance(variable, tf.distribute.DistributedValues) else (variable,)


def op_types(graph: tf.Graph) -> set[str]:
    """The types of the ops in a graph and in the functions that it calls."""
    definition = graph.as_graph_def()
    bodies = [definition.node, *(function.node_def for function in definition.library.function)]
    return {node.op for body in bodies for node in body}


def written_variables(graph: tf.Graph) -> list[tf.Variable]:
    """The variables that a function's graph may change, in any branch, in order of first use."""
    owners = {
        id(copy.handle): variable
        for variable in graph.variables
        for copy in getattr(variable, "values", [variable])  # One for each device.
    }
    written = [owners.get(id(outer)) for outer, inner in graph.captures if _is_written(inner)]
    return list({id(variable): variable for variable in written if variable is not None}.values())


def _is_written(handle: tf.Tensor) -> bool:
    if handle.dtype != tf.resource:
        return False
    for op in handle.consumers():
        if _WRITE.match(op.type):
            return True
        if op.type == "Identity" and _is_written(op.outputs[0]):
            return True
        if (read_only := read_only_inputs(op)) is not None and any(
            given is handle and index not in read_only for index, given in enumerate(op.inputs)
        ):
            return True
    return False
