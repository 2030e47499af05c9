"""Where checkpoints lie: a local folder, or a prefix of an object store."""

import os
import re
from pathlib import Path

from checkpointing.stores.base import Store
from checkpointing.stores.local import LocalStore
from checkpointing.stores.remote import RemoteStore

Location = str | os.PathLike[str]


def open_store(location: Location) -> Store:
    """The store at a path or URL. Opening one changes nothing there."""
    text = os.fspath(location)
    if text.startswith("file://"):
        return LocalStore(Path(text.removeprefix("file://")))
    if re.match(r"[a-z][\w+.:-]+://", text, re.IGNORECASE):
        return RemoteStore(text)
    if re.match(r"(s3a?|gs|gcs|az|abfss?|hdfs|https?|sftp|memory):/", text):
        raise ValueError(
            f"{text!r} looks like a URL that lost a slash, as happens in pathlib.Path. "
            "Pass URLs as strings."
        )
    if not text:
        raise ValueError("The checkpoint folder is an empty string; give a path or a URL.")
    return LocalStore(Path(text))
