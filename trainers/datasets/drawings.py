"""Makes a user's picture look like the training images, where those are ink on a blank ground."""

from typing import NamedTuple

import numpy as np

from trainers.datasets import pictures


class Framing(NamedTuple):
    """How the images of a data set are laid out.

    Attributes:
        background: The grey of the ground, from 0 to 255.
        extent: The usual longer side of the ink, in pixels: 20 for MNIST. It is 0 for photographs.
    """

    background: int
    extent: int


def measure(images: np.ndarray) -> Framing:
    """The framing of uint8 images [count, height, width]."""
    borders = np.concatenate([_border(image) for image in images[:1000]])
    background = int(np.median(borders))
    if np.mean(borders == background) < 0.5:
        return Framing(0, 0)
    sides = [max(_crop(image != background, dust=0).shape) for image in images[:1000]]
    return Framing(background, int(np.median(sides)))


def fit(grey: np.ndarray, size: tuple[int, int], framing: Framing) -> np.ndarray:
    """Crops a picture to its ink, then scales, centres and stretches the contrast of that.

    Args:
        grey: From 0 to 1, as `pictures.read` gives it. The ink may be dark or light.
        size: The (height, width) of the result, which is uint8.
        framing: That of the training images.
    """
    background, extent = framing
    if not extent:
        return np.rint(255 * pictures.resize(grey, size)).astype(np.uint8)
    ink = _crop(_ink(grey), dust=0.002 if grey.size > np.prod(size) else 0)
    scale = min(extent / max(ink.shape), *np.divide(size, ink.shape))
    height, width = (max(1, round(scale * side)) for side in ink.shape)
    ink = pictures.resize(ink, (height, width))
    top, left = (_offset(ink.sum(axis=1 - axis), size[axis], extent) for axis in (0, 1))
    frame = np.zeros(size)
    frame[top : top + height, left : left + width] = ink / (ink.max() or 1)
    full = 255 if background < 128 else 0
    return np.rint(background + frame * (full - background)).astype(np.uint8)


def _ink(grey: np.ndarray) -> np.ndarray:
    """From 0 for the paper, with its grain and shadows, to 1."""
    border = _border(grey)
    paper = np.median(border)
    ink = paper - grey if paper - grey.min() > grey.max() - paper else grey - paper
    grain = min(9 * np.median(np.abs(border - paper)), ink.max() / 2)
    return np.where(ink > grain, ink / (ink.max() or 1), 0).astype(np.float32)


def _border(image: np.ndarray) -> np.ndarray:
    return np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]])


def _crop(ink: np.ndarray, dust: float) -> np.ndarray:
    """Cuts off each margin that has at most that share of the ink."""
    for axis in (0, 1) if ink.any() else ():
        total = np.cumsum(ink.sum(axis=1 - axis, dtype=np.float64))
        first = np.searchsorted(total, dust * total[-1], "right")
        ink = ink.take(range(first, np.searchsorted(total, (1 - dust) * total[-1]) + 1), axis)
    return ink


def _offset(profile: np.ndarray, side: int, extent: int) -> int:
    """MNIST centres the ink's mass. Sets that fill their frame, like Fashion-MNIST, its box."""
    room = side - len(profile)
    if extent >= side or not profile.any():
        return (room + 1) // 2
    return int(np.clip(round(side / 2 - np.average(range(len(profile)), weights=profile)), 0, room))
