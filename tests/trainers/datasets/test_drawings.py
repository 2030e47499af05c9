import numpy as np
import pytest

from trainers.datasets import drawings, idx

DIGITS = drawings.Framing(background=0, extent=20)


def test_the_framing_of_digits_clothes_and_photographs(real_data):
    assert drawings.measure(idx.load(real_data / "mnist").train_images) == DIGITS
    assert drawings.measure(idx.load().train_images) == (0, 28)
    photographs = np.random.default_rng(0).integers(256, size=(9, 8, 8), dtype=np.uint8)
    assert drawings.measure(photographs).extent == 0


@pytest.mark.parametrize(("paper", "ink"), [(1, 0), (0, 1), (0.8, 0.6), (0.45, 0.1)])
@pytest.mark.parametrize("grain", [0, 0.01])
def test_ink_is_cropped_scaled_centred_and_stretched(paper, ink, grain):
    grey = np.full((300, 500), paper, np.float32)
    grey[10:86, 400:412] = ink
    grey[280, 7] = (paper + ink) / 2  # Dust.
    grey += np.random.default_rng(0).normal(0, grain, grey.shape).astype(np.float32)
    expected = np.zeros((28, 28))
    expected[5:24, 13:16] = 255

    np.testing.assert_allclose(drawings.fit(grey, (28, 28), (0, 19)), expected, atol=3000 * grain)
    on_white = drawings.fit(grey, (28, 28), drawings.Framing(255, 19))
    np.testing.assert_allclose(on_white, 255 - expected, atol=3000 * grain)


def test_training_images_stay_much_as_they_are():
    images = idx.load().test_images[:200]
    fitted = [drawings.fit(np.float32(image / 255), (28, 28), (0, 28)) for image in images]
    assert np.mean([np.array_equal(*pair) for pair in zip(fitted, images, strict=True)]) > 0.85


def test_a_blank_picture_stays_blank_and_a_photograph_is_only_resized():
    grey = np.full((5, 9), 0.2, np.float32)
    assert not drawings.fit(grey, (28, 28), DIGITS).any()
    assert drawings.fit(grey, (2, 2), drawings.Framing(0, 0)).tolist() == [[51, 51], [51, 51]]
