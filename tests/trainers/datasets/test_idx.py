import gzip
import struct

import numpy as np
import pytest

from trainers.datasets import idx

IMAGES = np.arange(36, dtype=np.uint8).reshape(3, 4, 3)
LABELS = np.array([2, 0, 1], np.uint8)


def encode(array):
    return struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


@pytest.fixture
def folder(tmp_path, write):
    for split in ["train", "t10k"]:
        write(encode(IMAGES), f"{split}-images-idx3-ubyte")
        write(encode(LABELS), f"{split}-labels-idx1-ubyte")
    return tmp_path


def test_the_sample_is_small_balanced_and_credited():
    data = idx.load(None)
    assert data.train_images.shape == (3000, 28, 28)
    assert np.bincount(data.train_labels).tolist() == [300] * 10
    assert np.bincount(data.test_labels).tolist() == [100] * 10
    assert data.classes[data.train_labels[0]] == "Ankle boot"
    assert sum(path.stat().st_size for path in idx.SAMPLE.iterdir()) <= 2_000_000
    assert "Zalando" in (idx.SAMPLE / "LICENSE").read_text()


def test_mnist_has_its_published_counts(real_data):
    data = idx.load(real_data / "mnist")
    assert data.train_images.shape == (60_000, 28, 28)
    assert np.bincount(data.test_labels)[:3].tolist() == [980, 1135, 1032]
    assert data.train_images.mean() / 255 == pytest.approx(0.1307, abs=1e-4)
    assert data.classes == tuple("0123456789")


@pytest.mark.parametrize(
    "name",
    [
        "t10k-images.idx3-ubyte",
        "T10K-IMAGES-IDX3-UBYTE.GZ",
        "emnist-digits-test-images-idx3-ubyte.gz",
        "t10k-images-idx3-ubyte/t10k-images-idx3-ubyte",
    ],
)
def test_renamed_files_are_found_and_gzip_is_told_by_content(folder, write, name):
    (folder / "t10k-images-idx3-ubyte").unlink()
    write(gzip.compress(encode(IMAGES[::-1])), name)
    data = idx.load(folder)
    np.testing.assert_array_equal(data.test_images, IMAGES[::-1], strict=True)
    np.testing.assert_array_equal(data.test_labels, LABELS, strict=True)
    assert data.classes == ("0", "1", "2")


def test_a_missing_file_is_named(folder, refusal):
    (folder / "train-labels-idx1-ubyte").unlink()
    assert "train-labels-idx1-ubyte is missing" in refusal(idx.load, folder)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"<!DOCTYPE html>", "web page"),
        (b"label,pixel1\n", "not an IDX file"),
        (encode(LABELS), "holds labels, not images"),
        (encode(IMAGES[:2]), "3 labels for the 2 images"),
        (encode(IMAGES[:0]), "holds no images"),
        (encode(IMAGES[:, :2]), "the training images (4, 3)"),
        (encode(IMAGES) + b"x", "too long"),
        (struct.pack(">4I", 0xD03, 3, 4, 3), "type 0x0d"),
        (struct.pack(">4I", 0x803, *[2**32 - 1] * 3), "claims 4,294,967,295 images"),
    ],
)
def test_a_wrong_file_is_named_with_the_cause(folder, write, refusal, pack, content, cause):
    path = write(pack(content), "t10k-images-idx3-ubyte")
    message = refusal(idx.load, folder)
    assert path.name in message
    assert cause in message


@pytest.mark.parametrize("content", [encode(IMAGES), gzip.compress(encode(IMAGES))])
def test_a_file_cut_anywhere_is_refused(write, refusal, content):
    for length in range(2, len(content)):
        path = write(content[:length])
        message = refusal(idx.read, path, 3)
        assert message.startswith(str(path))
        assert "cut short" in message
