"""`stepkeeper thin`: a small copy of a log that is too large to open."""

from dataclasses import dataclass
from typing import Annotated

import tyro

import summaries
from trainers.cli import experiments
from trainers.cli.flags import parse
from trainers.cli.terminal import one_line


@dataclass(frozen=True)
class Flags:
    """Writes a small copy of large logs. Each tag keeps its first and last point and its spikes."""

    root: experiments.Root
    """A folder or URL with runs at any depth. It is only read."""
    output: Annotated[str, tyro.conf.arg(metavar="NEW")]
    """The new folder or URL."""
    points: int = 1000
    """The most points that a tag keeps."""
    raw: bool = False
    """Keep the points of other libraries that a restart seems to have abandoned."""


def main(args: list[str]) -> None:
    flags = parse(Flags, args, "thin")
    counts = summaries.thin_runs(flags.root, flags.output, flags.points, raw=flags.raw)
    if not counts:
        raise experiments.no_events(flags.root)
    for name, (total, kept) in counts.items():
        print(f"{one_line(name)}: kept {kept:,} of {total:,} points")
