"""Vectors, labels and thumbnails for the embedding projector."""

import hashlib
import io
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from tensorboard.compat.proto.summary_pb2 import Summary

from summaries import decoders, tensors
from summaries.encoders import basic, image

_LARGEST_SPRITE = 8192


def embedding(
    tag: str, step: int, folder: str, vectors: Any, labels: Any, images: Any, channels_first: bool
) -> tuple[Summary.Value, dict[str, bytes]]:
    """Returns the projector's entry as a value, and the files that it names, by path."""
    from tensorboard.plugins.projector.projector_config_pb2 import EmbeddingInfo

    matrix = tensors.to_numbers(vectors).astype("<f4")
    if matrix.ndim != 2 or not matrix.size:
        raise ValueError(f"expected vectors of shape [n, width], got {tensors.describe(matrix)}")
    if not np.isfinite(matrix).all():
        raise ValueError("expected finite vectors, got some with NaN or infinity")
    files = {}

    def stored(content: bytes, extension: str) -> str:
        # Named by content, so that a resumed run logs the same event, and labels are kept once.
        path = f"{folder}{hashlib.blake2b(content, digest_size=12).hexdigest()}.{extension}"
        files[path] = content
        return path

    entry = EmbeddingInfo(tensor_name=f"{tag}:{step:08d}", tensor_shape=matrix.shape)
    entry.tensor_path = stored(*_vectors(matrix))
    if labels is not None:
        entry.metadata_path = stored(_table(labels, len(matrix)).encode(errors="replace"), "tsv")
    if images is not None:
        thumbnails = _thumbnails(images, len(matrix), channels_first)
        entry.sprite.image_path = stored(image.png(_sprite(thumbnails)), "png")
        entry.sprite.single_image_dim.extend([thumbnails.shape[2], thumbnails.shape[1]])
    serialized = np.array(entry.SerializeToString(), object)
    return basic.plugin_value(tag, decoders.EMBEDDING_PLUGIN, serialized), files


def _vectors(matrix: np.ndarray) -> tuple[bytes, str]:
    """The projector tries text first, and raw floats only if their first line is not UTF-8."""
    raw = matrix.tobytes()
    try:
        raw.partition(b"\n")[0].decode()
    except UnicodeDecodeError:
        return raw, "bytes"
    text = io.BytesIO()
    np.savetxt(text, matrix, "%.9g", "\t")  # nine digits give a float32 back exactly
    return text.getvalue(), "tsv"


def _table(labels: Any, count: int) -> str:
    named = labels if isinstance(labels, Mapping) else {"label": labels}
    columns = [tensors.to_array(column) for column in named.values()]
    if not columns or any(column.shape != (count,) for column in columns):
        raise ValueError(
            f"expected {count} labels, or a dict of such columns, "
            f"got the shapes {[column.shape for column in columns]}"
        )
    # The projector takes the first line for a header only if there are several columns.
    rows = [*([named] if len(named) > 1 else []), *zip(*columns, strict=True)]
    return "".join("\t".join(map(_cell, row)) + "\n" for row in rows)


def _cell(label: Any) -> str:
    """The format has no escapes, and a blank line would shift all labels after it."""
    text = label.decode(errors="replace") if isinstance(label, bytes) else str(label)
    return " ".join(text.split()) or repr(text)


def _thumbnails(images: Any, count: int, channels_first: bool) -> np.ndarray:
    array = tensors.to_numbers(images)
    shape = tensors.describe(array)
    if array.ndim == 3:
        array = array[..., np.newaxis]
    elif array.ndim == 4 and (channels_first or array.shape[3] > 4):  # which only NCHW can have
        array = np.moveaxis(array, 1, 3)
    if array.ndim != 4 or len(array) != count or array.shape[-1] > 4 or not array.size:
        raise ValueError(f"expected {count} images as NHW, NHWC or NCHW, got {shape}")
    if (most := _LARGEST_SPRITE // _side(count)) < max(array.shape[1:3]):
        got = tensors.describe(array)
        raise ValueError(f"expected images of at most {most} pixels a side, got {got}")
    return image.to_bytes(array)


def _sprite(thumbnails: np.ndarray) -> np.ndarray:
    """Tiles the images row by row, in a square grid."""
    count, height, width, channels = thumbnails.shape
    side = _side(count)
    tiles = np.pad(thumbnails, [(0, side * side - count), (0, 0), (0, 0), (0, 0)])
    grid = tiles.reshape(side, side, height, width, channels).swapaxes(1, 2)
    return grid.reshape(side * height, side * width, channels)


def _side(count: int) -> int:
    return math.isqrt(count - 1) + 1
