"""What a run records about itself, to notice when a restart is not the same run."""

import dataclasses
import enum
import functools
import importlib.metadata
import json
import os
import platform
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainers.console import Console
from trainers.errors import TrainingError
from trainers.folder import RunFolder
from trainers.tf_internals import ops_are_deterministic

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_ENABLE_ONEDNN_OPTS")


class Settings:
    """What must stay the same for a resume, and the environment, which should for an exact one."""

    def __init__(
        self, config: Any, mode: str, seed: int, replicas: int, allow_changes: bool, name: str
    ) -> None:
        self._given: dict[str, Any] = {"config": as_json(config), "mode": mode, "seed": seed}
        self._replicas, self._name = replicas, name
        self.allow_changes = allow_changes
        self._in_effect = False

    def compare(self, record: Mapping[str, Any], out: Console) -> str:
        """Refuses or announces what is not as in a checkpoint's record, and returns the changes."""
        self._in_effect = False
        if changes := "; ".join(differences(record["settings"], self._given)):
            if not self.allow_changes:
                raise TrainingError(
                    f"The run in {self._name} has other settings: {changes}. "
                    "Use another logdir, or go on with allow_changes=True (--allow-changes)."
                )
            out.say(f"Continuing with changed settings: {changes}.")
        now = environment(self._replicas)
        later = {key: now[key] for key in ("stepkeeper", "op determinism")}  # Format 1 lacks them.
        before = later | record["environment"]
        if outside := "; ".join(differences(before, now)):
            out.warn(f"The resume may not be bit-exact: {outside}.")
        return changes

    def new_numbers(self, record: Mapping[str, Any]) -> set[float]:
        """The floats in the config that a record's config does not have."""
        now, before = (tf.nest.flatten(s["config"]) for s in (self._given, record["settings"]))
        return {value for value in now if isinstance(value, float) and value not in before}

    def take_effect(self, folder: RunFolder | None) -> None:
        """Records the config, before the first step that runs under it."""
        if folder and not self._in_effect:
            folder.record_config(self._given["config"])
        self._in_effect = True

    def state_dict(self) -> dict[str, Any]:
        return {"settings": self._given, "environment": environment(self._replicas)}


def as_json(config: Any) -> dict[str, Any]:
    """A user's config as plain JSON values."""
    try:
        plain = json.loads(json.dumps({} if config is None else config, default=_simplify))
    except TypeError as error:
        raise TypeError(f"config cannot be stored: {error}") from None
    if not isinstance(plain, dict):
        raise TypeError(f"config is a {type(config).__name__}; give a dict or a dataclass.")
    return plain


def _simplify(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, set | frozenset):
        return sorted(value)
    if type(value).__name__.endswith("Namespace"):
        return vars(value)
    raise TypeError(f"it holds a {type(value).__name__}. Use numbers, strings, lists and dicts.")


def environment(replicas: int) -> dict[str, Any]:
    """Whatever outside the program can change the last bits of a result."""
    gpus = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {
        "stepkeeper": _version(),
        "tensorflow": tf.__version__,
        "keras": keras.__version__,
        "numpy": np.__version__,
        "processor": _processor(),
        "gpus": [details.get("device_name") for details in gpus],
        "threads": tf.config.threading.get_intra_op_parallelism_threads() or cores,
        "replicas": replicas,
        "op determinism": ops_are_deterministic(),
        **{name: os.environ[name] for name in _THREAD_VARIABLES if name in os.environ},
    }


@functools.cache
def _version() -> str | None:
    found = importlib.metadata.distributions(name="stepkeeper")  # None in a bare checkout.
    return next((distribution.version for distribution in found), None)


@functools.cache
def _processor() -> str:
    info = Path("/proc/cpuinfo")
    match = info.exists() and re.search(r"model name\s*: (.*)", info.read_text())
    return match[1] if match else platform.machine()


def differences(
    saved: Mapping[str, Any], now: Mapping[str, Any], prefix: str = ""
) -> Iterator[str]:
    """One phrase for each entry that is not the same."""
    for key in {**saved, **now}:
        if isinstance(saved.get(key), dict) and isinstance(now.get(key), dict):
            yield from differences(saved[key], now[key], f"{prefix}{key}.")
            continue
        old, new = (json.dumps(side[key]) if key in side else "absent" for side in (saved, now))
        if old != new:
            yield f"{prefix}{key} was {old} and is now {new}"
