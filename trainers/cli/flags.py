"""Turns dataclasses and functions into flags."""

import dataclasses
import functools
import inspect
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import tyro
from tyro import _errors  # Its only hook for errors, which is why its version is pinned.

from trainers.cli.terminal import filtered, harmless
from trainers.suggestions import did_you_mean

_STYLE = (tyro.conf.OmitArgPrefixes, tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone)


class _Mistake(Exception):
    """Gets past tyro, which would catch a ValueError."""


def parse(target: Any, args: list[str], command: str, description: str | None = None) -> Any:
    """Makes the dataclass, or calls the function, from `args`. Bad flags raise a one-line error."""
    prog = harmless(f"stepkeeper {command}")
    wants_help = "--" not in args and not {"-h", "--help"}.isdisjoint(args)
    try:
        with (
            _errors.on_parse_error(functools.partial(_complain, target)),
            filtered(not wants_help),
        ):  # which has colours
            return tyro.cli(target, args=args, prog=prog, description=description, config=_STYLE)
    except _Mistake as mistake:
        problem = str(mistake) if str(mistake).endswith((".", "?")) else f"{mistake}."
        raise ValueError(f"{problem} See `{prog} --help`.") from None


def _flags(target: Any) -> Iterator[str]:
    for name, parameter in inspect.signature(target).parameters.items():
        if dataclasses.is_dataclass(parameter.annotation):
            yield from _flags(parameter.annotation)
        elif parameter.default is not parameter.empty:
            yield f"--{name.replace('_', '-')}"


def _complain(target: Any, event: _errors.ParseErrorEvent) -> None:
    match event:
        case (
            _errors.UnrecognizedArgs(tokens=[first, *_])
            | _errors.MissingArgs(unrecognized_tokens=[first, *_])
        ):
            if not first.startswith("--"):
                raise _Mistake(f"{first!r} is one too many")
            hint = did_you_mean(first.partition("=")[0], _flags(target))
            raise _Mistake(f"There is no flag {first}.{hint}")
        case _errors.MissingArgs(missing_arguments=[missing, *_]):
            raise _Mistake(f"{_name(missing.arg)} is missing")
        case _errors.InstantiationFailure(argument=None):
            raise _Mistake(event.message)
    if (argument := getattr(event, "argument", None)) is not None:
        raise _Mistake(f"{_name(argument)} takes {_describe(argument.field.type_stripped)}")


def _name(argument: Any) -> str:
    return (
        argument.field.intern_name.upper() if argument.is_positional() else argument.display_name()
    )


def _describe(kind: Any) -> str:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(_describe(part) for part in parts if part is not types.NoneType)
    if origin is Literal:
        return " or ".join(map(str, parts))
    if origin is tuple and parts[-1] is not ...:
        return f"{len(parts)} values, each {_describe(parts[0])}"
    if origin is not None:
        return f"values with spaces between them, each {_describe(parts[0])}"
    return {int: "a whole number", float: "a number"}.get(kind, "a value")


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
        if later := next(filter(choices.__contains__, args), None):
            raise ValueError(f"There is no {what} {args[0]!r}; start with {later}.")
        hint = did_you_mean(args[0], choices) or f" Start with one of {', '.join(choices)}."
        raise ValueError(f"There is no {what} {args[0]!r}.{hint}")
    return args[0]
