"""Finds which inputs of a traced function one of its results is computed from."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from trainers import tf_internals

# Their other inputs only weigh the first, as for a replica or a batch, or say where to send it.
_PASS_ON_FIRST = ("MulNoNan", "CollectiveReduce")
_CALLED = ("f", "then_branch", "else_branch")


def inputs_behind(function: Any) -> dict[str, list[tf.Tensor]]:
    """For each key that a concrete function returns, the inputs of its graph that lead to it."""
    graph, name = function.graph, function.function_def.signature.name
    library = {each.signature.name: each for each in tf_internals.function_library(name)}

    @functools.cache
    def behind(name: str, output: int) -> set[int]:
        return _inputs_behind(library[name], output, behind)

    places = {id(tensor): index for index, tensor in enumerate(graph.outputs)}
    return {
        key: [graph.inputs[index] for index in behind(name, places[id(result)])]
        for key, result in (graph.structured_outputs or {}).items()
        if id(result) in places
    }


def _inputs_behind(
    definition: Any, output: int, behind: Callable[[str, int], set[int]]
) -> set[int]:
    """The same by index, for a `FunctionDef`. `behind` answers for the functions that it calls."""
    nodes = {node.name: node for node in definition.node_def}
    pending = [definition.ret[definition.signature.output_arg[output].name]]
    seen = set(pending)
    while pending:
        name, _, port = pending.pop().partition(":")
        if (node := nodes.get(name)) is None:
            continue
        inputs = [tensor for tensor in node.input if not tensor.startswith("^")]
        if node.op.startswith(_PASS_ON_FIRST):
            inputs = inputs[:1]
        elif node.op.endswith(("PartitionedCall", "If")):
            skipped, index = node.op.endswith("If"), int(port.rpartition(":")[2])
            called = [node.attr[key].func.name for key in _CALLED if key in node.attr]
            used = {skipped + i for function in called for i in behind(function, index)}
            inputs = inputs[:skipped] + [inputs[i] for i in used]
        pending += {*inputs} - seen
        seen.update(inputs)
    arguments = definition.signature.input_arg
    return {index for index, argument in enumerate(arguments) if argument.name in seen}
