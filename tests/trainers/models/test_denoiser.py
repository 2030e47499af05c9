import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from tests.trainers.models.cases import Case
from tests.trainers.models.test_mnist import picture
from trainers import cli
from trainers.datasets import idx
from trainers.models import denoiser

CASE = Case(
    config={"filters": 4, "refinements": 1, "batch_size": 8, "learning_rate": 0.01},
    steps=60,
    learned=lambda runs: runs["eval"].scalars("gain").values[-1] > 6,
    tags={
        "train/loss": "scalar",
        "eval/psnr": "scalar",
        "eval/noisy": "image",
        "eval/denoised": "image",
        "eval/clean": "image",
    },
    predict=lambda folder: [*picture(folder), "--noise", "0.4"],
    prints=r"input_psnr\t[78]\.\d+\npsnr\t1\d\.\d+\nWrote denoised\.png",
)
PHASES = tf.range(denoiser.SPACING**2, dtype=tf.int64)


def test_each_pixel_is_hidden_in_one_phase_and_then_leaves_no_trace():
    images = np.random.default_rng(0).random((2, 7, 8), np.float32)
    masks = []
    for phase in PHASES:
        blinded, mask = denoiser.hide(images, phase)
        np.testing.assert_array_equal(denoiser.hide(images + 5 * mask, phase)[0], blinded)
        np.testing.assert_array_equal(blinded * (1 - mask), images * (1 - mask))
        masks.append(mask)
    np.testing.assert_array_equal(sum(masks), np.ones((7, 8)))


def test_blind_loss_is_the_error_against_clean_images_plus_the_noise_variance():
    clean = idx.load().test_images[:200] / np.float32(255)
    noisy, phase = denoiser.add_noise(clean, 0.4), PHASES[4]
    blinded, mask = map(np.asarray, denoiser.hide(noisy, phase))
    true_error = np.mean(np.square(blinded - clean)[:, mask == 1])

    # A network that copies its input would score 0 if the hidden pixels leaked.
    loss = denoiser.blind_loss(lambda images: images, noisy, phase)

    assert float(loss) == pytest.approx(true_error + 0.4**2, rel=0.03)


def test_a_refinement_layer_starts_close_to_the_identity():
    images = np.random.default_rng(0).random((1, 8, 8, 4), np.float32)
    refinement = denoiser.network(denoiser.Config(**CASE.config)).layers[-2]
    assert 0 < np.abs(refinement(images) - images).max() < 0.25


def test_predict_keeps_the_size_of_a_picture_and_does_not_overwrite_it(trained, tmp_path, capsys):
    run, given, out = (
        str(tmp_path / name) for name in (trained("denoiser").logdir, "given.png", "out.png")
    )
    Image.new("RGB", (37, 10), "grey").save(given)

    assert cli.main(["predict", run, given, "--out", out]) == 0
    assert Image.open(out).size == (37, 10)

    assert cli.main(["predict", run, given, "--out", given]) != 0
    assert "give another --out" in capsys.readouterr().err
    assert Image.open(given).mode == "RGB"
