"""What the commands that read event files share."""

import fnmatch
import posixpath
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import tyro

import summaries

Root = Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="ROOT")]
Run = Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="RUN")]
Patterns = Annotated[tuple[str, ...], tyro.conf.arg(metavar="PATTERN...", help_behavior_hint="")]


@dataclass
class Experiment:
    """One training run: a folder of events, or one with `train/` and its siblings inside."""

    name: str
    location: str
    hparams: dict[str, Any] = field(default_factory=dict)
    # By subfolder and tag. The subfolder is "" for the experiment's own events.
    curves: dict[tuple[str, str], summaries.Series[np.ndarray]] = field(default_factory=dict)


def read(root: str, raw: bool = False) -> dict[str, summaries.Run]:
    if not (runs := summaries.read_runs(root, raw=raw)):
        raise no_events(root)
    return runs


def no_events(root: str) -> ValueError:
    return ValueError(f"There are no event files under {root}; give the logdir of a run.")


def select(root: str, runs: Sequence[str], tags: Sequence[str], raw: bool) -> list[Experiment]:
    """Returns the experiments whose names match `runs`, with the curves that match `tags`."""
    everything = read(root, raw)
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

    names = matching("run", runs, (experiment.name for experiment in by_folder.values()))
    chosen = [experiment for experiment in by_folder.values() if experiment.name in names]
    keys = {key for experiment in chosen for key in experiment.curves}
    wanted = matching("tag", tags, (name for key in keys for name in (key[1], label(*key))))
    for experiment in chosen:
        experiment.curves = {
            (part, tag): series
            for (part, tag), series in experiment.curves.items()
            if ({tag, label(part, tag)} & wanted if tags else not tag.startswith("time/"))
        }
    return chosen


def label(part: str, tag: str) -> str:
    return f"{part}/{tag}" if part else tag


def printable(text: str) -> str:
    """Keeps a name from sending control codes to the terminal."""
    return summaries.mask_urls(text if text.isprintable() else repr(text))


def scalar_tags(run: summaries.Run) -> list[str]:
    return [tag for tag, kind in run.tags.items() if kind == "scalar"]


def matching(what: str, patterns: Sequence[str], names: Iterable[str]) -> set[str]:
    """Returns the names that equal or match a shell pattern; all of them if there is none."""
    known, chosen = set(names), set()
    for pattern in patterns:
        matches = {name for name in known if name == pattern or fnmatch.fnmatchcase(name, pattern)}
        if not matches:
            listed = textwrap.shorten(", ".join(sorted(known)), 400, placeholder=" ...") or "none"
            raise ValueError(f"No {what} matches {pattern!r}; there are {printable(listed)}.")
        chosen |= matches
    return chosen if patterns else known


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
