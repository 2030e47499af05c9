"""A model's `Config` on its way into a run's config.json, and back."""

import contextlib
import dataclasses
import json
import os
import types
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from trainers.run.folder import RunFolder


def record(
    name: str, seed: int, config: Any, logdir: Any, fixed: Sequence[str] = ()
) -> dict[str, Any]:
    """What is needed to build the model again. It refuses a change to the `fixed` settings.

    A run from before a setting existed had its default, so for that run the default is no change.
    """
    values, stored = {"model": name, "seed": seed, **dataclasses.asdict(config)}, None
    with contextlib.suppress(OSError, ValueError):  # The Trainer deals with the folder.
        stored = logdir and read(RunFolder(logdir))
    if not stored:
        return values
    if stored["model"] != name:
        raise ValueError(f"{logdir} holds a run of {stored['model']}; train into another --logdir.")
    for field in dataclasses.fields(config):
        key, value = field.name, values[field.name]
        if key not in stored and value == field.default:
            del values[key]
        elif key in fixed and stored.get(key) != json.loads(json.dumps(value)):
            raise ValueError(
                f"The run in {logdir} has {key} {stored.get(key)}, which cannot change; "
                "train into another --logdir."
            )
    return values


def read(folder: RunFolder) -> dict[str, Any]:
    """What `record` gave for a run. The errors are for someone who has named a wrong folder."""
    remedy = "give the folder of a run, which is the --logdir of `stepkeeper train`"
    if not (folder.is_remote or os.path.isdir(folder / "")):
        if os.path.exists(folder.location):
            raise NotADirectoryError(f"{folder} is a file; first {remedy}.")
        nearby = _runs_in(Path(folder.location).parent, "beside")
        raise FileNotFoundError(f"There is no folder {folder}; {remedy}.{nearby}")
    if (content := folder.read("config.json")) is None:
        inside = _runs_in(Path(folder.location), "in")
        raise ValueError(f"{folder} has no config.json; {remedy}.{inside}")
    try:
        recorded = json.loads(content)
    except ValueError as error:
        raise ValueError(f"{folder / 'config.json'} is damaged ({error}); restore it.") from None
    if not (isinstance(recorded, dict) and {"model", "seed"} <= set(recorded)):
        raise ValueError(
            f"{folder} is not a run of a bundled model; load it with CheckpointManager in Python."
        )
    _check(recorded, {"model": str, "seed": int}, folder)
    return recorded


def revive(kind: type, recorded: dict[str, Any], folder: RunFolder) -> Any:
    """The `Config` that was recorded."""
    hints = {key: hint for key, hint in typing.get_type_hints(kind).items() if key in recorded}
    _check(recorded, hints, folder)
    values = {key: tuple(v) if isinstance(v := recorded[key], list) else v for key in hints}
    for key, value in values.items():
        if isinstance(value, str) and Path in (hints[key], *typing.get_args(hints[key])):
            values[key] = Path(value)
    return kind(**values)


def _runs_in(folder: Path, where: str) -> str:
    runs = [str(config.parent) for config in sorted(folder.glob("*/config.json"))[:5]]
    return f" The runs {where} it are {', '.join(runs)}." if runs else ""


def _check(recorded: dict[str, Any], hints: dict[str, Any], folder: RunFolder) -> None:
    for key, hint in hints.items():
        if not _fits(recorded[key], hint):
            raise ValueError(
                f"{folder / 'config.json'} gives {key} as {json.dumps(recorded[key])}, which is of "
                "the wrong type; put back the value that the run was trained with."
            )


def _fits(value: Any, hint: Any) -> bool:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return any(_fits(value, part) for part in parts)
    if origin is Literal:
        return value in parts
    if origin is tuple:
        is_whole = isinstance(value, list) and (parts[-1] is ... or len(value) == len(parts))
        return is_whole and all(_fits(item, parts[0]) for item in value)
    return isinstance(value, {float: int | float, Path: str}.get(hint, origin or hint))
