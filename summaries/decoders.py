"""Reads each kind of value, in both its old encoding and its tensor encoding."""

import io
import json
import math
import wave
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from tensorboard.compat.proto import summary_pb2
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata

from summaries import tensors

GRAPH_TAG = "__run_graph__"
EMBEDDING_PLUGIN = "stepkeeper_embedding"

_FIELD_KINDS = {"simple_value": "scalar", "histo": "histogram", "image": "image", "audio": "audio"}
_PLUGIN_KINDS = {
    "scalars": "scalar",
    "histograms": "histogram",
    "images": "image",
    "audio": "audio",
    "text": "text",
    "hparams": "hparams",
    "pr_curves": "pr_curve",
    "mesh": "mesh",
    "graphs": "graph",
    "graph_keras_model": "graph",
    "custom_scalars": "layout",
    EMBEDDING_PLUGIN: "embedding",
}


class Histogram(NamedTuple):
    """Bucket i holds `counts[i]` values between `edges[i]` and `edges[i + 1]`."""

    edges: np.ndarray
    counts: np.ndarray


class Image(NamedTuple):
    """The bytes of a PNG, JPEG or GIF file."""

    data: bytes

    def numpy(self) -> np.ndarray:
        """Returns the pixels as height x width x channels; of an animation, the first frame."""
        import PIL.Image

        image = PIL.Image.open(io.BytesIO(self.data))
        return np.atleast_3d(np.array(image.convert("RGB") if image.mode == "P" else image))


class Audio(NamedTuple):
    """The bytes of a WAV file."""

    data: bytes

    @property
    def sample_rate(self) -> int:
        with wave.open(io.BytesIO(self.data)) as clip:
            return clip.getframerate()

    def numpy(self) -> np.ndarray:
        """Returns 16-bit samples as floats from -1 to 1, frames x channels."""
        with wave.open(io.BytesIO(self.data)) as clip:
            if clip.getsampwidth() != 2:
                raise ValueError("Only 16-bit audio can be decoded here; use the clip's `data`.")
            samples = np.frombuffer(clip.readframes(clip.getnframes()), "<i2")
            return samples.reshape(-1, clip.getnchannels()) / np.float32(32768)


def values_of(event: Event) -> Sequence[Summary.Value]:
    """Returns an event's values. A graph is one, under the tag that TensorBoard gives it."""
    if event.HasField("graph_def"):
        tensor = tensors.to_proto(np.array([event.graph_def], object))
        return [Summary.Value(tag=GRAPH_TAG, metadata=implied_metadata("graph"), tensor=tensor)]
    return event.summary.value


def kind_of(value: Summary.Value, first: SummaryMetadata | None) -> str | None:
    """Returns what a value is, given its tag's first metadata; None if it holds nothing."""
    field = value.WhichOneof("value")
    if field in _FIELD_KINDS:
        return _FIELD_KINDS[field]
    metadata = value.metadata if value.HasField("metadata") or first is None else first
    kind = _PLUGIN_KINDS.get(metadata.plugin_data.plugin_name, "tensor")
    if field != "tensor":
        return kind if kind == "hparams" and field is None else None
    if kind == "scalar":
        is_one = math.prod(dim.size for dim in value.tensor.tensor_shape.dim) == 1
        return kind if is_one and tensors.is_real(value.tensor) else "tensor"
    return kind


def implied_metadata(kind: str) -> SummaryMetadata:
    """Returns the metadata that TensorBoard assumes for a value that comes without any."""
    plugin = next((plugin for plugin, its in _PLUGIN_KINDS.items() if its == kind), "")
    data_class = {
        "scalar": summary_pb2.DATA_CLASS_SCALAR,
        "histogram": summary_pb2.DATA_CLASS_TENSOR,
    }.get(kind, summary_pb2.DATA_CLASS_BLOB_SEQUENCE)
    return SummaryMetadata(plugin_data={"plugin_name": plugin}, data_class=data_class)


def scalar(value: Summary.Value) -> float:
    return float(tensor(value).item()) if value.HasField("tensor") else value.simple_value


def histogram(value: Summary.Value) -> Histogram:
    if value.HasField("tensor"):
        rows = tensor(value).astype(float).reshape(-1, 3)  # left edge, right edge, count
        return Histogram(np.append(rows[:, 0], rows[-1:, 1]), rows[:, 2])
    counts = np.array(value.histo.bucket)
    filled = np.flatnonzero(counts)
    if not filled.size:
        return Histogram(np.empty(0), np.empty(0))
    # As in TensorBoard: no empty buckets at the ends, where the limits may be infinite.
    inner = value.histo.bucket_limit[filled[0] : filled[-1]]
    edges = np.array([value.histo.min, *inner, value.histo.max])
    return Histogram(edges, counts[filled[0] : filled[-1] + 1])


def images(value: Summary.Value) -> list[Image]:
    if value.HasField("tensor"):
        return [Image(data) for data in value.tensor.string_val[2:]]  # after width and height
    return [Image(value.image.encoded_image_string)]


def audio(value: Summary.Value) -> list[Audio]:
    if value.HasField("tensor"):
        labelled = len(value.tensor.tensor_shape.dim) == 2
        return [Audio(data) for data in value.tensor.string_val[:: 2 if labelled else 1]]
    return [Audio(value.audio.encoded_audio_string)]


def tensor(value: Summary.Value) -> np.ndarray:
    return tensors.from_proto(value.tensor)


def text(value: Summary.Value) -> Any:
    """Returns a string, or nested lists of strings for a table."""
    if (strings := tensor(value)).dtype != object:
        raise ValueError(f"expected strings, got {strings.dtype}")
    decoded = [item.decode(errors="replace") for item in strings.flat]
    return np.array(decoded, object).reshape(strings.shape).tolist()


def hparams(value: Summary.Value) -> dict[str, Any]:
    from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

    data = HParamsPluginData.FromString(value.metadata.plugin_data.content)
    if value.tensor.string_val and data.HasField("session_start_info"):
        # Ours, with the types that were given. Only Python's JSON has NaN.
        return msgspec.convert(json.loads(value.tensor.string_val[0]), dict[str, Any])
    items = sorted(data.session_start_info.hparams.items())
    return {name: getattr(item, item.WhichOneof("kind") or "string_value") for name, item in items}
