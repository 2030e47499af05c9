"""The generators and datasets that a piece of the user's code can get at."""

import functools
from typing import Any

from trainers.frameworks import is_a
from trainers.sources.base import Source
from trainers.watch.code import is_users_code
from trainers.watch.generators import global_generators, is_generator
from trainers.watch.places import Place, find

_SEEDED = ("tensorflow.random.Generator", "keras.random.SeedGenerator", "keras.Layer")


class Reach:
    """Sorts the values that the Watch finds from some roots.

    Attributes:
        places: Where all those values are kept.
        generators: Those of Python, NumPy and PyTorch, and the variables of TensorFlow's and
            Keras's. They come in the same order in each run of a program.
        datasets: Each stage of each `tf.data.Dataset`.
    """

    def __init__(self, *roots: Any) -> None:
        self.places = find(*roots, deep=True, parts=_parts)
        values = {id(place.get()): place.get() for place in self.places}.values()
        self.generators = [*{id(x): x for value in values for x in _generators(value)}.values()]
        self.datasets = [value for value in values if is_a(value, "tensorflow.data.Dataset")]

    @property
    def authored_places(self) -> list[Place]:
        """Those that the user's own code names."""
        return [x for x in self.places if any(map(is_users_code, x.code))]

    @functools.cached_property
    def uses_global_generators(self) -> bool:
        """Whether the code calls functions of `random` or `np.random`."""
        return bool(global_generators(used_in=self.places))


def _parts(value: Any) -> list | None:
    if is_a(value, "tensorflow.data.Dataset"):
        from trainers.sources import tf_internals

        return [*tf_internals.inputs(value), *tf_internals.stage_functions(value)]
    if is_a(value, "tensorflow.types.experimental.PolymorphicFunction"):
        return [value.python_function]
    is_leaf = is_a(value, *_SEEDED, "tensorflow.Tensor", "torch.Tensor", "jax.Array")
    is_run = type(value).__module__.startswith("trainers.own")
    return [] if is_leaf or is_run or isinstance(value, Source) or is_generator(value) else None


def _generators(value: Any) -> list:
    if is_a(value, "tensorflow.random.Generator"):
        return [value.state]
    if is_a(value, "keras.random.SeedGenerator"):
        return [_assignable(value.state)]
    if is_a(value, "keras.Layer"):
        weights = {id(weight) for weight in value.weights}
        return [
            _assignable(v) for v in value.variables if id(v) not in weights and "seed" in v.name
        ]
    return [value] if is_generator(value) else []


def _assignable(variable: Any) -> Any:
    """The tf.Variable behind a Keras variable, or on another backend that one itself."""
    return variable.value if is_a(variable.value, "tensorflow.Variable") else variable
