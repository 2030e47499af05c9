"""How checkpoints lie in a folder, and how one is committed on a disk and at a URL."""

import os

from checkpointing.stores.base import Store
from checkpointing.stores.local import LocalStore
from checkpointing.stores.remote import RemoteStore
from summaries import open_folder

Location = str | os.PathLike[str]


def open_store(location: Location) -> Store:
    """The store at a path or URL. Opening one changes nothing there."""
    if not (text := os.fspath(location).removeprefix("file://")):
        raise ValueError("The checkpoint folder is an empty string; give a path or a URL.")
    if (folder := open_folder(text)).is_remote:
        return RemoteStore(folder, str(folder))
    return LocalStore(folder, os.path.normpath(os.path.expanduser(text)))
