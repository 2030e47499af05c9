"""The errors of this package."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

_LINES_SHOWN = 30


class CheckpointError(RuntimeError):
    """A checkpoint could not be saved or restored."""


class MismatchError(CheckpointError):
    """A checkpoint does not fit the state that it was to be restored into.

    Attributes:
        keys: The keys that do not fit.
    """

    def __init__(self, message: str = "", keys: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.keys = list(keys)


class DamagedError(CheckpointError):
    """A checkpoint is cut, altered or partly missing."""


class LockedError(CheckpointError):
    """Another manager saves into this folder."""


def mismatch(where: object, problems: Sequence[tuple[str, str]], remedy: str) -> MismatchError:
    """The error that lists keys, each with what is wrong with it."""
    lines = [f"{key}: {problem}" for key, problem in problems[:_LINES_SHOWN]]
    if len(problems) > _LINES_SHOWN:
        lines.append(f"and {len(problems) - _LINES_SHOWN} more")
    listing = "".join(f"  {line}\n" for line in lines)
    return MismatchError(
        f"{where} does not fit this state; nothing was restored.\n{listing}{remedy}", dict(problems)
    )


@contextlib.contextmanager
def failing(what: str, kinds: tuple[type[Exception], ...] = (OSError,)) -> Iterator[None]:
    """Turns errors of these `kinds` into CheckpointErrors that start with `what`."""
    try:
        yield
    except CheckpointError:
        raise
    except kinds as error:
        raise CheckpointError(f"{what}: {describe(error)}") from error


def describe(error: BaseException) -> str:
    return str(error) or type(error).__name__
