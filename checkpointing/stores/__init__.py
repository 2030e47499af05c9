"""Where checkpoints lie: a local folder, or a prefix of an object store."""

import os
import re
import warnings
from pathlib import Path

from checkpointing.stores.base import Store
from checkpointing.stores.local import LocalStore
from checkpointing.stores.remote import RemoteStore

Location = str | os.PathLike[str]


def open_store(location: Location) -> Store:
    """The store at a path or URL. Opening one changes nothing there."""
    text = os.fspath(location).removeprefix("file://")
    if re.match(r"[a-z][\w+.:-]+://", text, re.IGNORECASE):
        return RemoteStore(text)
    if re.match(r"(s3a?|gs|gcs|az|abfss?|hdfs|https?|sftp|memory):/", text):
        raise ValueError(
            f"{text!r} looks like a URL that lost a slash, as happens in pathlib.Path. "
            f"Pass URLs as strings: {text.replace(':/', '://', 1)!r}."
        )
    if not text:
        raise ValueError("The checkpoint folder is an empty string; give a path or a URL.")
    literal, expanded = Path(text), Path(os.path.expanduser(text))
    if literal == expanded or not _holds_checkpoints(literal):
        return LocalStore(expanded)
    # Stepkeeper 0.1 took `~` for a folder's name.
    taken = expanded if _holds_checkpoints(expanded) else literal
    warnings.warn(
        f"There are checkpoints in {literal.absolute()}, under a folder that is called "
        f"{literal.parts[0]!r}. Using {taken.absolute()}. Move those that you want to {expanded}, "
        "where they are found from any directory.",
        stacklevel=3,
    )
    return LocalStore(taken.absolute())


def _holds_checkpoints(folder: Path) -> bool:
    return any(any(folder.glob(name)) for name in ("step-*", "checkpoints/step-*", "state.index"))
