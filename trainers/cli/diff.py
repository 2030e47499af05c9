"""`stepkeeper diff`: where two runs part."""

import collections
import itertools
import sys
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

import tyro

from trainers.cli.advice import for_command
from trainers.cli.experiments import Run, printable
from trainers.cli.flags import parse
from trainers.runs.diff import diff

_MOST_LINES = 20


@dataclass(frozen=True)
class Flags:
    """Compares two runs' settings, versions, curves and variables. Exits with 1 if any differ."""

    run: Run
    """The folder or URL of a run."""
    other: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="OTHER")]
    """That of the run to compare it with."""
    all: bool = False
    """List every difference, not only the first 20 of each sort."""


def main(args: list[str]) -> int:
    flags = parse(Flags, args, "diff")
    with warnings.catch_warnings(record=True) as caught:
        found = diff(flags.run, flags.other)
    for warning in caught:  # This command has no --raw to point to.
        advice = "To see them, use `stepkeeper export --raw`"
        text = for_command(warning.message).replace("To keep them, use --raw", advice)
        print(f"Warning: {text}", file=sys.stderr)

    def section(title: str, lines: Mapping[str, str], otherwise: str = "") -> None:
        if lines or otherwise:
            print(f"{title}:" if lines else otherwise)
        shown = dict(itertools.islice(lines.items(), None if flags.all else _MOST_LINES))
        for name, how in shown.items():
            print(f"  {printable(name)}: {printable(how)}")
        if more := len(lines) - len(shown):
            print(f"  and {more} more, which --all lists")

    section("Settings that differ", found.settings, "The settings are the same.")
    section("Versions that differ", found.versions)
    agree = " at the steps that both have" if found.unpaired else ""
    section(f"The curves part at step {found.parting}", found.curves, f"The curves agree{agree}.")
    unpaired = found.unpaired if flags.all else _grouped(found.unpaired)
    section("Points that only one run has", unpaired)
    if (step := found.checkpoint) is None:
        print("The runs have kept no checkpoint of the same step.")
    else:
        same = f"Checkpoint {step}, the last that both have, is the same."
        if found.parting is not None and step >= found.parting:
            same = f"Checkpoint {step} is the same."
        section(f"Variables that differ in checkpoint {step}", found.variables, same)
    return int(bool(found))


def _grouped(phrases: Mapping[str, str]) -> dict[str, str]:
    """Gives one line to the tags of which the same is said, as when one run is the longer."""
    tags = collections.defaultdict(list)
    for tag, phrase in phrases.items():
        tags[phrase].append(tag)
    return {
        f"{first} and {len(others)} more" if others else first: phrase
        for phrase, (first, *others) in tags.items()
    }
