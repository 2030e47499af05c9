"""Honours a model's own `fit` and `evaluate`, by standing in where those call Keras's."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras

from trainers.errors import TrainingError
from trainers.watch.code import names_in

_inside: set[tuple[int, str]] = set()


def has_own(model: keras.Model, name: str) -> bool:
    """Whether the model's class has such a method, and this call does not come from that."""
    is_other = getattr(type(model), name) is not getattr(keras.Model, name)
    return is_other and (id(model), name) not in _inside


def refuse_unless_honoured(model: keras.Model) -> None:
    who, instead = type(model).__name__, "Move what it adds into train_step, or use trainers.Run."
    for name in ("make_train_function", "make_test_function"):
        if has_own(model, name):
            raise TrainingError(f"{who} has its own {name}, which fit cannot call.", instead)
    code = getattr(inspect.unwrap(type(model).fit), "__code__", None)
    if has_own(model, "fit") and code and "fit" not in names_in(code):
        raise TrainingError(f"{who} has its own fit, which does not call Keras's.", instead)


@contextlib.contextmanager
def standing_in(model: keras.Model, name: str, ours: Callable[..., Any]) -> Iterator[None]:
    """Inside, Keras's method of that name calls `ours` for this model, with arguments by name."""
    owner = next(cls for cls in keras.Model.__mro__ if name in vars(cls))
    theirs = vars(owner)[name]

    def method(self: keras.Model, *args: Any, **kwargs: Any) -> Any:
        if self is not model:
            return theirs(self, *args, **kwargs)
        names = list(inspect.signature(theirs).parameters)[1:]
        return ours(**dict(zip(names, args, strict=False)), **kwargs)

    setattr(owner, name, method)
    _inside.add((id(model), name))
    try:
        yield
    finally:
        _inside.discard((id(model), name))
        setattr(owner, name, theirs)
