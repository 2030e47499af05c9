import numpy as np
import pytest
from PIL import ExifTags, Image

from trainers.datasets import pictures

GREY = np.array([[0, 51, 102], [153, 204, 255]], np.uint8)


@pytest.mark.parametrize(
    ("name", "image"),
    [
        *[("a.png", Image.fromarray(GREY).convert(mode)) for mode in ["L", "P", "RGB", "RGBA"]],
        ("a.png", Image.fromarray(GREY.astype(np.uint16) * 257)),
        ("a.tiff", Image.fromarray(GREY.astype(np.float32) / 255)),
        ("a.tiff", Image.fromarray(GREY).convert("CMYK")),
    ],
)
def test_every_mode_gives_the_same_grey(tmp_path, name, image):
    image.save(tmp_path / name)
    grey = pictures.read(tmp_path / name)
    assert grey.dtype == np.float32
    np.testing.assert_allclose(grey, GREY / 255, atol=1e-6)


@pytest.mark.parametrize(("ink", "expected"), [(0, [[0, 1]]), (255, [[1, 0]])])
def test_ink_on_a_transparent_ground_stays_visible(tmp_path, ink, expected):
    Image.fromarray(np.array([[[ink, 255], [ink, 0]]], np.uint8)).save(tmp_path / "a.png")
    assert pictures.read(tmp_path / "a.png").tolist() == expected


def test_a_photograph_is_turned_upright_then_resized(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # To be turned a quarter clockwise.
    Image.fromarray(GREY.repeat(32, 0).repeat(32, 1)).save(tmp_path / "a.jpg", exif=exif)
    grey = pictures.resize(pictures.read(tmp_path / "a.jpg"), (9, 6))
    assert grey.shape == (9, 6)
    np.testing.assert_allclose(grey[1::3, 1::3], np.rot90(GREY, -1) / 255, atol=0.02)


def test_what_is_no_whole_picture_is_refused_by_name(tmp_path, write, refusal):
    assert "data.txt: this is not a picture" in refusal(pictures.read, write("words"))
    Image.linear_gradient("L").save(tmp_path / "a.png")
    cut = write((tmp_path / "a.png").read_bytes()[:100], "cut.png")
    assert "cut.png: the picture cannot be read" in refusal(pictures.read, cut)
    Image.fromarray(GREY.astype(np.float32)).save(tmp_path / "a.tiff")
    assert "a.tiff: its pixels fit neither" in refusal(pictures.read, tmp_path / "a.tiff")
