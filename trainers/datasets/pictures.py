"""Single pictures in any format that Pillow reads, as a trained model's input and output."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from trainers.datasets import files


def read(path: Path) -> np.ndarray:
    """Returns a picture upright and grey, as float32 [height, width] from 0 (black) to 1.

    Of an animation, the first frame is read.
    """
    with files.open_bytes(path) as stream:
        try:
            with Image.open(stream) as image:
                grey = _grey(ImageOps.exif_transpose(image))
        except Image.UnidentifiedImageError:
            raise files.fault(path, "this is not a picture; use a PNG or JPEG file.") from None
        except (Image.DecompressionBombError, OSError, SyntaxError, ValueError) as error:
            cause = f"the picture cannot be read ({error}); save it again as PNG."
            raise files.fault(path, cause) from None
    if not 0 <= grey.min() <= grey.max() <= 1:
        raise files.fault(path, "its pixels fit neither 16 bits nor 0 to 1; save it as PNG.")
    return grey


def write(path: Path, grey: np.ndarray, made_from: Sequence[Path]) -> None:
    """Saves a grey picture, from 0 to 1, unless that would replace one that it was made from."""
    if path.exists() and any(map(path.samefile, made_from)):
        raise ValueError(f"{path} is a picture that was given as input; give another --out.")
    Image.fromarray(np.rint(255 * grey).astype(np.uint8)).save(path)
    print(f"Wrote {path}.")


def resize(grey: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Stretches a grey picture to (height, width)."""
    resized = Image.fromarray(grey).resize(size[::-1], Image.Resampling.BILINEAR)
    return np.clip(np.asarray(resized), 0, 1)


def _grey(image: Image.Image) -> np.ndarray:
    # Pillow's own conversion would clip these modes at 255.
    if image.mode == "F":
        return np.array(image, np.float32)
    if image.mode.startswith("I"):
        return np.asarray(image, np.float32) / 65535
    pixels = np.asarray(image.convert("RGBA").convert("LA"), np.float32) / 255
    grey, alpha = pixels[..., 0], pixels[..., 1]
    # A drawing on nothing must stay visible: dark ink goes on white, light ink on black.
    background = float((grey * alpha).sum() < alpha.sum() / 2)
    return np.clip(grey * alpha + background * (1 - alpha), 0, 1)
