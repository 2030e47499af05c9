"""What the commands that read event files share."""

import fnmatch
import posixpath
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, TypeVar

import numpy as np
import tyro

import summaries

Root = Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="ROOT")]
Run = Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="RUN")]
Patterns = Annotated[tuple[str, ...], tyro.conf.arg(metavar="PATTERN...", help_behavior_hint="")]

Key = TypeVar("Key")
CurveKey = tuple[str, str]  # The subfolder, which is "" for a run's own events, and the tag.


@dataclass(frozen=True)
class Selection:
    """The flags that choose curves."""

    root: Root
    """A folder or URL with runs at any depth."""
    run: Patterns = ()
    """Only these runs; shell patterns work."""
    tag: Patterns = ()
    """Only these tags, such as 'loss' or 'eval/*'."""
    raw: bool = False
    """Keep the points that restarts abandoned."""


@dataclass
class Experiment:
    """One training run: a folder of events, or one with `train/` and its siblings inside."""

    name: str
    location: str
    hparams: dict[str, Any] = field(default_factory=dict)
    curves: dict[CurveKey, summaries.Series[np.ndarray]] = field(default_factory=dict)


def read(flags: Selection) -> dict[str, summaries.Run]:
    if not (runs := summaries.read_runs(flags.root, raw=flags.raw)):
        raise no_events(flags.root)
    return runs


def no_events(root: str) -> ValueError:
    return ValueError(f"There are no event files under {root}; give the logdir of a run.")


def select(flags: Selection) -> list[Experiment]:
    """Returns the chosen experiments with the chosen curves. `time/*` must be asked for."""
    root, everything = flags.root, read(flags)
    by_folder: dict[str, Experiment] = {}
    for name, run in everything.items():
        parent, part = posixpath.split(name)
        if name == "." or posixpath.join(parent, "train") not in everything:
            parent, part = name, ""
        title = _root_name(root) if parent in ("", ".") else parent
        location = root if parent in ("", ".") else posixpath.join(root, parent)
        experiment = by_folder.setdefault(parent or ".", Experiment(title, location))
        experiment.hparams |= run.hparams
        experiment.curves |= {(part, tag): run.scalars(tag) for tag in scalar_tags(run)}

    folders = matching("run", flags.run, {key: [each.name] for key, each in by_folder.items()})
    chosen = [by_folder[folder] for folder in folders]
    keys = [key for experiment in chosen for key in experiment.curves]
    if not flags.tag:
        keys = [(part, tag) for part, tag in keys if not tag.startswith("time/")]
    wanted = set(matching_tags(flags.tag, keys))
    for experiment in chosen:
        experiment.curves = {key: each for key, each in experiment.curves.items() if key in wanted}
    return chosen


def label(part: str, tag: str) -> str:
    return f"{part}/{tag}" if part else tag


def scalar_tags(run: summaries.Run) -> list[str]:
    return [tag for tag, kind in run.tags.items() if kind == "scalar"]


def matching_tags(patterns: Sequence[str], keys: Iterable[CurveKey]) -> list[CurveKey]:
    """Returns the curves whose tag matches with or without its folder, as in `eval/loss`."""
    return matching("tag", patterns, {(part, tag): [tag, label(part, tag)] for part, tag in keys})


def matching(what: str, patterns: Sequence[str], names: Mapping[Key, Iterable[str]]) -> list[Key]:
    """Returns the keys of which some name matches a shell pattern; all keys if there is none."""
    known, chosen = {name for each in names.values() for name in each}, set()
    for pattern in patterns:
        matches = {name for name in known if name == pattern or fnmatch.fnmatchcase(name, pattern)}
        if not matches:
            listed = textwrap.shorten(", ".join(sorted(known)), 400, placeholder=" ...") or "none"
            raise ValueError(f"No {what} matches {pattern!r}; there are {listed}.")
        chosen |= matches
    return [key for key in names if not patterns or chosen.intersection(names[key])]


def differing(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns the names whose values are not the same in all runs that have any settings."""
    known = [each for each in settings if each]
    names = sorted({name for each in known for name in each})
    return [name for name in names if len({_canonical(each.get(name)) for each in known}) > 1]


def save(output: str, parts: Iterable[bytes]) -> None:
    """Writes a file at a path or URL."""
    parent, name = posixpath.split(output)
    folder = summaries.open_folder(parent)
    if folder.is_remote:
        folder.publish(name, parts)
        return
    path = Path(str(folder), name)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:  # in place, since it may be a pipe or a device
        file.writelines(parts)


def _canonical(value: Any) -> str:
    """Other libraries store 32 as 32.0."""
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def _root_name(root: str) -> str:
    return posixpath.basename(root.rstrip("/")) if "://" in root else Path(root).resolve().name
