"""A run of a bundled model, opened to be used and not changed."""

import dataclasses
import functools
import json
import os
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from checkpointing import CheckpointManager
from trainers import models
from trainers.folder import RunFolder
from trainers.models.common import Facts


class Trained:
    """Reads a run that `stepkeeper train` wrote.

    Args:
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
        recorded = _read_config(self.folder)
        self.name, self.seed = recorded["model"], recorded["seed"]
        self.model = models.load(self.name)
        types = typing.get_type_hints(self.model.Config)
        fields = [f.name for f in dataclasses.fields(self.model.Config) if f.name in recorded]
        self.config = self.model.Config(**{f: _revive(recorded[f], types[f]) for f in fields})
        self._wanted = step

    @functools.cached_property
    def step(self) -> int:
        """The step of the checkpoint in use."""
        manager = self.manager({"facts": Facts()})
        step = manager.best_step if self._wanted is None else self._wanted
        # Restoring nothing still verifies the files, and passes over a damaged newest one.
        found = manager.restore(None if step == "latest" else step, only=[])
        if found is None:
            raise ValueError(f"{self.folder} has no checkpoint yet; let it train for longer.")
        return found

    @functools.cached_property
    def facts(self) -> Facts:
        """What the model stored about its data."""
        self.restore(facts=(facts := Facts()))
        return facts

    def restore(self, **state: Any) -> None:
        """Loads parts of the checkpoint, under the names that they have in the Trainer's state."""
        self.manager(state).restore(self.step, only=list(state))

    def manager(self, state: Mapping[str, Any]) -> CheckpointManager:
        return CheckpointManager(self.folder / "checkpoints", state, read_only=True)


def _read_config(folder: RunFolder) -> dict[str, Any]:
    content = folder.read("config.json")
    if content is None:
        raise ValueError(f"{folder} has no config.json; give the --logdir of a `stepkeeper train`.")
    try:
        recorded = json.loads(content)
    except ValueError as error:
        raise ValueError(f"{folder / 'config.json'} is damaged ({error}); restore it.") from None
    if not (isinstance(recorded, dict) and {"model", "seed"} <= set(recorded)):
        raise ValueError(
            f"{folder} is not a run of a bundled model; load it with CheckpointManager in Python."
        )
    return recorded


def _revive(value: Any, kind: Any) -> Any:
    if isinstance(value, str) and Path in (kind, *typing.get_args(kind)):
        return Path(value)
    return tuple(value) if isinstance(value, list) else value
