"""The private TensorFlow names that the Trainer needs. A test fails if any of them changes."""

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import op_callbacks


@contextlib.contextmanager
def temporary_seed(seed: int) -> Iterator[None]:
    """Replaces TensorFlow's global seed for the ops and datasets that are made inside.

    `tf.random.set_seed` cannot be undone, and it drops every cached kernel, so that each call
    would have the training step optimized and instantiated again.
    """
    eager = context.context()
    before = eager._seed, getattr(eager, "_rng", None)
    eager._seed, eager._rng = seed, random.Random(seed)
    try:
        yield
    finally:
        eager._seed, eager._rng = before


@contextlib.contextmanager
def recorded_op_types() -> Iterator[set[str]]:
    """Collects the types of the ops that this thread runs inside."""
    types: set[str] = set()

    with _calling_back(lambda op_type, *_, **__: types.add(tf.compat.as_str(op_type))):
        yield types


def replacing_ops(
    op_type: str, replace: Callable[[Sequence[tf.Tensor]], tf.Tensor | None]
) -> contextlib.AbstractContextManager:
    """In graphs that are traced inside, lets `replace(inputs)` stand in for such an op's output."""

    def callback(found: str, inputs: Any, *_: Any, graph: Any = None, **__: Any) -> Any:
        output = replace(inputs) if found == op_type and graph is not None else None
        return None if output is None else [output]

    return _calling_back(callback)


@contextlib.contextmanager
def _calling_back(callback: Callable) -> Iterator[None]:
    op_callbacks.add_op_callback(callback)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(callback)


def read_only_inputs(op: tf.Operation) -> list[int] | None:
    """Which resource inputs a call, branch or loop only reads; None for any other op."""
    name = "_read_only_resource_inputs"
    return op.get_attr(name) if name in op.node_def.attr else None


def cluster_spec(strategy: tf.distribute.ParameterServerStrategy) -> tf.train.ClusterSpec:
    """This strategy's public `cluster_resolver` is always None."""
    return strategy._cluster_resolver.cluster_spec()


def stages(dataset: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    """The dataset and all that it is made from."""
    yield dataset
    for source in dataset._inputs():
        yield from stages(source)


def stage_name(stage: tf.data.Dataset) -> str:
    """The transformation that made a stage: "Shuffle", "Repeat" and so on."""
    return type(stage).__name__.removeprefix("_").removesuffix("Dataset")


def stage_graphs(stage: tf.data.Dataset) -> list[tf.Graph]:
    """The graphs of the functions that a stage applies."""
    return [wrapper.function.graph for wrapper in stage._functions()]
