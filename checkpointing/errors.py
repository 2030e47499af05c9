"""The errors of this package."""

import contextlib
import re
from collections.abc import Iterable, Iterator

import tensorflow as tf


class CheckpointError(RuntimeError):
    """A checkpoint could not be saved or restored."""


class MismatchError(CheckpointError):
    """A checkpoint does not fit the state that it was to be restored into.

    Attributes:
        keys: The keys that do not fit.
    """

    def __init__(self, message: str, keys: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.keys = list(keys)


class DamagedError(CheckpointError):
    """A checkpoint is cut, altered or partly missing."""


class LockedError(CheckpointError):
    """Another manager saves into this folder."""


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
    """An error's text, without the names of TensorFlow's kernels around it."""
    if isinstance(error, tf.errors.OpError):
        return re.sub(
            r"\{\{.*?\}\}|\s*(\[Op:|===|\n\t).*", "", error.message, flags=re.DOTALL
        ).strip()
    return str(error) or type(error).__name__
