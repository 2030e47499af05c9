"""Describes a `tf.data.Dataset` without reading it: its stages, functions and contents."""

import inspect
from typing import Any

import tensorflow as tf

from trainers.graph_digest import graph_digest
from trainers.sources import tf_internals
from trainers.sources.pipeline import Stage, walk
from trainers.sources.reach import Reach
from trainers.tf_internals import variable_of
from trainers.variables import value_of
from trainers.watch import digests
from trainers.watch.description import Entry, Parts, is_authored, is_authored_function

_ONLY_FOR_SPEED = {"Prefetch", "Options", "Cache", "AssertCardinality", "Restructured"}
_SETTINGS = (
    *("batch_size", "drop_remainder", "count", "start", "stop", "step", "size", "shift", "stride"),
    *("num_shards", "index", "cycle_length", "block_length", "padding_values", "tensors"),
    *("reshuffle_each_iteration", "seed2", "record_bytes", "header_bytes", "filenames"),
)


def describe_tensorflows(value: Any) -> str | Parts | None:
    """For TensorFlow's own kinds of values. None for the others."""
    if isinstance(value, tf.Tensor) and not value.dtype.is_numpy_compatible:
        return "a tensor"
    if isinstance(value, tf.RaggedTensor | tf.SparseTensor):
        return Parts("a tensor", {"values": tf.nest.flatten(value, expand_composites=True)})
    if isinstance(value, tf.data.Dataset):
        return describe_dataset(value)
    if isinstance(value, tf.lookup.StaticHashTable):
        pairs = zip(*(x.numpy().tolist() for x in value.export()), strict=True)
        return digests.of_items(sorted(pairs))
    if isinstance(value, tf.DType):
        return value.name
    if isinstance(value, tf.random.Generator):
        return type(value).__name__
    return "a strategy" if isinstance(value, tf.distribute.Strategy) else None


def describe_dataset(dataset: tf.data.Dataset) -> Parts:
    """Names the stages from the first to the last, as "map", "batch" and "map 2"."""
    parts: dict[str, Any] = {"elements": Entry("", digests.digest(dataset.element_spec))}
    stages = [Stage(stage, later) for stage, later in walk(dataset)][::-1]
    order: list[str] = []
    for stage in stages:
        if stage.name not in _ONLY_FOR_SPEED:
            order.append(name := stage.name.removeprefix("Parallel").lower())
            parts[name if order.count(name) == 1 else f"{name} {order.count(name)}"] = _Stage(stage)
    return Parts(".".join(order), parts)


def name_of_capture(tensor: tf.Tensor) -> str | None:
    """For a tensor that a graph has captured. None if its contents cannot be seen, as a table's."""
    if tensor.dtype != tf.resource:
        return digests.of_array(tensor) if tensor.dtype.is_numpy_compatible else None
    if (variable := variable_of(tensor)) is None:
        return None
    return digests.of_array(value_of(variable)) if variable.dtype.is_floating else "a counter"


class _Stage:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage

    def _described(self) -> Parts:
        stage, dataset = self._stage, self._stage.dataset
        names = [*_SETTINGS, *["buffer_size"] * (stage.name == "Shuffle")]
        parts = {name: tf_internals.argument(dataset, name) for name in names}
        parts = {k.replace("seed2", "seed"): x for k, x in parts.items() if x is not None}
        if isinstance(parts.get("filenames"), tf.data.Dataset):  # It is the stage before this.
            del parts["filenames"]
        if functions := tf_internals.stage_functions(dataset):
            parts["function"] = _Functions(stage, functions)
        return Parts("a stage", parts)


class _Functions:
    """A stage's functions. Their graph decides, and their code can name the change."""

    def __init__(self, stage: Stage, functions: list[Any]) -> None:
        self._stage, self._functions = stage, functions

    def _described(self) -> Parts:
        functions = self._functions
        if self._stage.runs_python:  # TensorFlow has wrapped the user's generator many times.
            functions = _authored_in(functions)
        parts = {f"code {i + 1}" if i else "code": x for i, x in enumerate(functions)}
        wrappers = tf_internals.stage_wrappers(self._stage.dataset)
        graphs = [graph_digest(wrapper.function, name_of_capture) for wrapper in wrappers]
        if all(graphs) and not self._stage.runs_python and not self._names_files():
            conditions, bodies = zip(*(str(graph).split() for graph in graphs), strict=True)
            parts["graph"] = Entry("", f"{digests.digest(conditions)} {digests.digest(bodies)}")
        return Parts("a function", parts)

    def _names_files(self) -> bool:
        """A folder's name may be a constant in the graph, and the folder may move."""
        constants = (node.attr["value"].tensor for node in self._stage.nodes if node.op == "Const")
        texts = (text for constant in constants for text in constant.string_val[:1])
        return any(digests.is_path(text.decode(errors="replace")) for text in texts)


def _authored_in(functions: list[Any]) -> list[Any]:
    """The first function or object of the user's that each of these functions leads to."""
    reached = ([place.get() for place in Reach(function).places] for function in functions)
    firsts = (next(filter(_is_authored, values), None) for values in reached)
    return list({id(value): value for value in firsts if value is not None}.values())


def _is_authored(value: Any) -> bool:
    function = getattr(value, "__func__", value) if inspect.isroutine(value) else None
    return is_authored_function(function) or is_authored(type(value).__module__)
