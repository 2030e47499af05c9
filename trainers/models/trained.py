"""A run of a bundled model, opened to be used and not changed."""

import contextlib
import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np

from checkpointing import Checkpoint, CheckpointManager
from checkpointing.internal import despite_pruning
from trainers import models
from trainers.datasets import drawings, idx, pictures
from trainers.models import configs
from trainers.models.common import Metadata
from trainers.run.folder import RunFolder

Part = TypeVar("Part")


class Trained:
    """Reads a run that `stepkeeper train` wrote, or the average of its checkpoints.

    Args:
        location: The run's folder or URL.
        step: The checkpoint to use. By default the best where there is one, else the newest.

    Attributes:
        name: The model's.
        model: Its module.
        config: Its `Config`, as it was trained.
        seed: The run's.
    """

    def __init__(
        self, location: str | os.PathLike[str], step: int | Literal["best", "latest"] | None = None
    ) -> None:
        self.folder = RunFolder(location)
        recorded = configs.read(self.folder)
        self.name, self.seed = recorded["model"], recorded["seed"]
        self.model = models.load(self.name)
        # The weights are the same in either layout, and the default one runs on any device.
        recorded.pop("data_format", None)
        self.config = configs.revive(self.model.Config, recorded, self.folder)
        self._wanted = step

    @functools.cached_property
    @despite_pruning
    def checkpoint(self) -> Checkpoint:
        """The checkpoint in use. It is read once."""
        manager = self.manager({})
        step = manager.best_step if self._wanted is None else self._wanted
        if (checkpoint := manager.open(None if step == "latest" else step)) is None:
            raise ValueError(f"{self.folder} has no checkpoint yet; let it train for longer.")
        return checkpoint

    @property
    def step(self) -> int | None:
        return self.checkpoint.step

    @functools.cached_property
    def metadata(self) -> Metadata:
        """What the model stored about its data."""
        return Metadata(self.checkpoint.state_dict("facts"))

    def restore(self, name: str, part: Part) -> Part:
        """Fills `part` with what has this name in the Trainer's state, and returns it."""
        self.manager({name: part}).restore(self.checkpoint, only=[name])
        return part

    def manager(self, state: Mapping[str, Any]) -> CheckpointManager:
        return CheckpointManager(self.folder.location, state, read_only=True)

    def read_images(self, paths: tuple[Path, ...]) -> np.ndarray:
        """Picture files as uint8 [count, height, width], framed as the training images were."""
        if not paths:
            raise ValueError("Name one or more picture files after the run.")
        size = tuple(self.metadata["size"])
        if "framing" not in self.metadata:  # Runs of version 0.1 did not store it.
            self.metadata["framing"] = drawings.Framing(0, max(size))
            with contextlib.suppress(OSError, ValueError):
                self.metadata["framing"] = drawings.measure(idx.load(self.config.data).train_images)
        framing = self.metadata["framing"]
        return np.stack([drawings.fit(pictures.read(path), size, framing) for path in paths])
