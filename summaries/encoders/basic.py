"""Scalars, text and plain tensors, and what other encoders share."""

import contextlib
import operator
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto import summary_pb2
from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata

from summaries import decoders, tensors


def number(value: Any) -> float:
    if isinstance(value, float | int | np.floating):
        return float(value)
    array = tensors.to_numbers(value)
    if array.size != 1:
        raise ValueError(f"expected one number, got {tensors.describe(array)}; reduce it first")
    return float(array.item())


def scalar(tag: str, value: Any) -> list[Summary.Value]:
    return [Summary.Value(tag=tag, simple_value=number(value))]


def text(tag: str, value: Any) -> list[Summary.Value]:
    array = tensors.to_array(value)
    if array.ndim > 2 or not all(isinstance(item, str | bytes) for item in array.flat):
        got = tensors.describe(value)
        raise ValueError(f"expected a string, or a list or table of strings, got {got}")
    return [plugin_value(tag, "text", array.astype(object))]


def generic(tag: str, value: Any, metadata: Any = None) -> list[Summary.Value]:
    proto = tensors.to_proto(tensors.to_array(value))
    return [Summary.Value(tag=tag, tensor=proto, metadata=_metadata(metadata))]


def plugin_value(tag: str, plugin: str, array: np.ndarray, content: bytes = b"") -> Summary.Value:
    """Returns a tensor for one of TensorBoard's dashboards."""
    metadata = SummaryMetadata(
        plugin_data={"plugin_name": plugin, "content": content},
        data_class=summary_pb2.DATA_CLASS_TENSOR,
    )
    return Summary.Value(tag=tag, metadata=metadata, tensor=tensors.to_proto(array))


def describe(value: Summary.Value, description: str) -> None:
    """Adds the Markdown that TensorBoard shows beside a tag."""
    # Its Rust loader keeps the metadata of an old-style value only if that is complete.
    if not value.HasField("tensor") and (kind := decoders.kind_of(value, None)):
        value.metadata.CopyFrom(decoders.implied_metadata(kind))
    value.metadata.summary_description = description


def tag_items(tag: str, items: np.ndarray, batched: bool, limit: int) -> list[tuple[str, Any]]:
    """Returns the first `limit` items of a batch, each with its tag."""
    if not batched:
        return [(tag, items)]
    return [(tag if limit == 1 else f"{tag}/{i}", item) for i, item in enumerate(items[:limit])]


def count(name: str, value: Any, least: int = 1) -> int:
    """Checks an argument that is a whole number."""
    if not hasattr(value, "__index__") or operator.index(value) < least:
        raise ValueError(f"expected {name} to be a whole number from {least} up, got {value!r}")
    return operator.index(value)


def _metadata(given: Any) -> SummaryMetadata | None:
    """Takes a message or its bytes as they are, and any other string as plugin content."""
    if given is None:
        return None
    if type(given).__name__ == "SummaryMetadata":  # TensorFlow has a class of its own
        return SummaryMetadata.FromString(given.SerializeToString())
    array = tensors.to_array(given)
    if array.size != 1 or not isinstance(content := array.item(), str | bytes):
        got = tensors.describe(given)
        raise ValueError(f"expected metadata to be a SummaryMetadata or one string, got {got}")
    content = content.encode() if isinstance(content, str) else content
    with contextlib.suppress(DecodeError):
        parsed = SummaryMetadata.FromString(content)
        parsed.DiscardUnknownFields()
        if parsed.SerializeToString() == content:
            return parsed
    return SummaryMetadata(plugin_data={"content": content})
