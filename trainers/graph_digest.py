"""A digest of what a traced function computes, whatever its ops and layers are called.

Each op's digest is made from its type, its attributes and the digests of its inputs. Calls of other
compiled functions are followed, and ops that lead to no result or variable are left out.
"""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf
import xxhash

from trainers.graphs import is_write
from trainers.tf_internals import functions_of

_VERSION = 1  # Raise it when Stepkeeper itself traces a step differently.
_NO_PART = {"shared_name", "token", "seed", "seed2", "config_proto", "container", "message"}
_NO_PART |= {"metadata", "debug_name", "output_shapes", "parallel_iterations"}


def graph_digest(function: Any, name_of: Callable[[tf.Tensor], str | None]) -> str | None:
    """For a concrete function. It starts with a digest of what decides whether two can be compared.

    Args:
        name_of: Describes each tensor that it has captured. If it cannot, there is no digest.
    """
    definition, graph = function.function_def, function.graph
    captured = {id(inner): name_of(outer) for outer, inner in graph.captures}
    if None in captured.values():
        return None
    inputs = [captured.get(id(x)) or f"input {i}" for i, x in enumerate(graph.inputs)]
    results, writes = GraphDigests(functions_of(graph)).of(definition, inputs)
    shapes = [(x.shape, x.dtype) for x in graph.inputs if id(x) not in captured]
    is_xla = definition.attr["_XlaMustCompile"].b if "_XlaMustCompile" in definition.attr else False
    gpus = len(tf.config.get_visible_devices("GPU"))
    conditions = _digest(tf.__version__, keras.__version__, _VERSION, gpus, is_xla, shapes)
    # The results come in the order of their keys.
    keys = sorted(outputs) if isinstance(outputs := graph.structured_outputs, dict) else []
    return f"#{conditions} {_digest(keys, results, sorted(writes))}"


class GraphDigests:
    """Digests the `FunctionDef`s of a library."""

    def __init__(self, library: Mapping[str, Any]) -> None:
        self._library = library
        self._whole: dict[str, tuple[str, bool]] = {}

    def of(self, definition: Any, inputs: Sequence[str]) -> tuple[list[str], list[str]]:
        """The digests of a function's results and of its writes, given those of its inputs."""
        arguments = (argument.name for argument in definition.signature.input_arg)
        outputs: dict[str, str | list[str]] = dict(zip(arguments, inputs, strict=False))
        writers: dict[str, tuple[str, set[str]]] = {}  # By node, its digest and its inputs.
        writes: list[str] = []

        def tensor(name: str) -> str:
            node, _, port = name.partition(":")
            made = outputs[node]
            return made[int(port.rpartition(":")[2])] if isinstance(made, list) else made + port

        for node in _in_order(definition.node_def):
            names = node.input
            given = [tensor(name) for name in names if name[0] != "^"]
            if node.op == "Identity":
                outputs[node.name] = given
                continue
            # A read sees the writes to its variable that come before it.
            earlier = (writers.get(name[1:]) for name in names if name[0] == "^")
            after = sorted(x[0] for x in earlier if x and not x[1].isdisjoint(given))
            if node.op.endswith("PartitionedCall"):
                outputs[node.name], written = self.of(
                    self._library[node.attr["f"].func.name], given
                )
            else:
                attributes, has_writes = self._attributes(node)
                outputs[node.name] = digest = _digest(node.op, attributes, given, after)
                written = [digest] if has_writes or is_write(node.op) else []
            if written:
                writes += written
                writers[node.name] = _digest(sorted(written)), set(given)
        results = (definition.ret[argument.name] for argument in definition.signature.output_arg)
        return list(map(tensor, results)), writes

    def _attributes(self, node: Any) -> tuple[list, bool]:
        """Those that bear on the result, and whether a branch or a loop among them writes."""
        attributes: list = []
        has_writes = "LookupTableInsert" in node.op
        for name, value in sorted(node.attr.items()):
            if called := [value.func] if value.HasField("func") else list(value.list.func):
                digests, flags = zip(*(self._function(f.name) for f in called), strict=True)
                attributes.append(digests)
                has_writes |= any(flags)
            elif name[0] != "_" and name not in _NO_PART:
                attributes.append(xxhash.xxh3_64_intdigest(value.SerializeToString()))
        return attributes, has_writes

    def _function(self, name: str) -> tuple[str, bool]:
        if name not in self._whole:
            definition = self._library[name]
            inputs = [f"input {i}" for i in range(len(definition.signature.input_arg))]
            results, writes = self.of(definition, inputs)
            self._whole[name] = _digest(results, sorted(writes)), bool(writes)
        return self._whole[name]


def _in_order(nodes: Sequence[Any]) -> list[Any]:
    """Each after those that it takes inputs from. Mostly they are so already."""
    pending = collections.deque(nodes)
    missing, ordered = {node.name for node in nodes}, []
    while pending:
        node = pending.popleft()
        if any(name.lstrip("^").partition(":")[0] in missing for name in node.input):
            pending.append(node)
        else:
            missing.remove(node.name)
            ordered.append(node)
    return ordered


def _digest(*parts: Any) -> str:
    return xxhash.xxh3_64_hexdigest(repr(parts).encode())
