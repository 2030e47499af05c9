"""The private TensorFlow names that the Trainer needs. Each has a test of its own."""

import contextlib
import random
from collections.abc import Iterator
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

    def record(op_type: str, *args: Any, **kwargs: Any) -> None:
        types.add(op_type)

    op_callbacks.add_op_callback(record)
    try:
        yield types
    finally:
        op_callbacks.remove_op_callback(record)


def read_only_inputs(op: tf.Operation) -> list[int] | None:
    """Which resource inputs a call, branch or loop only reads; None for any other op."""
    name = "_read_only_resource_inputs"
    return op.get_attr(name) if name in op.node_def.attr else None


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
