import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from tests.trainers.models import cases
from tests.trainers.models.cases import Case
from trainers import cli
from trainers.datasets import idx
from trainers.models import mnist


def picture(folder):
    Image.fromarray(idx.load().test_images[0]).save(folder / "picture.png")
    return [str(folder / "picture.png")]


CASE = Case(
    config={"filters": (4, 4), "hidden": 32, "batch_size": 32, "learning_rate": 0.02},
    steps=80,
    learned=lambda runs: runs["eval"].scalars("accuracy").values[-1] > 0.45,
    tags={
        "train/loss": "scalar",
        "train/accuracy": "scalar",
        "train/weights/sequential/conv2d/kernel": "histogram",
        "eval/accuracy": "scalar",
        "eval/misclassified": "image",
    },
    predict=picture,
    prints=r"picture\.png\t\w.*\t[01]\.\d{3}",
)


def test_predict_sees_dark_ink_on_white_as_the_training_images(trained, tmp_path, capsys):
    pixels = idx.load().test_images[0]
    Image.fromarray(pixels).save(tmp_path / "light.png")
    Image.fromarray(255 - pixels).save(tmp_path / "dark.png")
    paths = [str(tmp_path / name) for name in (trained("mnist").logdir, "light.png", "dark.png")]

    assert cli.main(["predict", *paths]) == 0

    light, dark = (line.split("\t")[1:] for line in capsys.readouterr().out.splitlines())
    assert light == dark


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_each_layout_and_the_pooling_for_xla_give_the_same_logits(data_format):
    images = np.random.default_rng(0).integers(256, size=(3, 9, 14))
    usual = mnist.network(mnist.Config(**CASE.config), (9, 14), 5)
    config = mnist.Config(**CASE.config, data_format=data_format)
    other = mnist.network(config, (9, 14), 5, xla=True)
    other.set_weights(usual.get_weights())

    actual = tf.function(other, jit_compile=True)(images)  # XLA has both layouts on any device.

    np.testing.assert_allclose(actual, usual(images), atol=1e-5)
    assert cases.layout_of(other) == cases.layout_of(usual)
