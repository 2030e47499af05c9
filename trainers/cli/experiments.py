"""What the commands that read event files share."""

import contextlib
import fnmatch
import functools
import itertools
import json
import posixpath
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, TypeVar

import numpy as np
import tyro

import summaries
from trainers.folders.history import History
from trainers.folders.status import Status
from trainers.suggestions import did_you_mean

Root = Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="ROOT")]
Run = Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="RUN")]
Patterns = Annotated[tuple[str, ...], tyro.conf.arg(metavar="PATTERN...", help_behavior_hint="")]
Conditions = Annotated[
    tuple[tuple[str, ...], ...],
    tyro.conf.UseAppendAction,
    tyro.conf.arg(metavar="NAME=VALUE...", help_behavior_hint=""),
]

SEED_SETTING = re.compile(r"(^|[._])seed$", re.IGNORECASE)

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
    where: Conditions = ()
    """Only the runs with these settings. A name that comes twice takes either value."""


@dataclass(eq=False)
class Experiment:
    """One training run: a folder of events, or one with `train/` and its siblings inside.

    Attributes:
        parts: For each folder of its events, by the name under the root, what its tags start with.
    """

    name: str
    location: str
    hparams: dict[str, Any] = field(default_factory=dict)
    curves: dict[CurveKey, summaries.Series[np.ndarray]] = field(default_factory=dict)
    parts: dict[str, str] = field(default_factory=dict)

    @functools.cached_property
    def history(self) -> History:
        return History.read(self.location)

    @functools.cached_property
    def status(self) -> Status | None:
        return Status.read(self.location, self.history)

    @property
    def step(self) -> int | None:
        """Where the job is or has ended, or else the last step with a point."""
        if self.status and self.status.state in ("running", "finished", "stopped"):
            return self.status.step
        steps = [int(curve.steps.max()) for curve in self.curves.values()]
        return max([*steps, *([self.status.step] if self.status else [])], default=None)

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """The hparams and, if they name no seed, the one that the script has set."""
        if any(map(SEED_SETTING.search, self.hparams)) or not (record := self.history.record):
            return self.hparams
        seed = record.settings.get("seed")
        return self.hparams | ({"seed": seed} if isinstance(seed, int) else {})


def read(flags: Selection) -> dict[str, summaries.Run]:
    if not (runs := summaries.read_runs(flags.root, raw=flags.raw)):
        raise no_events(flags.root)
    return runs


def no_events(root: str) -> ValueError:
    return ValueError(f"There are no event files under {root}; give the logdir of a run.")


def gather(root: str, everything: Mapping[str, summaries.Run]) -> list[Experiment]:
    """Joins the folders of each run. It reads no curve."""
    by_folder: dict[str, Experiment] = {}
    for name, run in everything.items():
        parent = posixpath.dirname(name)
        is_first_part = posixpath.basename(name) == "eval" and run.hparams  # before any summary
        if name == "." or not (is_first_part or posixpath.join(parent, "train") in everything):
            parent = name
        title = root_name(root) if parent in ("", ".") else parent
        location = root if parent in ("", ".") else posixpath.join(root, parent)
        experiment = by_folder.setdefault(parent or ".", Experiment(title, location))
        experiment.hparams |= run.hparams
        experiment.parts[name] = "" if parent == name else posixpath.basename(name)
    return list(by_folder.values())


def with_settings(runs: list[Experiment], conditions: Iterable[Iterable[str]]) -> list[Experiment]:
    """Returns the runs that meet each NAME=VALUE."""
    wanted: dict[str, list[str]] = {}
    for condition in itertools.chain(*conditions):
        name, equals, text = condition.partition("=")
        if not (name and equals):
            raise ValueError(f"--where takes NAME=VALUE, as in rate=0.1, and got {condition!r}.")
        wanted.setdefault(name, []).append(text)
    for name, texts in wanted.items():
        if not (having := [run for run in runs if name in run.settings]):
            known = {each for run in runs for each in run.settings}
            hint = did_you_mean(name, known)
            raise ValueError(f"No run has the setting {name!r}; there are {_listed(known)}.{hint}")
        runs = [run for run in having if any(_means(text, run.settings[name]) for text in texts)]
        if not runs:
            values = {str(run.settings[name]) for run in having}
            raise ValueError(
                f"--where leaves no run with {name}={' or '.join(texts)}; its values are "
                f"{_listed(values)}."
            )
    return runs


def _means(text: str, value: Any) -> bool:
    """So `1e-3` finds 0.001, `true` finds True, and `res*` finds "resnet"."""
    if isinstance(value, str):
        return text == value or fnmatch.fnmatchcase(value, text)
    with contextlib.suppress(ValueError):
        if type(value) in (int, float):
            return value == (int(text) if text.isdecimal() else float(text))
    return text.replace(" ", "").lower() in (
        each.replace(" ", "").lower() for each in (str(value), json.dumps(value))
    )


def select(flags: Selection) -> list[Experiment]:
    """Returns the chosen experiments with the chosen curves. `time/*` must be asked for."""
    everything = read(flags)
    names = {each: [each.name] for each in gather(flags.root, everything)}
    chosen = with_settings(matching("run", flags.run, names), flags.where)
    for experiment in chosen:
        for name, part in experiment.parts.items():
            run = everything[name]
            experiment.curves |= {(part, tag): run.scalars(tag) for tag in scalar_tags(run)}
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
    """Returns the curves whose tag matches with or without its folder, or by Keras's name."""
    names = {(part, tag): [tag, label(part, tag)] for part, tag in keys}
    for each in names.values():
        each.append(re.sub("^eval/epoch_", "val_", each[-1]))
    return matching("tag", patterns, names)


def matching(what: str, patterns: Sequence[str], names: Mapping[Key, Iterable[str]]) -> list[Key]:
    """Returns the keys of which some name matches a shell pattern; all keys if there is none."""
    known, chosen = {name for each in names.values() for name in each}, set()
    for pattern in patterns:
        matches = {name for name in known if name == pattern or fnmatch.fnmatchcase(name, pattern)}
        if not matches:
            listed = _listed(known)
            hint = did_you_mean(pattern, known)
            raise ValueError(f"No {what} matches {pattern!r}; there are {listed}.{hint}")
        chosen |= matches
    return [key for key in names if not patterns or chosen.intersection(names[key])]


def differing(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns the names whose values are not the same in all runs that have any settings."""
    known = [each for each in settings if each]
    names = sorted({name for each in known for name in each})
    return [name for name in names if len({canonical(each.get(name)) for each in known}) > 1]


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


def _listed(names: Iterable[str]) -> str:
    return textwrap.shorten(", ".join(sorted(names)), 400, placeholder=" ...") or "none"


def canonical(value: Any) -> str:
    """Other libraries store 32 as 32.0."""
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def root_name(root: str) -> str:
    return posixpath.basename(root.rstrip("/")) if "://" in root else Path(root).resolve().name
