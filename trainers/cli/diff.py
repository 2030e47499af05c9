"""`stepkeeper diff`: where two runs part."""

import collections
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

import tyro

from trainers.cli.experiments import Run
from trainers.cli.flags import parse
from trainers.cli.terminal import one_line
from trainers.folders.diff import diff

_MOST_LINES = 20


@dataclass(frozen=True)
class Flags:
    """Compares two runs' settings, programs, curves and variables. Exits with 1 if any differ."""

    run: Run
    """The folder or URL of a run."""
    other: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="OTHER")]
    """That of the run to compare it with."""
    all: bool = False
    """List every difference, not only the first 20 of each sort."""
    raw: bool = False
    """Compare the points that restarts abandoned too."""


def main(args: list[str]) -> int:
    flags = parse(Flags, args, "diff")
    report = diff(flags.run, flags.other, raw=flags.raw)

    def section(title: str, lines: Mapping[str, str] | list[str], otherwise: str = "") -> None:
        if isinstance(lines, Mapping):
            lines = [f"{name}: {how}" for name, how in lines.items()]
        if lines or otherwise:
            print(f"{title}:" if lines else otherwise)
        shown = lines if flags.all else lines[:_MOST_LINES]
        for line in shown:
            print(f"  {one_line(line)}")
        if more := len(lines) - len(shown):
            print(f"  and {more} more, which --all lists")

    section("Settings that differ", report.settings, "The settings are the same.")
    section("Versions that differ", report.versions)
    section("From the first program to the second", report.program)
    section("Changes on the way", report.changes)
    agree = " at the steps that both have" if report.unpaired else ""
    section(f"The curves part at step {report.parting}", report.curves, f"The curves agree{agree}.")
    unpaired = report.unpaired if flags.all else _grouped(report.unpaired)
    section("Points that only one run has", unpaired)
    if (step := report.checkpoint) is None:
        print("The runs have kept no checkpoint of the same step.")
    else:
        same = f"Checkpoint {step}, the last that both have, is the same."
        if report.parting is not None and step >= report.parting:
            same = f"Checkpoint {step} is the same."
        section(f"Variables that differ in checkpoint {step}", report.variables, same)
    return int(bool(report))


def _grouped(phrases: Mapping[str, str]) -> dict[str, str]:
    """Gives one line to the tags of which the same is said, as when one run is the longer."""
    tags = collections.defaultdict(list)
    for tag, phrase in phrases.items():
        tags[phrase].append(tag)
    return {
        f"{first} and {len(others)} more" if others else first: phrase
        for phrase, (first, *others) in tags.items()
    }
