"""`stepkeeper predict RUN [INPUT...]`: uses a trained run, and changes nothing in it."""

import inspect
import sys
from typing import Annotated, Any, Literal

import tyro

from trainers import models
from trainers.cli.flags import parse
from trainers.cli.setup import describe_device, start_tensorflow
from trainers.models import configs
from trainers.run.folder import RunFolder

_USAGE = """usage: stepkeeper predict RUN [INPUT...] [--step N|best|latest]

Uses the run's best checkpoint where it has one, and otherwise its newest.
`stepkeeper predict RUN --help` says what that run's model takes."""

Step = Annotated[
    int | Literal["best", "latest"] | None,
    tyro.conf.arg(help="The checkpoint. By default the best where there is one, else the newest."),
]


def main(args: list[str]) -> None:
    if not args or args[0] in ("-h", "--help"):
        print(_USAGE)
        return
    if args[0].startswith("-"):
        raise ValueError(f"Name the run before {args[0]}: stepkeeper predict RUN [INPUT...].")
    name = configs.read(RunFolder(args[0]))["model"]
    start_tensorflow("auto")
    from trainers.models.trained import Trained

    predict = models.load(name).predict

    def command(*inputs: Any, step: Step = None, **options: Any) -> None:
        run = Trained(args[0], step)
        print(f"Using {name} at step {run.step}, on {describe_device()}.", file=sys.stderr)
        predict(run, *inputs, **options)

    # The flags are the parameters of the model's own function after the run, and --step.
    _, *parameters = inspect.signature(predict, eval_str=True).parameters.values()
    parameters.append(inspect.signature(command).parameters["step"])
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    command.__doc__ = predict.__doc__
    parse(command, args[1:], f"predict {args[0]}")
