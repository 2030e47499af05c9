"""The arguments that every logging call shares: tag, step, time and description."""

import functools
import inspect
import math
import numbers
import re
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from tensorboard.compat.proto.summary_pb2 import Summary

from summaries import events, tracing
from summaries.encoders import basic

_T = TypeVar("_T")
_F = TypeVar("_F", bound=Callable[..., None])

_USUAL_RATES = {8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000, 88200, 96000, 192000}


class Entry(NamedTuple):
    """What a logging call says of its value, whatever the kind."""

    tag: str
    step: Any = None
    walltime: float | None = None
    description: str | None = None

    def record(self, values: Sequence[Summary.Value], step: int) -> bytes:
        if self.description:
            for value in values:
                basic.describe(value, self.description)
        return events.summary_record(values, step, self.walltime)


def checked_entry(name: str, family: Any, step: Any, walltime: Any, description: Any) -> Entry:
    """Checks the arguments that all kinds share."""
    tag = tag_of(name, family)
    if walltime is not None:
        if tracing.active():
            raise RuntimeError(
                f"The walltime of {tag!r} would be fixed while tracing; leave it out."
            )
        if not math.isfinite(walltime := naming(tag, basic.number, walltime)):
            raise ValueError(f"Cannot log {tag!r}: expected walltime in seconds, got {walltime}.")
    if not isinstance(description, str | None):
        raise ValueError(
            f"Cannot log {tag!r}: expected description to be text, got {description!r:.60}."
        )
    return Entry(tag, step, walltime, description)


def step_in_place_of(parameter: str) -> Callable[[_F], _F]:
    """Lets a logging method take the step in the position of `parameter`, as tensorboardX does."""

    def decorate(method: _F) -> _F:
        at = list(inspect.signature(method).parameters).index(parameter)

        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> None:
            is_open = len(args) > at and kwargs.get("step") is None
            if is_open and _may_be_step(args[at], parameter, kwargs):
                if len(args) > at + 1 or (parameter not in kwargs and _may_be(parameter, args[at])):
                    raise ValueError(
                        f"{method.__name__}() cannot tell whether {args[at]!r:.60} is the step or "
                        f"{parameter}. Pass it by name, as step= or {parameter}=."
                    )
                args, kwargs = args[:at], kwargs | {"step": args[at]}
            method(*args, **kwargs)

        return cast(_F, call)

    return decorate


def _may_be_step(value: Any, parameter: str, named: Container[str]) -> bool:
    is_tensor = getattr(value, "shape", None) == () and re.search("int|float", str(value.dtype))
    if not (is_tensor or isinstance(value, numbers.Real)):
        return False
    if parameter != "sample_rate" or parameter in named:
        return True
    return not (is_tensor and tracing.active()) and basic.number(value) not in _USUAL_RATES


def _may_be(parameter: str, number: Any) -> bool:
    if parameter == "bad_color":  # a level of grey
        return tracing.active() or 0 <= basic.number(number) <= 255
    return parameter == "sample_rate"


def tag_of(name: str, family: Any) -> str:
    if not isinstance(name, str) or not name:
        raise ValueError(f"A tag is text that is not empty; got {name=!r:.60}.")
    if not isinstance(family, str | None):
        raise ValueError(
            f"Cannot log {name!r}: expected family, the start of the tag, to be text, got "
            f"{family!r:.60}. If that is the step, pass it by name, as step=."
        )
    return f"{family}/{name}" if family else str(name)


def naming(tag: str, function: Callable[..., _T], *args: Any) -> _T:
    """Returns `function(*args)`, and adds the tag to its errors."""
    try:
        return function(*args)
    except ValueError as error:
        raise ValueError(f"Cannot log {tag!r}: {error}.") from None
