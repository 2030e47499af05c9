"""Reads what a traced function does off its graph."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from trainers.tf_internals import read_only_inputs

_WRITE = re.compile(r"Assign|Resource(Apply|SparseApply|Scatter|StridedSliceAssign|CountUp)|Rng")
_STATEFUL_RANDOM = re.compile(
    r"Random(?!Dataset|IndexShuffle|GammaGrad)|Multinomial|(Parameterized)?TruncatedNormal"
    r"|SampleDistorted|.*CandidateSampler"
)


def components(variable: tf.Variable) -> tuple[tf.Variable, ...]:
    """A variable's copy on each local replica; just itself if it is not replicated."""
    return variable.values if isinstance(variable, tf.distribute.DistributedValues) else (variable,)


def first_value(variable: tf.Variable) -> tf.Tensor:
    copy = components(variable)[0]
    return tf.raw_ops.ReadVariableOp(resource=copy.handle, dtype=copy.dtype)


class Ops:
    """The ops of a graph or of some `FunctionDef`s, with those of the functions that they call.

    Attributes:
        types: Those of all the ops.
        used_types: Those of the ops that a result or an effect depends on.
        called: The names of the compiled functions that are called.
        callbacks: The tokens of the ops that call the user's Python.
        drops_summaries: It calls `tf.summary`, and was traced with no writer for that.
    """

    def __init__(self, graph: tf.Graph | None = None, functions: Sequence[Any] = ()) -> None:
        bodies = []  # Each one's nodes, its results, and the ops that it runs for their effect.
        if graph:
            definition = graph.as_graph_def()
            functions = [*functions, *definition.library.function]
            names = ([item.name for item in end] for end in (graph.outputs, graph.control_outputs))
            bodies.append((definition.node, *names))
        bodies += [(f.node_def, f.ret.values(), f.control_ret.values()) for f in functions]
        self.used_types = {node.op for body in bodies for node in _needed(*body)}
        nodes = [node for body, *_ in bodies for node in body]
        self.types = {node.op for node in nodes}
        self.called = {node.attr["f"].func.name for node in nodes if "PartitionedCall" in node.op}
        self.called |= set() if graph else {function.signature.name for function in functions}
        self.callbacks = {
            node.attr["token"].s.decode()
            for node in nodes
            if "PyFunc" in node.op and "write_summary" not in node.name  # The writer's own.
        }
        self.drops_summaries = any(
            re.search(r"write_summary[_\d]*/Const$", node.name) for node in nodes
        ) and not any(re.match("Write.*Summary", op_type) for op_type in self.types)


def stateful_draws(op_types: Iterable[str]) -> list[str]:
    """Those of the types whose ops count their own calls, from 0 in every process."""
    return sorted(filter(_STATEFUL_RANDOM.match, op_types))


def is_write(op_type: str) -> bool:
    """Whether such an op changes the variable that is its first input."""
    return bool(_WRITE.match(op_type))


def written_variables(graph: tf.Graph) -> list[tf.Variable]:
    """The variables that a function's graph may change, in any branch, in order of first use."""
    owners = {
        id(copy.handle): variable
        for variable in graph.variables
        for copy in getattr(variable, "values", [variable])  # One for each device.
    }
    names = _written(op.node_def for op in graph.get_operations() if op.type != "Const")
    written = [owners.get(id(outer)) for outer, inner in graph.captures if inner.op.name in names]
    return list({id(variable): variable for variable in written if variable is not None}.values())


def written_inputs(function: Any) -> list[int]:
    """The indices of the inputs that a `FunctionDef` may change, if they are variables."""
    names = _written(function.node_def)
    return [index for index, x in enumerate(function.signature.input_arg) if x.name in names]


def _written(nodes: Iterable[Any]) -> set[str]:
    """The names of the nodes and arguments that are passed to something that may write to them."""
    names, copied_from = [], {}
    for node in nodes:
        if node.op == "Identity":
            copied_from[node.name] = node.input[0]
        elif (read_only := [] if is_write(node.op) else read_only_inputs(node)) is not None:
            names += [name for index, name in enumerate(node.input) if index not in read_only]
    for name in names:
        names += filter(None, [copied_from.pop(name.partition(":")[0], None)])
    return set(names)


def _needed(nodes: Sequence[Any], results: Iterable[str], effects: Iterable[str]) -> Iterator[Any]:
    """The nodes whose values lead to a result or an effect. A random draw is no effect."""
    unvisited = {node.name: node for node in nodes}
    names = [*results, *(name for name in effects if "seed2" not in unvisited[name].attr)]
    for name in names:
        if node := unvisited.pop(name.partition(":")[0], None):
            names += node.input
            yield node
