"""Makes a map's random draws a function of the element's place, so that threads cannot race.

Each element gets a seed from a `Dataset.random` beside the map's input. The map's function is then
called with generators that are made for that element alone.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from trainers import op_seeds
from trainers.graph_digest import graph_digest
from trainers.graphs import Ops, stateful_draws, written_variables
from trainers.sources import tf_internals
from trainers.sources.description import name_of_capture
from trainers.sources.pipeline import Stage
from trainers.sources.reach import Reach
from trainers.tf_internals import forget_traces
from trainers.tf_randomness import TensorFlowRandomness
from trainers.variables import is_generator_state


def seeded_map(stage: Stage, source: tf.data.Dataset, seed: int) -> tf.data.Dataset | None:
    """The map of that stage over `source`, or None if its draws cannot be seeded."""
    (wrapper,) = tf_internals.stage_wrappers(stage.dataset)
    if stage.random_ops and not (wrapper := _without_stateful_ops(wrapper)):
        return None
    generators = written_variables(wrapper.function.graph)
    if not all(map(is_generator_state, generators)):
        return None

    def call(element: Any, number: tf.Tensor) -> Any:
        own = {
            id(x.handle): _generator_like(x, number, index) for index, x in enumerate(generators)
        }
        return tf_internals.call_traced(wrapper, element, own)

    seeds = tf.data.Dataset.random(seed, rerandomize_each_iteration=True)
    calls = tf_internals.argument(stage.dataset, "num_parallel_calls")
    function = tf_internals.in_place_of(wrapper, call, is_seeded=True)
    return tf.data.Dataset.zip((source, seeds)).map(function, calls, True if calls else None)


def _generator_like(variable: tf.Variable, number: tf.Tensor, index: int) -> tf.Tensor:
    """The handle of a new variable, which lives for one call of the function."""
    seed = tf.stack([number, tf.constant(index, tf.int64)])
    state = tf.random.stateless_uniform(variable.shape, seed, 0, 2**30, tf.int64)
    return tf_internals.local_variable(tf.cast(state, variable.dtype))


def _without_stateful_ops(wrapper: Any) -> Any:
    """Traces a stage's function again, with `tf.random`'s ops drawing from a generator.

    It gives None if Python's values have changed since, so that the function would be another.
    """
    digest = functools.partial(graph_digest, name_of=_name_of)
    forget = _forgetting(wrapper)
    forget()
    if digest(tf_internals.traced_again(wrapper, op_seeds.STEP).function) != digest(
        wrapper.function
    ):
        return None
    forget()
    with TensorFlowRandomness(0, None).tracing():
        seeded = tf_internals.traced_again(wrapper, op_seeds.STEP)
    forget()
    return None if stateful_draws(Ops(seeded.function.graph).used_types) else seeded


def _forgetting(wrapper: Any) -> Callable[[], None]:
    """Gives a function that has the `tf.function`s inside a stage's function traced anew."""
    called: Sequence[str] = [*Ops(wrapper.function.graph).called]
    values = [x.get() for x in Reach(tf_internals.python_of(wrapper)).places] if called else []
    return lambda: forget_traces(called, values)


def _name_of(tensor: tf.Tensor) -> str:
    return name_of_capture(tensor) or str(id(tensor))
