"""The errors of this package."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

from summaries import mask_urls

_LINES_SHOWN = 30


class CheckpointError(RuntimeError):
    """A checkpoint could not be saved or restored. Its `str` is the problem, then the remedy.

    Attributes:
        problem: What went wrong.
        remedy: What to do about it; empty if the problem says all. A caller may replace it.
    """

    def __init__(self, problem: str = "", remedy: str = "") -> None:
        self.problem, self.remedy = mask_urls(problem), mask_urls(remedy)
        super().__init__(self.problem)

    def __str__(self) -> str:
        separator = "\n" if "\n" in self.problem else " "
        return separator.join(filter(None, (self.problem, self.remedy)))


class MismatchError(CheckpointError):
    """A checkpoint does not fit the state that it was to be restored into.

    Attributes:
        keys: The keys that do not fit.
    """

    def __init__(self, problem: str = "", keys: Iterable[str] = (), remedy: str = "") -> None:
        super().__init__(problem, remedy)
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
    heading = f"{where} does not fit this state; nothing was restored."
    return MismatchError("\n  ".join([heading, *lines]), dict(problems), remedy)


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
