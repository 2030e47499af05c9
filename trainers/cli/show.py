"""`stepkeeper show`: the history of one run."""

import datetime
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from trainers.cli.experiments import Run
from trainers.cli.flags import parse
from trainers.cli.terminal import one_line
from trainers.folders.history import History
from trainers.folders.status import Status
from trainers.run.attempts import Attempt

_LIBRARIES = ("stepkeeper", "python", "tensorflow", "keras", "torch", "jax", "numpy")


@dataclass(frozen=True)
class Flags:
    """Prints each attempt of a run, the changes that it was allowed, and whether it is exact."""

    run: Run
    """The folder or URL of a run."""


def main(args: list[str]) -> None:
    location = parse(Flags, args, "show").run
    history = History.read(location)
    if not (history.attempts or history.record):
        raise ValueError(
            f"{location} holds no run; `stepkeeper runs {location}` lists those below."
        )
    status = Status.read(location, history)
    for line in _lines(history, running=status.attempt if status else ""):
        print(one_line(line))


def _lines(history: History, running: str) -> Iterator[str]:
    record, attempts = history.record, history.attempts
    saved = record.progress.step if record else None
    yield f"Saved at step {saved}, for {record.target}." if record else "Nothing is saved yet."
    if history.origin:
        yield f"Forked from {history.origin.parent} at step {history.origin.step}."
    if record and record.inexact:
        yield f"Not exact after step {record.inexact[0]}. {record.inexact[1]}"
    elif record:
        yield "Exact: no resume is known to differ from an unbroken run."
    if history.changes:
        yield from ("", "Changes:")
        yield from (f"  after step {step}: {change}" for step, change in history.changes)
    for number, (before, attempt) in enumerate(itertools.pairwise([Attempt(""), *attempts]), 1):
        later = (x.first_step for x in attempts[number:] if x.first_step is not None)
        yield ""
        yield from _describe(number, attempt, before, next(later, saved), attempt.id == running)


def _describe(
    number: int, attempt: Attempt, before: Attempt, saved: int | None, is_running: bool
) -> Iterator[str]:
    """Of the command, the code and the versions, it gives what differs from the attempt before."""
    started = datetime.datetime.fromtimestamp(attempt.started).astimezone()
    outcome = attempt.outcome or ("running" if is_running else "killed")
    if attempt.ended:
        outcome += f" after {datetime.timedelta(seconds=round(attempt.ended - attempt.started))}"
    yield f"Attempt {number}: {started:%Y-%m-%d %H:%M:%S %Z} on {attempt.host}, {outcome}"
    if attempt.first_step is not None:
        last = attempt.last_step if attempt.ended else f"{saved or 0} or later"
        yield f"  steps:    {attempt.first_step} to {last}, for {attempt.target}"
    for index, line in enumerate(attempt.reason.splitlines()):
        yield f"  {'' if index else 'reason:':<10}{line}"
    old, new = _facts(before), _facts(attempt)
    for name, items in new.items():
        if changed := [item for item in items if item not in old[name]]:
            yield f"  {name + ':':<10}{', '.join(changed)}"


def _facts(attempt: Attempt) -> dict[str, list[str]]:
    versions = attempt.versions
    dirty = " with uncommitted changes" * attempt.dirty
    return {
        "command": [attempt.command],
        "commit": [f"{attempt.commit[:12]}{dirty}"] if attempt.commit else [],
        "sources": [f"{name} {digest}" for name, digest in attempt.sources.items()],
        "versions": [f"{name} {versions[name]}" for name in _LIBRARIES if versions.get(name)],
    }
