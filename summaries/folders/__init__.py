"""The one storage layer, for event files, checkpoints and the small files of a run."""

import os
import re

from summaries.folders.base import Folder
from summaries.folders.local import LocalFolder
from summaries.folders.remote import RemoteFolder
from summaries.masking import mask_urls

Location = str | os.PathLike[str]


def open_folder(location: Location) -> Folder:
    """Returns the folder at a path or fsspec URL. Nothing is created until a file is written.

    Example:
        >>> folder = open_folder("runs/a")
        >>> folder.publish("notes.txt", [b"a first try"])
        >>> folder.read("notes.txt")
        b'a first try'
    """
    text = os.fspath(location).removeprefix("file://")
    if re.match(r"[A-Za-z][\w+.:-]+://", text):
        return RemoteFolder(text)
    if re.match(r"(s3a?|gs|gcs|az|abfss?|hdfs|https?|s?ftp|ssh|smb|memory):/", text):
        raise ValueError(
            "This looks like a URL that lost a slash, as happens in pathlib.Path. "
            f"Pass URLs as strings: {mask_urls(text.replace(':/', '://', 1))!r}."
        )
    return LocalFolder(text)


def existing_folder(location: Location) -> Folder:
    folder = open_folder(location)
    if not folder.exists():
        raise FileNotFoundError(f"There is no folder {folder}.")
    if not folder.is_remote and not os.path.isdir(folder.address):
        raise NotADirectoryError(f"{folder} is a file; give the folder that holds it.")
    return folder
