"""Reads off a `tf.data.Dataset` what matters for getting back to a place in it."""

import collections
import functools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from trainers.graphs import written_variables
from trainers.sources import tf_internals
from trainers.sources.tf_internals import argument
from trainers.tf_internals import ops_are_deterministic

COPY_BYTES = 2**28
"""The most data inside a dataset whose definition is still copied, to read or to change it."""

SAVED_EXACTLY = {
    *("Range", "Random", "Tensor", "TensorSlice", "FixedLengthRecord", "TextLine", "TFRecord"),
    *("Map", "ParallelMap", "Filter", "FlatMap", "Interleave", "ParallelInterleave"),
    *("Batch", "ParallelBatch", "PaddedBatch", "Unbatch", "GroupByWindow", "Restructured"),
    *("Shuffle", "Repeat", "Take", "Skip", "Shard", "Zip", "DirectedInterleave"),
    *("DenseToRagged", "Prefetch", "Options"),
}
"""Stages whose saved iterators go on exactly. A test compares each with replay at every batch."""

_INSIDE_A_FUNCTION = SAVED_EXACTLY - {"Shuffle", "Random"}
_KEEP_THE_LENGTH = SAVED_EXACTLY - {"DirectedInterleave", "Filter", "Shard", "Skip", "Take"}
_RUN_AHEAD = {"Prefetch", "ParallelMap", "ParallelBatch", "ParallelInterleave"}
_STOP_EARLY = {"Take", "TakeWhile", "Zip", "DirectedInterleave"}


class Stage:
    """One transformation in a pipeline.

    Attributes:
        later: The names of the stages that its elements go through, the nearest first.
        thread: Stages with the same number run in the same thread.
    """

    def __init__(self, dataset: tf.data.Dataset, later: tuple[str, ...]) -> None:
        self.dataset, self.later = dataset, later
        self.name = tf_internals.stage_name(dataset)
        self.graphs = tf_internals.stage_graphs(dataset)
        self.nodes = [node for graph in self.graphs for node in nodes_of(graph.as_graph_def())]
        is_seeded = any(map(tf_internals.is_seeded, tf_internals.stage_wrappers(dataset)))
        self.random_ops = [] if is_seeded else list(filter(is_random, self.nodes))
        self.variables = [v for graph in self.graphs for v in written_variables(graph)]
        self.runs_python = any("PyFunc" in node.op for node in self.nodes)
        self.reshuffles = tf_internals.reshuffles(dataset)
        self.thread = sum(name in _RUN_AHEAD for name in later)

    @property
    def has_state(self) -> bool:
        """Whether its function may give another result for the same element."""
        return bool(self.random_ops or self.variables or self.runs_python)

    @property
    def is_seeded(self) -> bool:
        return (argument(self.dataset, "seed"), argument(self.dataset, "seed2")) != (0, 0)

    @property
    def is_parallel(self) -> bool:
        calls = argument(self.dataset, "num_parallel_calls")
        return calls is not None and calls != 1 and not ops_are_deterministic()

    @property
    def is_cut_off(self) -> bool:
        """Whether a thread reads it ahead of a stage that stops early, and so by chance how far."""
        path = (self.name, *self.later)
        ahead = [index for index, name in enumerate(path) if name in _RUN_AHEAD]
        return bool(ahead and _STOP_EARLY.intersection(path[ahead[0] :]))


class Pipeline:
    """A dataset and all that it is made from.

    Args:
        in_turn: It is to be read without threads, as other code uses its Python's generators.
    """

    def __init__(self, dataset: tf.data.Dataset, in_turn: bool = False) -> None:
        self.dataset, self.in_turn = dataset, in_turn
        self.stages = [Stage(stage, later) for stage, later in walk(dataset)]
        self.variables = list({id(v): v for s in self.stages for v in s.variables}.values())
        # A seeded map still lists the generators that it was traced with, but captures none.
        names_variables = any(graph.variables for s in self.stages for graph in s.graphs)
        self.reads_variables = names_variables and self.has_resources
        self.runs_python = any(stage.runs_python for stage in self.stages)
        self.has_generator = any(n.op == "GeneratorDataset" for s in self.stages for n in s.nodes)
        self.is_endless = any(
            stage.name == "Repeat"
            and argument(stage.dataset, "count") < 0
            and not _STOP_EARLY.intersection(stage.later)
            for stage in self.stages
        ) or bool(dataset.cardinality() == tf.data.INFINITE_CARDINALITY)

    @functools.cached_property
    def sizes(self) -> list[int]:
        """The number of elements in each dataset that it starts from; negative if not known."""
        sources = (s.dataset for s in self.stages if not tf_internals.inputs(s.dataset))
        return [int(source.cardinality()) for source in sources]

    @property
    def runs_ahead(self) -> bool:
        """Whether a thread may read it while the step runs."""
        by_itself = any(stage.name in _RUN_AHEAD for stage in self.stages)
        return (
            by_itself
            or self.dataset.options().autotune.enabled
            or not (self.reads_variables or self.in_turn)
        )

    @property
    def has_fixed_length(self) -> bool:
        """Whether all epochs are sure to be equally long."""
        if any(stage.has_state for stage in self.stages):
            return False
        return all({*s.later} <= _KEEP_THE_LENGTH for s in self.stages if s.reshuffles)

    @property
    def caches_chance(self) -> bool:
        """Whether a cache keeps what was drawn in the first epoch."""
        return any("Cache" in s.later and (s.reshuffles or s.has_state) for s in self.stages)

    @property
    def repeats_noise(self) -> bool:
        """Whether it has seeded `tf.random` ops, which start again with each iterator."""
        fresh = (stage for stage in self.stages if "Cache" not in stage.later)
        return not self.is_endless and any(_is_seeded(n) for s in fresh for n in s.random_ops)

    @property
    def draws_by_chance(self) -> bool:
        """Whether its TensorFlow draws would depend on timing, or be the same in each epoch."""
        drawing = [stage for stage in self.stages if stage.random_ops or stage.variables]
        threads = {(id(variable), s.thread) for s in drawing for variable in s.variables}
        races = any(s.is_parallel or (s.variables and s.is_cut_off) for s in drawing)
        needs_copy = (self.repeats_noise or self.has_unseeded_noise) and not races
        is_stuck = needs_copy and (self.has_resources or not self.can_copy)
        return races or is_stuck or len(threads) > len(self.variables)

    @property
    def has_unseeded_noise(self) -> bool:
        return not all(_is_seeded(node) for stage in self.stages for node in stage.random_ops)

    @functools.cached_property
    def can_copy(self) -> bool:
        """Whether its definition can be copied, and cheaply."""
        held = [x for stage in self.stages for x in argument(stage.dataset, "tensors") or ()]
        if sum(map(size_in_bytes, held + self._captured())) > COPY_BYTES:
            return False
        try:
            return bool(tf_internals.as_graph(self.dataset).node)
        except tf.errors.OpError:
            return False

    @property
    def has_resources(self) -> bool:
        """Whether its functions use a variable or a lookup table."""
        return any(tensor.dtype == tf.resource for tensor in self._captured())

    def opened_late(self) -> list[Stage]:
        """The shuffles that draw their seeds after an epoch has begun, or more than once in it."""
        uses = collections.Counter(id(stage.dataset) for stage in self.stages)
        return [
            stage
            for stage in self.stages
            if stage.reshuffles
            and (uses[id(stage.dataset)] > 1 or {"Repeat", "Concatenate"} & {*stage.later})
        ]

    def why_not_saved(self) -> str:
        """What keeps its iterator from being saved exactly. Empty if nothing does."""
        for stage in self.stages:
            if stage.has_state:
                return "it runs Python" if stage.runs_python else "a map in it draws random numbers"
            inner = {m[1] for n in stage.nodes if (m := re.match(r"(.+)Dataset(V\d)?$", n.op))}
            if unknown := ({stage.name} - SAVED_EXACTLY) | (inner - _INSIDE_A_FUNCTION):
                return f"the state of its {min(unknown)} stage is not known to restore exactly"
        return ""

    def gives_up_order(self, stage: Stage) -> bool:
        """Whether a stage, or a dataset that its function makes, has `deterministic=False`."""
        if not stage.is_parallel:
            inner = any(_deterministic(node) == "false" for node in stage.nodes)
            return inner and not ops_are_deterministic()
        choice = argument(stage.dataset, "deterministic")
        if choice is None and self.can_copy:  # An interleave keeps it only in its definition.
            nodes = tf_internals.as_graph(stage.dataset).node
            choice = _deterministic([n for n in nodes if "deterministic" in n.attr][-1])
        by_option = self.dataset.options().deterministic is False
        return choice == "false" or (choice != "true" and by_option)

    def _captured(self) -> list[tf.Tensor]:
        return [x for s in self.stages for graph in s.graphs for x in graph.external_captures]


def walk(dataset: tf.data.Dataset, later: tuple[str, ...] = ()) -> Iterator[tuple[Any, tuple]]:
    """Each stage from the last to the first, with the names of those that come after it."""
    yield dataset, later
    for source in tf_internals.inputs(dataset):
        yield from walk(source, (tf_internals.stage_name(dataset), *later))


def nodes_of(graph: tf.compat.v1.GraphDef) -> list[Any]:
    """The nodes of a graph and of the functions that it calls."""
    return [*graph.node, *(n for function in graph.library.function for n in function.node_def)]


def is_random(node: Any) -> bool:
    """Whether a node is one of `tf.random`'s, which keep a count of their calls."""
    return "seed" in node.attr and "seed2" in node.attr


def size_in_bytes(tensor: tf.Tensor) -> int:
    if tensor.dtype == tf.string:
        return int(tf.reduce_sum(tf.cast(tf.strings.length(tensor), tf.int64)))
    return int(np.prod(tensor.shape)) * (tensor.dtype.size if tensor.dtype.is_numeric else 1)


def _is_seeded(node: Any) -> bool:
    return bool(node.attr["seed"].i or node.attr["seed2"].i)


def _deterministic(node: Any) -> str:
    return node.attr["deterministic"].s.decode() if "deterministic" in node.attr else "default"
