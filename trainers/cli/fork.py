"""`stepkeeper fork`: a new run from a checkpoint of another."""

import shlex
from dataclasses import dataclass
from typing import Annotated, Literal

import tyro

from trainers.cli.experiments import Run
from trainers.cli.flags import parse
from trainers.folders.fork import fork
from trainers.run.folder import RunFolder


@dataclass(frozen=True)
class Flags:
    """Makes a new, independent run from a checkpoint, with the curves up to its step."""

    run: Run
    """The folder or URL of the parent, which is only read."""
    new: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="NEW")]
    """The folder or URL of the new run."""
    step: Annotated[int | Literal["best"] | None, tyro.conf.arg(metavar="N|best")] = None
    """The checkpoint to start from. By default the newest."""


def main(args: list[str]) -> None:
    flags = parse(Flags, args, "fork")
    before = RunFolder(flags.new).origin()
    step = fork(flags.run, flags.new, flags.step)
    verb = "was already" if before and before.complete else "is now"
    print(f"{flags.new} {verb} a fork of {flags.run} at step {step}.")
    print(f"To go on, run the parent's training command with --logdir {shlex.quote(flags.new)}.")
