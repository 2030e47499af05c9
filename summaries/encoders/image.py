"""Images as PNG, videos as GIF, and matplotlib figures."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from tensorboard.compat.proto.summary_pb2 import Summary

from summaries import tensors
from summaries.encoders import basic

Range = tuple[float, float] | None


def image(
    tag: str, value: Any, bad_color: Any, max_images: int, value_range: Range, channels_first: bool
) -> list[Summary.Value]:
    array = tensors.to_numbers(value)
    array = _channels_last(array, channels_first, plain_rank=2, shapes="HW, HWC or NHWC")
    items = basic.tag_items(tag, array, array.ndim == 4, basic.count("max_images", max_images))
    pictures = [(name, to_bytes(item, value_range, bad_color)) for name, item in items]
    return [_value(name, pixels.shape, png(pixels)) for name, pixels in pictures]


def video(
    tag: str, value: Any, fps: float, max_outputs: int, value_range: Range, channels_first: bool
) -> list[Summary.Value]:
    if not 0 < fps <= 50:
        raise ValueError(f"expected fps above 0 and up to 50, the most that GIF plays, got {fps!r}")
    array = tensors.to_numbers(value)
    array = _channels_last(array, channels_first, plain_rank=3, shapes="THW, THWC or NTHWC")
    items = basic.tag_items(tag, array, array.ndim == 5, basic.count("max_outputs", max_outputs))
    values = []
    for name, item in items:
        first, *rest = (_picture(pixels).convert("RGB") for pixels in to_bytes(item, value_range))
        file = io.BytesIO()
        first.save(file, "GIF", save_all=True, append_images=rest, duration=1000 / fps, loop=0)
        values.append(_value(name, (*item.shape[1:3], 3), file.getvalue()))
    return values


def figure(tag: str, value: Any) -> list[Summary.Value]:
    import PIL.Image

    if not hasattr(value, "savefig"):
        raise ValueError(f"expected a matplotlib figure, got {tensors.describe(value)}")
    file = io.BytesIO()
    value.savefig(file, format="png")
    width, height = PIL.Image.open(file).size
    return [_value(tag, (height, width, 4), file.getvalue())]


def to_bytes(array: np.ndarray, value_range: Range = None, bad_color: Any = None) -> np.ndarray:
    """Maps `value_range` to 0..255, clipping. It is 0..255 for integers, or else 0..1."""
    low, high = _checked(value_range) or (0, 255 if array.dtype.kind in "iu" else 1)
    color = _color(bad_color)
    if array.dtype == np.uint8 and (low, high) == (0, 255):
        return array
    numbers = array.astype(np.promote_types(array.dtype, np.float32))
    bad = ~np.isfinite(numbers).all(axis=-1)
    numbers[bad] = low
    with np.errstate(over="ignore"):
        pixels = np.rint(((numbers - low) * (255 / (high - low))).clip(0, 255)).astype(np.uint8)
    if bad.any():
        if pixels.shape[-1] < 3 and len(set(color[:3])) > 1:  # grey cannot show the colour
            pixels = pixels[..., [0, 0, 0, 1][: pixels.shape[-1] + 2]]
        pixels[bad] = [color[0], color[3]] if pixels.shape[-1] == 2 else color[: pixels.shape[-1]]
    return pixels


def png(pixels: np.ndarray) -> bytes:
    file = io.BytesIO()
    _picture(pixels).save(file, "PNG", compress_level=3)
    return file.getvalue()


def _picture(pixels: np.ndarray) -> Any:
    import PIL.Image

    return PIL.Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def _channels_last(array: np.ndarray, first: bool, plain_rank: int, shapes: str) -> np.ndarray:
    moved = array
    if array.ndim == plain_rank:
        moved = array[..., np.newaxis]
    elif first and array.ndim > plain_rank:
        moved = np.moveaxis(array, -3, -1)
    fits = moved.ndim - plain_rank in (1, 2) and moved.shape[-1] <= 4
    if not fits or 0 in moved.shape[-plain_rank - 1 :]:
        raise ValueError(
            f"expected the shape {shapes} with 1 to 4 channels (or C before H, with "
            f"channels_first=True), got {tensors.describe(array)} with channels_first={first}"
        )
    return moved


def _checked(value_range: Range) -> Range:
    if value_range is None:
        return None
    ends = tensors.to_numbers(value_range).astype(float)
    if ends.shape != (2,) or not np.isfinite(ends).all() or ends[0] >= ends[1]:
        raise ValueError(f"expected value_range to be (low, high), got {value_range!r}")
    return float(ends[0]), float(ends[1])


def _color(given: Any) -> list[int]:
    """Returns a grey, RGB or RGBA colour as RGBA. The default is red."""
    color = tensors.to_numbers((255, 0, 0) if given is None else given).ravel()
    if color.size not in (1, 3, 4) or not ((color >= 0) & (color <= 255)).all():
        raise ValueError(f"expected bad_color to be 1, 3 or 4 numbers of 0 to 255, got {given!r}")
    levels = color.astype(int).tolist()
    return [*(levels * 3 if len(levels) == 1 else levels), 255][:4]


def _value(tag: str, shape: Sequence[int], data: bytes) -> Summary.Value:
    fields = dict(zip(("height", "width", "colorspace"), shape, strict=True))
    return Summary.Value(tag=tag, image={**fields, "encoded_image_string": data})
