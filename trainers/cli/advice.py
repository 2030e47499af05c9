"""Words the library's errors and warnings for someone who is at a shell."""

import re

_ARGUMENT_AND_FLAG = re.compile(r"\w+=\S* \((--[^)]+)\)")
_FOR_PYTHON = re.compile(r"\s*In Python,.*")


def for_command(message: object) -> str:
    """The message without the advice that only a Python caller can follow.

    `allow_changes=True (--allow-changes)` becomes the flag alone, and a line ends where it says
    "In Python,".
    """
    if isinstance(message, OSError) and message.strerror and message.filename:
        return f"{message.filename}: {message.strerror}; check the path."
    return _FOR_PYTHON.sub("", _ARGUMENT_AND_FLAG.sub(r"\1", str(message)))
