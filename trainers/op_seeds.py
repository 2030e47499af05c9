"""Keeps the meaning that `seed=` has for TensorFlow's random ops in a graph.

Two ops with one seed draw alike, so that an image and its mask are flipped together. Yet each draws
anew in every call of the step and in every round of a loop. So such an op's stateless twin is
seeded from its `seed=` and from the *turn*: two numbers that identify the call and the rounds.
"""

import functools

import keras
import tensorflow as tf

from trainers import tf_internals

STEP = "stepkeeper_step"
"""How the name of each function starts that is traced as a step, or as the map of a dataset."""

_TURN = tf.TensorSpec([2], tf.int32)
_NO_TURN = (-1, -1)
_LARGEST_SEED = 2**31 - 1  # TensorFlow writes the seeds (0, 0) as (0, this).

_fold_in = tf.random.experimental.stateless_fold_in


def given_seed(op: tf.Operation) -> int | None:
    """The `seed=` of a random op that has just been traced. Ask once for each, in their order."""
    seeds, graph = (op.get_attr("seed"), op.get_attr("seed2")), op.graph
    before = getattr(graph, "stepkeeper_seeds_chosen", 0)
    graph.stepkeeper_seeds_chosen = chosen = tf_internals.seeds_chosen(graph)
    seed = seeds[1] % _LARGEST_SEED
    return None if seeds == (0, 0) or (chosen > before and seed == chosen - 1) else seed


def shared_seed(seed: int, generator: keras.random.SeedGenerator) -> tf.Tensor:
    """The stateless seed for an op with that `seed=`, at this place in the graph."""
    return _fold_in(_turn(tf.compat.v1.get_default_graph(), generator), seed)


def is_in_dataset(graph: tf.Graph | None) -> bool:
    """A dataset's functions run on threads of their own, at no particular step."""
    while graph and not getattr(graph, "name", "").startswith("Dataset_"):
        graph = getattr(graph, "outer_graph", None) if graph.building_function else None
    return graph is not None


def _turn(graph: tf.Graph, generator: keras.random.SeedGenerator) -> tf.Tensor:
    if not hasattr(graph, "stepkeeper_turn"):
        with graph.as_default(), tf.control_dependencies(None):
            graph.stepkeeper_turn = _new_turn(graph, generator)
    return graph.stepkeeper_turn


def _new_turn(graph: tf.Graph, generator: keras.random.SeedGenerator) -> tf.Tensor:
    if graph.is_control_flow_graph:
        turn = tf.identity(_turn(graph.outer_graph, generator))
        return _fold_in(turn, graph.inputs[0]) if tf_internals.is_loop_body(graph) else turn
    own = tf.cast(generator.state, tf.int32)
    if graph.name.startswith(STEP):  # Whatever calls a step, each call is a turn.
        return own
    # A `tf.function` is traced once, and may then be called from anywhere.
    given = tf_internals.capture_from_caller(
        graph, functools.partial(_callers_turn, generator), _TURN
    )
    return tf.where(tf.reduce_all(given == _NO_TURN), own, given)


def _callers_turn(generator: keras.random.SeedGenerator) -> tf.Tensor:
    if tf.inside_function() and not is_in_dataset(graph := tf.compat.v1.get_default_graph()):
        return _turn(graph, generator)
    return tf.constant(_NO_TURN)
