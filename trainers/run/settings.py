"""A run's settings as plain values without secrets, and how two sets of them differ."""

import dataclasses
import enum
import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from summaries.internal import MASK, mask_secrets
from trainers.watch.digests import is_path

_RATE = re.compile(r"(^|[/_])(learning_rate|lr|rate)$")


def as_json(config: Any) -> dict[str, Any]:
    """A user's config as plain JSON values, with its secrets masked."""
    try:
        plain = json.loads(json.dumps({} if config is None else config, default=_simplify))
    except TypeError as error:
        raise TypeError(f"config cannot be stored: {error}") from None
    if not isinstance(plain, dict):
        raise TypeError(f"config is a {type(config).__name__}; give a dict or a dataclass.")
    return mask_secrets(plain)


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


def without_paths(settings: Any) -> Any:
    """Settings that are the same wherever their files lie, and whatever their secrets are."""
    if isinstance(settings, Mapping):
        return sorted((k, without_paths(v)) for k, v in settings.items() if v is not MASK)
    if isinstance(settings, list | tuple):
        return list(map(without_paths, settings))
    return "a path" if _is_local_path(settings) else settings


def differences(saved: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    """One phrase for each entry that is not the same. A file or a folder may have moved."""
    for name, old, new in unequal(saved, now):
        if not (old[0] == new[0] == '"' and _has_moved(json.loads(old), json.loads(new))):
            yield f"{name} was {old} and is now {new}"


def _is_local_path(value: Any) -> bool:
    return isinstance(value, str) and "://" not in value and is_path(value)


def _has_moved(old: str, new: str) -> bool:
    has_its_name = os.path.basename(old.rstrip(os.sep)) == os.path.basename(new.rstrip(os.sep))
    is_gone = os.path.exists(new) and not os.path.exists(old)
    return os.sep in old and _is_local_path(new) and (has_its_name or is_gone)


def unequal(
    saved: Mapping[str, Any], now: Mapping[str, Any], prefix: str = ""
) -> Iterator[tuple[str, str, str]]:
    """Each unequal entry's name, and its two values as text. A secret may come, go and change."""
    for key in {**saved, **now}:
        if isinstance(saved.get(key), dict) and isinstance(now.get(key), dict):
            yield from unequal(saved[key], now[key], f"{prefix}{key}.")
        elif MASK not in (saved.get(key), now.get(key)):
            old, new = (json.dumps(side[key]) if key in side else "absent" for side in (saved, now))
            if old != new:
                yield f"{prefix}{key}", old, new


def is_rate(key: str) -> bool:
    """Whether a variable is a learning rate, which a restarted script may set anew."""
    return bool(_RATE.search(key))


def describe_values(before: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    """The changes as a phrase. A `trainable` speaks for those below it."""

    def shown(value: Any) -> str:
        return f"{value:.6g}" if isinstance(value, float) else repr(value)

    phrases: list[str] = []
    covered: list[str] = []
    for key, value in new.items():
        if not (key.endswith("/trainable") and key.startswith(tuple(covered))):
            covered += [key.removesuffix("trainable")] if key.endswith("/trainable") else []
            phrases.append(f"{key} was {shown(before.get(key))} and is now {shown(value)}")
    return "; ".join(phrases[:8] + [f"and {len(phrases) - 8} more"] * (len(phrases) > 8))
