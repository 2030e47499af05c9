"""Keeps `projector_config.pbtxt`, from which TensorBoard learns of embeddings.

The projector reads no events. Each embedding is therefore logged as an event that holds its
entry, and the entries of ours in the file follow the events that are visible.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from summaries.folders import Folder
from summaries.index import Index

ASSETS = "embeddings/"
_CONFIG = "projector_config.pbtxt"


def add(folder: Folder, entry: bytes, files: Mapping[str, bytes]) -> None:
    """Writes an embedding's files and lists it. `entry` is a serialized `EmbeddingInfo`."""
    for name, data in files.items():
        folder.publish(name, [data])
    _save(folder, _load(folder), [entry])


def keep_only(index: Index, points: np.ndarray) -> None:
    """Lists the embeddings among `points`, and no others of ours."""
    if not index.folder.exists(_CONFIG):
        return
    tags = [number for number, tag in enumerate(index.tags) if tag.kind == "embedding"]
    events = index.events(points[np.isin(points["tag"], tags)])
    config = _load(index.folder)
    _drop(config, lambda entry: entry.tensor_path.startswith(ASSETS))
    _save(index.folder, config, [event.summary.value[0].tensor.string_val[0] for event in events])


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
