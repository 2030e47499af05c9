"""What every store offers, and the names inside one."""

import abc
import itertools
import re
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from checkpointing.format.manifest import BUNDLE

POINTER = "checkpoint"  # the file that tf.train.latest_checkpoint reads


def folder_name(step: int) -> str:
    return f"step-{step}"


def step_of(name: str) -> int | None:
    """The step of the checkpoint folder with this name, if it is one."""
    match = re.fullmatch(r"step-(0|[1-9][0-9]*)", name)
    return int(match[1]) if match else None


def pointer(steps: Sequence[int]) -> bytes:
    """The `checkpoint` file for `steps`. Its paths are relative, so that folders can be moved."""
    fields = [("model_checkpoint_path", step) for step in steps[-1:]]
    fields += [("all_model_checkpoint_paths", step) for step in steps]
    return "".join(f'{name}: "{folder_name(step)}/{BUNDLE}"\n' for name, step in fields).encode()


class Store(abc.ABC):
    """A folder of checkpoints. Its `str` is its path or URL. Failures are OSErrors."""

    @abc.abstractmethod
    def names(self) -> list[str]:
        """The files and folders at the top; none if the store does not exist."""

    @abc.abstractmethod
    def steps(self) -> list[int]:
        """The committed steps, in ascending order."""

    @abc.abstractmethod
    def read(self, name: str) -> bytes:
        """A small file's contents."""

    @abc.abstractmethod
    def fetch(self, folder: str, files: Iterable[str], version: str = "") -> Path:
        """A local folder that holds these files of `folder`, until the next fetch.

        The last one may be used again if it had the same non-empty `version`.
        """

    # Only the owner calls the rest.

    @abc.abstractmethod
    def acquire(self) -> None:
        """Becomes the one saver, and clears what a killed one left."""

    @abc.abstractmethod
    def release(self) -> None:
        """Lets another saver in."""

    @abc.abstractmethod
    def committing(self, step: int) -> AbstractContextManager[Path]:
        """Lends an empty local folder. Its files become checkpoint `step`, all of them or none."""

    @abc.abstractmethod
    def delete(self, step: int) -> None:
        """Removes a checkpoint, but no file that others have put into its folder."""

    @abc.abstractmethod
    def move(self, step: int, name: str) -> None:
        """Gives a checkpoint's folder a name under which it no longer counts."""

    @abc.abstractmethod
    def write(self, name: str, data: bytes, *, durable: bool) -> None:
        """Replaces a small file in one step."""

    def point_at(self, steps: Sequence[int]) -> None:
        """Rewrites the `checkpoint` file."""
        self.write(POINTER, pointer(steps), durable=False)

    def unused_name(self, step: int, reason: str) -> str:
        """A name such as `step-400.damaged` or `step-400.damaged-2`."""
        name, taken = f"{folder_name(step)}.{reason}", self.names()
        candidates = itertools.chain([name], (f"{name}-{n}" for n in itertools.count(2)))
        return next(candidate for candidate in candidates if candidate not in taken)
