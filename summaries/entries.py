"""The arguments that every logging call shares: tag, step, time and description."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from tensorboard.compat.proto.summary_pb2 import Summary

from summaries import events, tracing
from summaries.encoders import basic

_T = TypeVar("_T")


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
