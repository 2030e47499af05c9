"""Sound as 16-bit WAV."""

import io
import wave
from typing import Any

import numpy as np
from tensorboard.compat.proto.summary_pb2 import Summary

from summaries import tensors
from summaries.encoders import basic

_MOST_CHANNELS = 32  # what browsers are bound to play


def audio(tag: str, value: Any, sample_rate: Any, max_outputs: int) -> list[Summary.Value]:
    array, rate = tensors.to_numbers(value), basic.number(sample_rate)
    if not 1 <= rate <= 1e7:
        raise ValueError(f"expected sample_rate in frames a second, got {sample_rate!r}")
    clips = array if array.ndim == 3 else array[..., np.newaxis]
    if array.ndim not in (1, 2, 3) or not 1 <= clips.shape[-1] <= _MOST_CHANNELS:
        raise ValueError(
            "expected the shape [frames], [batch, frames] or [batch, frames, channels], "
            f"got {tensors.describe(array)}"
        )
    if array.ndim == 2 and array.shape[1] <= 2 < array.shape[0]:
        raise ValueError(
            f"expected [batch, frames] at rank 2, got {tensors.describe(array)}; "
            "for one clip of [frames, channels], pass clip[None]"
        )
    items = basic.tag_items(tag, clips, array.ndim > 1, basic.count("max_outputs", max_outputs))
    return [_value(name, _to_int16(clip), round(rate)) for name, clip in items]


def _to_int16(clip: np.ndarray) -> np.ndarray:
    """Floats span -1..1 and integers their type. 64-bit ones, as from a list, span 16 bits."""
    if clip.dtype.kind in "iu":
        span = np.iinfo(np.int16 if clip.itemsize == 8 else clip.dtype)
        levels = (clip.astype(float) - span.min) * 2.0 ** (16 - span.bits) - 32768
    else:
        levels = np.nan_to_num(clip.astype(float)).clip(-1, 1) * 32768
    return np.rint(levels).clip(-32768, 32767).astype("<i2")


def _value(tag: str, samples: np.ndarray, rate: int) -> Summary.Value:
    frames, channels = samples.shape
    file = io.BytesIO()
    with wave.open(file, "wb") as clip:
        clip.setparams((channels, 2, rate, frames, "NONE", ""))
        clip.writeframes(samples.tobytes())
    fields = {"sample_rate": rate, "num_channels": channels, "length_frames": frames}
    encoded = {"encoded_audio_string": file.getvalue(), "content_type": "audio/wav"}
    return Summary.Value(tag=tag, audio=fields | encoded)
