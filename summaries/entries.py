"""The arguments that every logging call shares: tag, step, time and description."""

import functools
import inspect
import math
import numbers
import re
from collections.abc import Callable, Sequence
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
            if len(args) > at and kwargs.get("step") is None and _is_number(args[at]):
                meaning = "step" if parameter in kwargs else _meaning(args[at], parameter)
                if meaning == "step" and len(args) == at + 1:
                    args, kwargs = args[:at], kwargs | {"step": args[at]}
                elif meaning != parameter:
                    raise ValueError(
                        f"{method.__name__}() cannot tell whether {args[at]!r:.60} is the step or "
                        f"{parameter}. Pass it by name, as step= or {parameter}=."
                    )
            method(*args, **kwargs)

        return cast(_F, call)

    return decorate


def family_and_step(positional: Any, family: Any, step: Any) -> tuple[Any, Any]:
    """Returns the family and the step, one of which was passed by position."""
    if step is None and not isinstance(positional, str) and _is_number(positional):
        return family, positional
    if family is not None:
        raise TypeError(f"Got {positional!r:.60} by position, as well as {family=} and {step=}.")
    return positional, step


def _is_number(value: Any) -> bool:
    if getattr(value, "shape", None) == ():
        return bool(re.search("int|float", str(value.dtype)))
    return isinstance(value, numbers.Real)


def _meaning(number: Any, parameter: str) -> str | None:
    """Returns "step" or `parameter` for a number in that position, or None if it can be either."""
    is_known = not (tracing.active() and hasattr(number, "shape"))  # a traced tensor has no value
    if parameter == "sample_rate":
        return parameter if not is_known or basic.number(number) in _USUAL_RATES else None
    if parameter == "bad_color":  # which can be a level of grey
        return None if not is_known or 0 <= basic.number(number) <= 255 else "step"
    return "step"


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
