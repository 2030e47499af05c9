"""Turns dataclasses and functions into flags."""

import contextlib
import inspect
import io
import re
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tyro

_STYLE = (tyro.conf.OmitArgPrefixes, tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone)
_DECORATION = re.compile("\x1b\\[[0-9;]*m|[\u2500-\u257f]")
_ELABORATION = re.compile("Got errors|Argument helptext|For full helptext")


def parse(target: Any, args: list[str], command: str, description: str | None = None) -> Any:
    """Makes the dataclass, or calls the function, from `args`. Bad flags raise a one-line error."""
    prog = f"stepkeeper {command}"
    complaint = io.StringIO()
    with contextlib.ExitStack() as parsing:
        parsing.enter_context(contextlib.redirect_stderr(complaint))
        if inspect.isroutine(target):
            target = _after(parsing.close, target)
        try:
            return tyro.cli(target, args=args, prog=prog, description=description, config=_STYLE)
        except SystemExit as stop:
            if not (stop.code and complaint.getvalue()):
                raise
    _title, _, body = _DECORATION.sub("", complaint.getvalue()).partition("\n")
    cause = _ELABORATION.split(" ".join(body.split()))[0].rstrip(". ")
    raise ValueError(f"{cause}. See `{prog} --help`.")


def _after(action: Callable[[], object], function: Callable) -> Callable:
    """A function with the same flags and help, which first runs `action`."""

    def call(*positional: Any, **named: Any) -> Any:
        action()
        return function(*positional, **named)

    call.__doc__, call.__annotations__ = (
        function.__doc__,
        typing.get_type_hints(function, include_extras=True),
    )
    call.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    return call


def pick(
    what: str, choices: Mapping[str, str], args: Sequence[str], command: str = ""
) -> str | None:
    """The choice that `args` starts with, or None after listing the choices as help."""
    if not args or args[0] in ("-h", "--help"):
        print(
            " ".join(f"usage: stepkeeper {command} {what.upper()} [--help] ...".split()), end="\n\n"
        )
        for name, summary in choices.items():
            print(f"  {name:<15}{summary}")
        return None
    if args[0] not in choices:
        raise ValueError(f"There is no {what} {args[0]!r}; start with one of {', '.join(choices)}.")
    return args[0]
