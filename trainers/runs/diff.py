"""Finds where two runs part: in their settings, their curves and their variables."""

import collections
import itertools
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

import summaries
from checkpointing import Checkpoint, CheckpointError, CheckpointManager
from trainers.folder import RunFolder
from trainers.runs.record import RECORD, read_record

_READERS = {"scalar": "scalars", "histogram": "histograms", "image": "images"}
_READERS |= {"audio": "audio", "text": "text"}
_NO_CURVES = ("hparams", "graph", "layout")


@dataclass(frozen=True)
class Difference:
    """How two runs differ. Each dict maps a name to a phrase, which has the first run first.

    Attributes:
        settings: Of the config, the seed and the mode.
        versions: Of libraries and hardware.
        parting: The first step at which both logged a tag and the values differ, if any.
        curves: The tags that differ at that step.
        unpaired: The tags of which one run has points that the other lacks.
        checkpoint: The first step from `parting` on that both have kept, or else the last.
        variables: What differs in that checkpoint.
    """

    settings: dict[str, str]
    versions: dict[str, str]
    parting: int | None
    curves: dict[str, str]
    unpaired: dict[str, str]
    checkpoint: int | None
    variables: dict[str, str]

    def __bool__(self) -> bool:
        return any((self.settings, self.versions, self.curves, self.unpaired, self.variables))


def diff(first: str | os.PathLike[str], second: str | os.PathLike[str]) -> Difference:
    """Compares two runs, each a Trainer's folder or any other with events."""
    ours, theirs = _Side(first), _Side(second)
    partings, unpaired = {}, {}
    for tag in sorted({*ours.tags, *theirs.tags}):
        a, b = ours.points(tag), theirs.points(tag)
        unequal = (key for key in a.keys() & b.keys() if not _is_same(a[key], b[key]))
        if key := min(unequal, default=None):
            partings[tag] = key[0], _against(a[key], b[key])
        if a.keys() != b.keys():
            unpaired[tag] = _unpaired(*({step for step, _ in side} for side in (a, b)))
    parting = min((step for step, _ in partings.values()), default=None)
    curves = {tag: how for tag, (step, how) in partings.items() if step == parting}

    common = sorted({*ours.steps} & {*theirs.steps})
    after = (step for step in common if parting is not None and step >= parting)
    step = next(after, max(common, default=None))
    variables = {} if step is None else ours.open(step).differences(theirs.open(step))
    variables.pop(RECORD, None)  # Its settings and results are told above.

    records = ours.record(), theirs.record()
    if not all(records):  # Then the hparams are all that both can have.
        records = {"settings": ours.hparams}, {"settings": theirs.hparams}
    settings, versions = (
        _unequal(*(dict(_flatten(record.get(part, {}))) for record in records))
        for part in ("settings", "environment")
    )
    return Difference(settings, versions, parting, curves, unpaired, step, variables)


class _Side:
    """One of the two runs. It may be any folder of events, with or without checkpoints."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self._checkpoints = RunFolder(location).address_to_read("checkpoints")
        runs = summaries.read_runs(location)
        self.steps = CheckpointManager(self._checkpoints, {}, read_only=True).steps
        if not (runs or self.steps):
            raise ValueError(f"{location} has neither events nor checkpoints; give a run's folder.")
        self.hparams = {name: value for run in runs.values() for name, value in run.hparams.items()}
        self.tags = {
            f"{name}/{tag}".removeprefix("./"): (run, tag, kind)
            for name, run in runs.items()
            for tag, kind in run.tags.items()
            if kind not in _NO_CURVES and not tag.startswith("time/")
        }

    def points(self, name: str) -> dict[tuple[int, int], Any]:
        """A tag's values, by their step and by how many came before at that step."""
        if name not in self.tags:
            return {}
        run, tag, kind = self.tags[name]
        series = getattr(run, _READERS.get(kind, "tensors"))(tag)
        values = series.values.tolist() if kind == "scalar" else series.values
        counts: collections.defaultdict[int, Iterator[int]] = collections.defaultdict(
            itertools.count
        )
        pairs = zip(series.steps.tolist(), values, strict=True)
        return {(step, next(counts[step])): value for step, value in pairs}

    def open(self, step: int | None = None) -> Checkpoint:
        return Checkpoint.open(self._checkpoints, step)

    def record(self) -> dict[str, Any]:
        """That of the newest checkpoint, if a Trainer has saved one."""
        try:
            return read_record(self.open())
        except CheckpointError:
            return {}


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, float) and isinstance(b, float):
        return a == b or (a != a and b != b)
    if isinstance(a, tuple) and type(a) is type(b):
        return all(map(_is_same, a, b))
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return np.array_equal(a, b, equal_nan=a.dtype.kind in "fc" and b.dtype.kind in "fc")
    return type(a) is type(b) and a == b


def _against(a: Any, b: Any) -> str:
    return f"{a:.9g} against {b:.9g}" if type(a) is type(b) is float else "differs"


def _unpaired(a: set[int], b: set[int]) -> str:
    if not (a and b):
        return f"only in the {'first' if a else 'second'}"
    if max(a) != max(b):
        return f"ends at step {max(a)} against {max(b)}"
    if a == b:
        return "has more points at some steps in one"
    step = min(a ^ b)
    return f"step {step} is only in the {'first' if step in a else 'second'}"


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, json.dumps(value, ensure_ascii=False)


def _unequal(a: dict[str, str], b: dict[str, str]) -> dict[str, str]:
    pairs = {name: (a.get(name, "absent"), b.get(name, "absent")) for name in a | b}
    return {name: f"{x} against {y}" for name, (x, y) in pairs.items() if x != y}
