"""Tells the frameworks' objects apart without importing a framework that the program has not."""

import contextlib
import contextvars
import functools
import operator
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

TENSORS = ("tensorflow.Tensor", "torch.Tensor", "jax.Array")

_chosen = contextvars.ContextVar[str | None]("framework", default=None)


def is_a(value: Any, *names: str) -> bool:
    """Whether a value is of one of some classes, such as "tensorflow.data.Dataset"."""
    for name in names:
        package, get_class = _parsed(name)
        if (module := sys.modules.get(package)) and isinstance(value, get_class(module)):
            return True
    return False


def classes(*names: str) -> tuple[type, ...]:
    """Those of the classes whose packages have been imported."""
    pairs = ((sys.modules.get(package), get_class) for package, get_class in map(_parsed, names))
    return tuple(get_class(module) for module, get_class in pairs if module)


@functools.cache
def _parsed(name: str) -> tuple[str, operator.attrgetter]:
    package, _, path = name.partition(".")
    return package, operator.attrgetter(path)


def current() -> str:
    """The framework that the program trains with. That is TensorFlow, unless it has only others."""
    imported = (name for name in ("tensorflow", "torch", "jax") if sys.modules.get(name))
    return _chosen.get() or next(imported, "tensorflow")


@contextlib.contextmanager
def using(name: str) -> Iterator[None]:
    """Inside, `current` is that framework, or "numpy"."""
    token = _chosen.set(name)
    try:
        yield
    finally:
        _chosen.reset(token)


def is_symbolic(value: Any) -> bool:
    """Whether it stands for a tensor in a trace, and has no numbers."""
    if (tf := sys.modules.get("tensorflow")) and tf.is_symbolic_tensor(value):
        return True
    return is_a(value, "jax.core.Tracer") or (is_a(value, "torch.Tensor") and value.is_meta)


def as_tensor(array: np.ndarray) -> Any:
    """An array as the `current` framework wants it. JAX takes NumPy's, and PyTorch has no text."""
    framework, is_text = current(), array.dtype.kind in "OSTU"
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if framework == "tensorflow":
        import tensorflow as tf

        is_object = array.dtype.kind in "OT"
        return tf.constant(array.astype(object), tf.string) if is_object else tf.constant(array)
    return sys.modules["torch"].from_numpy(array) if framework == "torch" and not is_text else array


def leaves(nest: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """What lies in nested dicts, lists, tuples and JAX's pytrees, each with its path."""
    if isinstance(nest, Mapping | list | tuple):
        for name, part in _items(nest):
            yield from leaves(part, f"{key}/{name}")
    elif (jax := sys.modules.get("jax")) and not hasattr(nest, "shape"):
        for path, leaf in jax.tree_util.tree_leaves_with_path(nest):
            yield key + jax.tree_util.keystr(path), leaf
    else:
        yield key, nest


def _items(nest: Mapping | list | tuple) -> Iterable[tuple[Any, Any]]:
    """A dict's come in the order of its keys, as in `tf.nest`."""
    if isinstance(nest, Mapping):
        return sorted(nest.items(), key=lambda item: str(item[0]))
    return enumerate(nest)
