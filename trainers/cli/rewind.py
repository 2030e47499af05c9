"""`stepkeeper rewind`: has a run resume from an earlier checkpoint."""

from dataclasses import dataclass
from typing import Annotated, Literal

import tyro

from trainers.cli.experiments import Run
from trainers.cli.flags import parse
from trainers.folders.rewind import rewind


@dataclass(frozen=True)
class Flags:
    """Has a run resume from an earlier checkpoint. Later ones are set aside, not deleted."""

    run: Run
    """The folder or URL of a run that is not training now."""
    step: Annotated[int | Literal["best"], tyro.conf.arg(metavar="N|best")]
    """The checkpoint to resume from."""


def main(args: list[str]) -> None:
    flags = parse(Flags, args, "rewind")
    step, later = rewind(flags.run, flags.step)
    if not later:
        print(f"Step {step} is already the newest checkpoint of {flags.run}.")
        return
    print(f"{flags.run} now resumes from step {step}.")
    print(f"Set aside as checkpoints/step-N.abandoned: {', '.join(map(str, later))}.")
    print("The later points of its curves are hidden once it trains again.")
