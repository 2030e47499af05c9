"""Keeps `projector_config.pbtxt`, from which TensorBoard learns of embeddings.

The projector reads no events. Each embedding is therefore logged as an event that holds its
entry, and the entries of ours in the file follow the events that are visible.
"""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from summaries.folders import Folder
from summaries.index import Index

ASSETS = "embeddings/"
_ASSET = re.compile(ASSETS + r"\w+\.\w+")
_CONFIG = "projector_config.pbtxt"


def add(folder: Folder, entry: bytes, files: Mapping[str, bytes]) -> None:
    """Writes an embedding's files and lists it. `entry` is a serialized `EmbeddingInfo`."""
    for name, data in files.items():
        folder.publish(name, [data])
    _save(folder, _load(folder), [entry])


def keep_only(index: Index, logged: np.ndarray, points: np.ndarray) -> None:
    """Of the embeddings among `logged`, lists those among `points` and no others."""
    everything = _entries(index, logged)
    if everything and index.folder.exists(_CONFIG):
        config = _load(index.folder)
        _drop(config, lambda entry: entry.SerializeToString() in everything)
        _save(index.folder, config, _entries(index, points))


def copy(index: Index, points: np.ndarray, destination: Folder) -> None:
    """Copies the files of the embeddings among `points`, and lists them in their new folder."""
    if not (entries := _entries(index, points)):
        return
    config, whole = _load(destination), []
    for serialized in entries:
        entry = type(config)().embeddings.add().FromString(serialized)
        names = filter(None, (entry.tensor_path, entry.metadata_path, entry.sprite.image_path))
        # An entry without its files would take the projector down for all runs.
        with contextlib.suppress(FileNotFoundError):
            for name in names:
                if not _ASSET.fullmatch(name):
                    raise FileNotFoundError(name)
                if not destination.exists(name):
                    destination.publish(name, [index.folder.read(name)])
            whole.append(serialized)
    _save(destination, config, whole)


def _entries(index: Index, points: np.ndarray) -> list[bytes]:
    events = index.events(index.of_kind("embedding", points))
    return [entry for event in events for entry in event.summary.value[0].tensor.string_val[:1]]


def _load(folder: Folder) -> Any:
    from google.protobuf import text_format
    from tensorboard.plugins.projector.projector_config_pb2 import ProjectorConfig

    text = folder.read(_CONFIG) if folder.exists(_CONFIG) else b""
    try:
        return text_format.Parse(text, ProjectorConfig())
    except text_format.ParseError as error:
        raise ValueError(f"Cannot read {folder}/{_CONFIG} ({error}); mend or delete it.") from error


def _save(folder: Folder, config: Any, entries: list[bytes]) -> None:
    for entry in entries:
        config.embeddings.add().ParseFromString(entry)
    latest = {entry.tensor_name: entry for entry in config.embeddings}
    _drop(config, lambda entry: entry != latest[entry.tensor_name])
    folder.publish(_CONFIG, [str(config).encode()])


def _drop(config: Any, unwanted: Any) -> None:
    for i in reversed(range(len(config.embeddings))):
        if unwanted(config.embeddings[i]):
            del config.embeddings[i]
