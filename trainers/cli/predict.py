"""`stepkeeper predict RUN [INPUT...]`: uses a trained run, and changes nothing in it."""

import sys
import types

from trainers.cli.flags import parse
from trainers.cli.setup import start_tensorflow

_USAGE = """usage: stepkeeper predict RUN [INPUT...]

Uses the run's best checkpoint where it has one, and otherwise its newest.
`stepkeeper predict RUN --help` says what that run's model takes."""


def main(args: list[str]) -> None:
    if not args or args[0] in ("-h", "--help"):
        print(_USAGE)
        return
    start_tensorflow("auto")
    from trainers.models.trained import Trained

    run = Trained(args[0])
    print(f"Using {run.name} at step {run.step}.", file=sys.stderr)
    parse(types.MethodType(run.model.predict, run), args[1:], f"predict {args[0]}")
