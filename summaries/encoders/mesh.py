"""Point clouds and triangle meshes."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from tensorboard.compat.proto.summary_pb2 import Summary

from summaries import tensors
from summaries.encoders import basic, image


def mesh(
    tag: str, vertices: Any, faces: Any, colors: Any, config: Mapping[str, Any] | None
) -> list[Summary.Value]:
    from tensorboard.plugins.mesh.plugin_data_pb2 import MeshPluginData

    points = _triples("vertices", vertices).astype(np.float32)
    parts = {"VERTEX": points}
    if faces is not None:
        corners = _triples("faces", faces)
        if len(corners) != len(points) or not np.isin(corners, range(points.shape[1])).all():
            raise ValueError(
                f"expected faces that index each mesh's {points.shape[1]} vertices, got "
                f"{tensors.describe(corners)}, from {corners.min()} to {corners.max()}"
            )
        parts["FACE"] = corners.astype(np.int32)
    if colors is not None:
        levels = _triples("colors", colors)
        if levels.shape != points.shape:
            raise ValueError(f"expected colors of shape {points.shape}, got {levels.shape}")
        parts["COLOR"] = image.to_bytes(levels)

    shared = {
        "name": tag,
        "components": sum(1 << MeshPluginData.ContentType.Value(part) for part in parts),
        "json_config": json.dumps(dict(config or {}), sort_keys=True, default=float),
    }
    values = []
    for part, array in parts.items():
        content = MeshPluginData(content_type=part, shape=array.shape, **shared)
        values.append(
            basic.plugin_value(f"{tag}_{part}", "mesh", array, content.SerializeToString())
        )
    return values


def _triples(name: str, value: Any) -> np.ndarray:
    array = tensors.to_numbers(value)
    if array.ndim not in (2, 3) or array.shape[-1] != 3 or not array.size:
        got = tensors.describe(array)
        raise ValueError(f"expected {name} of shape [n, 3] or [batch, n, 3], got {got}")
    return array if array.ndim == 3 else array[np.newaxis]
