"""Reads the variables of an `Inventory`: TensorFlow's, or Keras's on its other backends."""

import math
import re
from typing import Any

from trainers.frameworks import is_a

Variable = Any


def value_of(variable: Variable) -> Any:
    """The tensor of a variable's first copy. It is not copied, and no peer is asked."""
    variable = variable if is_a(variable, "tensorflow.Variable") else variable.value
    if not is_a(variable, "tensorflow.Variable"):
        return variable
    from trainers import graphs

    return graphs.first_value(variable)


def dtype_of(variable: Variable) -> str:
    return getattr(variable.dtype, "name", variable.dtype)


def is_floating(variable: Variable) -> bool:
    return "float" in dtype_of(variable)


def shape_of(variable: Variable) -> tuple[int | None, ...]:
    """TensorFlow may know neither a size nor the rank."""
    return (None,) if getattr(variable.shape, "rank", 0) is None else tuple(variable.shape)


def count_of(variable: Variable) -> int:
    """Its number of elements, or 0 if that is not fixed."""
    return math.prod(size or 0 for size in shape_of(variable))


def is_generator_state(variable: Variable) -> bool:
    """Whether a variable is that of a `SeedGenerator` or of a `tf.random.Generator`."""
    return bool(re.search("seed|StateVar", variable.name)) and "int" in str(variable.dtype)
