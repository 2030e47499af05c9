"""Labelled images in IDX files, the format of MNIST and Fashion-MNIST."""

import dataclasses
import hashlib
import io
import math
import struct
from pathlib import Path

import numpy as np

from trainers.datasets import files

SAMPLE = Path(__file__).parent / "fashion_sample"
FASHION_CLASSES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)
# Fashion-MNIST has MNIST's file names and shapes, so it is told by its test labels.
_FASHION_TEST_LABELS = "3d0e6c6ea990b53b6f8f500a41cac93881d981b315f84578b7d915342ade01e9"
_KINDS = {1: "labels", 3: "images"}


@dataclasses.dataclass(frozen=True)
class Images:
    """Images, uint8 [count, height, width], and their labels, uint8 [count] into `classes`."""

    train_images: np.ndarray
    train_labels: np.ndarray
    test_images: np.ndarray
    test_labels: np.ndarray
    classes: tuple[str, ...]
    source: str


def load(folder: Path | None = None) -> Images:
    """Reads the four IDX files of `folder`, or the embedded sample of Fashion-MNIST."""
    root = SAMPLE if folder is None else Path(folder)
    train_images, train_labels = _split(root, "train", "train")
    test_images, test_labels = _split(root, "t10k", "t10k|test", train_images.shape[1:])

    if folder is None or hashlib.sha256(test_labels.data).hexdigest() == _FASHION_TEST_LABELS:
        classes: tuple[str, ...] = FASHION_CLASSES
    else:
        classes = tuple(map(str, range(int(max(train_labels.max(), test_labels.max())) + 1)))
    origin = "the embedded sample of Fashion-MNIST" if folder is None else folder
    source = f"{origin} ({len(train_images):,} + {len(test_images):,} images)"
    return Images(train_images, train_labels, test_images, test_labels, classes, source)


def _split(
    folder: Path, name: str, pattern: str, size: tuple[int, ...] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    rest = r"([-_.]?idx\d?)?([-_.]?ubyte)?(\.bin)?"
    images_path = files.find(folder, f"({pattern}).?images?{rest}", f"{name}-images-idx3-ubyte")
    labels_path = files.find(folder, f"({pattern}).?labels?{rest}", f"{name}-labels-idx1-ubyte")
    images, labels = read(images_path, rank=3), read(labels_path, rank=1)
    if len(images) != len(labels):
        raise files.fault(
            labels_path,
            f"{len(labels):,} labels for the {len(images):,} images of {images_path.name}; "
            "check that both files are of one split of one data set.",
        )
    if size not in (None, images.shape[1:]):
        raise files.fault(
            images_path,
            f"its images are {images.shape[1:]} and the training images {size}; "
            "use the files of one data set.",
        )
    return images, labels


def read(path: Path, rank: int) -> np.ndarray:
    """Returns the bytes of one IDX file, which must have `rank` axes: 1 (labels) or 3 (images)."""
    with files.open_bytes(path) as stream:
        shape = _shape(path, stream.read(4 + 4 * rank), rank)
        start = stream.tell()
        # Measure first: a damaged header can claim terabytes.
        held, claimed = stream.seek(0, io.SEEK_END) - start, math.prod(shape)
        if held != claimed:
            raise files.fault(
                path,
                f"the file is {'cut short' if held < claimed else 'too long'}: its header claims "
                f"{shape[0]:,} {_KINDS[rank]} in {claimed:,} bytes, and {held:,} follow; "
                "fetch it again.",
            )
        stream.seek(start)
        return np.frombuffer(bytearray(stream.read()), np.uint8).reshape(shape)


def _shape(path: Path, header: bytes, rank: int) -> tuple[int, ...]:
    kind = _KINDS[rank]
    if not header:
        cause = "the file is empty; fetch it again."
    elif header.lstrip().startswith(b"<"):
        cause = "this is a web page, not an IDX file; fetch it again."
    elif any(header[:2]):
        cause = f"this is not an IDX file, as it starts with {header[:8]!r}; fetch it again."
    elif len(header) >= 4 and header[2] != 0x08:
        cause = f"its values are of IDX type {header[2]:#04x}; store them as unsigned bytes (0x08)."
    elif len(header) >= 4 and header[3] != rank:
        held = _KINDS.get(header[3], f"an array of {header[3]} axes")
        cause = f"it holds {held}, not {kind}; check whether files were swapped or renamed."
    elif len(header) < 4 + 4 * rank:
        cause = "the file is cut short inside its header; fetch it again."
    elif 0 in (shape := struct.unpack(f">{rank}I", header[4:])):
        cause = f"it holds no {kind}, as its shape is {shape}; use a file that has some."
    else:
        return shape
    raise files.fault(path, cause)
