"""Finds where two runs part: in their settings, their curves and their variables."""

import collections
import itertools
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

import summaries
from checkpointing import Checkpoint, CheckpointManager
from checkpointing.internal import despite_pruning
from trainers.folders.history import History
from trainers.run.folder import RunFolder
from trainers.run.record import KEY, Record
from trainers.run.settings import unequal

Location = str | os.PathLike[str]

_READERS = {"scalar": "scalars", "histogram": "histograms", "image": "images"}
_READERS |= {"audio": "audio", "text": "text"}


@dataclass(frozen=True)
class Difference:
    """How two runs differ. Each dict maps a name to a phrase, which has the first run first.

    Attributes:
        settings: Of the config, the seed and the mode.
        versions: Of libraries and hardware.
        program: How the second run's code, data and starting weights differ from the first's.
        changes: What only one of the two has changed on its way.
        parting: The first step at which both logged a tag and the values differ, if any.
        curves: The tags that differ at that step.
        unpaired: The tags of which one run has points that the other lacks.
        checkpoint: The first step from `parting` on that both have kept, or else the last.
        variables: What differs in that checkpoint.
    """

    settings: dict[str, str]
    versions: dict[str, str]
    program: list[str]
    changes: list[str]
    parting: int | None
    curves: dict[str, str]
    unpaired: dict[str, str]
    checkpoint: int | None
    variables: dict[str, str]

    def __bool__(self) -> bool:
        results = self.curves, self.unpaired, self.variables
        return any((self.settings, self.versions, self.program, self.changes, *results))


def diff(
    first: Location, second: Location, *, raw: bool = False, step: int | None = None
) -> Difference:
    """Compares two runs bit for bit, each a Trainer's folder or any other with events.

    Args:
        raw: Compare the points that restarts abandoned too.
        step: Compare the first checkpoint from this step on, wherever the curves part.
    """
    ours, theirs = _Side(first, raw), _Side(second, raw)
    partings, unpaired = {}, {}
    for tag in sorted({*ours.tags, *theirs.tags}):
        a, b = ours.points(tag), theirs.points(tag)
        changed = (key for key in a.keys() & b.keys() if _bits(a[key]) != _bits(b[key]))
        if key := min(changed, default=None):
            partings[tag] = key[0], _against(a[key], b[key])
        if a.keys() != b.keys():
            unpaired[tag] = _unpaired(*({step for step, _ in side} for side in (a, b)))
    parting = min((step for step, _ in partings.values()), default=None)
    curves = {tag: how for tag, (step, how) in partings.items() if step == parting}

    step, variables = _variables(ours, theirs, step or parting)
    histories, program = [History.read(first), History.read(second)], []
    if (first_record := histories[0].record) and (second_record := histories[1].record):
        program = _program(first_record, second_record)
        settings = _phrases(first_record.settings, second_record.settings)
        versions = _phrases(first_record.environment, second_record.environment)
    else:  # The hparams are all that both can have.
        settings, versions = _phrases(ours.hparams, theirs.hparams), {}
    logs = {"first": histories[0].changes, "second": histories[1].changes}
    changes = [
        f"in the {name}, after step {at}: {change}"
        for name, log in logs.items()
        for at, change in log
        if not all((at, change) in each for each in logs.values())
    ]
    return Difference(
        settings, versions, program, changes, parting, curves, unpaired, step, variables
    )


def _program(first: Record, second: Record) -> list[str]:
    if not (first.identity and second.identity):
        return []
    is_same = first.environment == second.environment
    phrases = list(first.identity.differences(second.identity, same_libraries=is_same).values())
    keys = first.identity.start.changed_keys(second.identity.start, even_by_chance=True)
    return list(dict.fromkeys(phrases)) + [f"the starting weights differ, in {x}" for x in keys[:1]]


@despite_pruning
def _variables(
    ours: "_Side", theirs: "_Side", start: int | None
) -> tuple[int | None, dict[str, str]]:
    """The step of the checkpoint that is compared, and what differs in it."""
    common = sorted({*ours.manager.steps} & {*theirs.manager.steps})
    if not common:
        return None, {}
    step = next((each for each in common if start is not None and each >= start), common[-1])
    differences = ours.open(step).differences(theirs.open(step))
    # The record's settings are compared apart, and its saved iterators depend on timing.
    return step, {k: how for k, how in differences.items() if not f"{k}/".startswith(f"{KEY}/")}


class _Side:
    """One of the two runs. It may be any folder of events, with or without checkpoints."""

    def __init__(self, location: Location, raw: bool) -> None:
        self._checkpoints = RunFolder(location).address_to_read("checkpoints")
        runs = summaries.read_runs(location, raw=raw)
        self.manager = CheckpointManager(self._checkpoints, {}, read_only=True)
        if not (runs or self.manager.steps):
            raise ValueError(f"{location} has neither events nor checkpoints; give a run's folder.")
        self.hparams = {name: value for run in runs.values() for name, value in run.hparams.items()}
        self.tags = {
            f"{name}/{tag}".removeprefix("./"): (run, tag, kind)
            for name, run in runs.items()
            for tag, kind in run.tags.items()
            if not tag.startswith("time/")
        }

    def points(self, name: str) -> dict[tuple[int, int], Any]:
        """A tag's values, by their step and by how many came before at that step."""
        if name not in self.tags:
            return {}
        run, tag, kind = self.tags[name]
        series = getattr(run, _READERS.get(kind, "tensors"))(tag)
        values = series.values.tolist() if kind == "scalar" else series.values
        if kind == "graph":  # Its bytes hold names that TensorFlow numbers within the process.
            values = [None] * len(values)
        counts: dict[int, Iterator[int]] = collections.defaultdict(itertools.count)
        pairs = zip(series.steps.tolist(), values, strict=True)
        return {(step, next(counts[step])): value for step, value in pairs}

    def open(self, step: int | None = None) -> Checkpoint:
        return Checkpoint.open(self._checkpoints, step)


def _bits(value: Any) -> Any:
    """A form that `==` compares bit for bit, NaN included."""
    if isinstance(value, float):
        return value.hex()
    if isinstance(value, tuple):
        return [_bits(part) for part in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist() if value.dtype.hasobject else (value.shape, value.tobytes())
    return value


def _phrases(a: Mapping[str, Any], b: Mapping[str, Any]) -> dict[str, str]:
    return {name: f"{ours} against {theirs}" for name, ours, theirs in unequal(a, b)}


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
