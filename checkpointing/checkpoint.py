"""One saved checkpoint, ours or another's, read without a state to restore it into."""

import contextlib
import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from checkpointing import catalog, compare, saved
from checkpointing.errors import CheckpointError, DamagedError, describe, failing
from checkpointing.format import keys
from checkpointing.format.decoding import Decoder
from checkpointing.format.dtypes import Spec
from checkpointing.keep import Keep
from checkpointing.saver import Saver
from checkpointing.stores import Location, open_store


class Checkpoint:
    """One saved checkpoint, read-only. Its `str` says which it is and where it lies.

    Get one from `Checkpoint.open` or `CheckpointManager.open`. Only a checkpoint that stock
    TensorFlow wrote needs TensorFlow to be read.

    Example:
        >>> import numpy as np
        >>> from checkpointing import CheckpointManager
        >>> with CheckpointManager("run", {"counts": np.arange(3)}) as manager:
        ...     manager.save(7, {"loss": 0.5})
        >>> checkpoint = Checkpoint.open("run")
        >>> checkpoint.step, checkpoint.metrics, checkpoint.state_dict("counts")
        (7, {'loss': 0.5}, array([0, 1, 2]))
    """

    _saved: saved.Saved

    @staticmethod
    def open(location: Location, step: catalog.Step = None) -> "Checkpoint":
        """Opens a checkpoint. Its tensors are read, and verified, only when they are asked for.

        Args:
            location: A run's folder, a folder of checkpoints, one checkpoint's folder, the folder
                or prefix of a stock TensorFlow checkpoint, or a safetensors or npz file.
            step: A number or "best". By default the newest.
        """
        return wrap(saved.find(location, step))

    def __str__(self) -> str:
        return self._saved.where

    @property
    def step(self) -> int | None:
        """The step that it was saved at; None unless Stepkeeper saved it."""
        return self._saved.manifest.step if self._saved.is_ours else None

    @property
    def metrics(self) -> dict[str, float]:
        """The metrics that were saved with it."""
        return dict(self._saved.manifest.metrics)

    @property
    def specs(self) -> dict[str, Spec]:
        """For each tensor's key, its `shape`, the name of its `dtype`, and its `nbytes`."""
        return self._saved.specs

    def read(self, keys: Iterable[str]) -> dict[str, np.ndarray]:
        """The tensors with these keys. Raises KeyError if one is not among `specs`."""
        arrays = self._saved.read([keys] if isinstance(keys, str) else keys)
        return {key: array.copy() for key, array in arrays.items()} if self._saved.held else arrays

    def state_dict(self, key: str) -> Any:
        """The saved state of one object, with NumPy arrays. Raises KeyError if there is none."""
        document = self._saved.manifest.objects[key]
        arrays = self._saved.read(name for name in self.specs if keys.owner(name) == key)
        try:
            return Decoder(arrays).decode(document)
        except Exception as error:  # its tags lead into NumPy and Python's own constructors
            problem = f"the state of {key!r} is malformed ({describe(error)})"
            raise DamagedError(f"{self} is damaged: {problem}.") from error

    def verify(self) -> None:
        """Reads every tensor, and raises DamagedError unless each matches its checksum."""
        self._saved.verify()

    def differences(self, other: "Checkpoint") -> dict[str, str]:
        """For each key whose values are not the same bit for bit, how they differ.

        Writers are left out, since their state is a place in their own files.
        """
        return dict(sorted(compare.differences(self._saved, other._saved)))

    def copy_to(self, directory: Location) -> None:
        """Commits an independent, verified copy into a folder of checkpoints, whole or not at all.

        Args:
            directory: A path or URL that holds no checkpoint of this step or a later one.
        """
        if not self._saved.is_ours:
            raise CheckpointError(f"{self} was not saved by Stepkeeper, so it cannot be copied.")
        manifest, tensors = dataclasses.replace(self._saved.manifest), self._saved.read_all()
        with (
            failing(f"Cannot save into {directory}"),
            contextlib.closing(Saver(open_store(directory), Keep(last=None))) as saver,
        ):
            saver.check(manifest.step)
            saver.commit(manifest, tensors)
            saver.prune()


def wrap(opened: saved.Saved) -> Checkpoint:
    checkpoint = Checkpoint()
    checkpoint._saved = opened
    return checkpoint


def unwrap(checkpoint: Checkpoint) -> saved.Saved:
    return checkpoint._saved


def documents(checkpoint: Checkpoint) -> dict[str, Any]:
    """For each object's key, its state as the JSON that is stored."""
    return checkpoint._saved.manifest.objects
