import keras
import numpy as np
import pytest
from PIL import Image

from tests.trainers.models import test_mnist
from tests.trainers.models.cases import Case
from trainers import cli, models
from trainers.datasets import idx
from trainers.models import gan, mnist
from trainers.models.trained import Trained

CASE = Case(
    config={"filters": 2, "hidden": 32, "latent": 4, "batch_size": 16, "discriminator_rate": 0.01},
    steps=140,
    # A discriminator that guesses has 2 ln 2 = 1.39.
    learned=lambda runs: runs["train"].scalars("discriminator_loss").values.min() < 1.2,
    tags={
        "train/generator_loss": "scalar",
        "train/discriminator_loss": "scalar",
        "train/samples": "image",
        "train/walk": "image",
        "eval/discriminator_loss": "scalar",
    },
    predict=lambda folder: ["--walk", "--count", "5"],
    prints=r"Wrote 5 samples to samples\.png",
)


def test_losses_are_the_cross_entropies_of_keras():
    real, fake = np.random.default_rng(0).normal(scale=3, size=(2, 9, 1)).astype(np.float32)
    entropy, ones = keras.losses.BinaryCrossentropy(from_logits=True), np.ones((9, 1))

    losses = gan.losses(real, fake)

    assert float(losses["generator_loss"]) == pytest.approx(float(entropy(ones, fake)))
    expected = entropy(ones, real) + entropy(0 * ones, fake)
    assert float(losses["discriminator_loss"]) == pytest.approx(float(expected))


def test_a_walk_joins_its_ends_and_keeps_the_scale_of_the_noise():
    ends = gan.draw_noise(2, 10_000)
    walk = gan.between(*ends, 7)
    np.testing.assert_allclose(walk[[0, -1]], ends, atol=1e-6)
    np.testing.assert_allclose(walk.std(axis=1), 1, atol=0.03)


def test_generator_makes_images_whose_sides_are_no_multiples_of_four():
    generator = gan.make_generator(gan.Config(**CASE.config), (9, 14))
    assert gan.paint(generator, gan.draw_noise(3, 4)).shape == (3, 9, 14)


def test_generator_learns_to_fool_and_a_judge_counts_its_samples(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    quick = {"hooks": [], "evaluate": None, "mode": "eager"}
    config = gan.Config(**CASE.config | {"generator_rate": 0.01, "discriminator_rate": 1e-12})
    trainer = models.make_trainer("gan", config, logdir="gan", **quick)
    generator, discriminator = trainer.state["generator"], trainer.state["discriminator"]

    def loss():
        logits = discriminator(generator(gan.draw_noise(256, 4), training=True), training=True)
        return gan.losses(logits, logits)["generator_loss"]

    before = loss()
    trainer.train(steps=10)
    assert loss() < before - 0.01

    config = mnist.Config(**test_mnist.CASE.config)
    models.make_trainer("mnist", config, logdir="judge", **quick).train(steps=1)
    capsys.readouterr()
    assert cli.main(["predict", "gan", "--count", "36", "--judge", "judge"]) == 0

    rows = [line.split("\t") for line in capsys.readouterr().out.splitlines()[1:-1]]
    samples = np.asarray(Image.open("samples.png")).reshape(6, 28, 6, 28).swapaxes(1, 2)
    labels = np.argmax(mnist.restore(Trained("judge"))(samples.reshape(36, 28, 28)), axis=1)
    expected = zip(idx.FASHION_CLASSES, np.bincount(labels, minlength=10), strict=True)
    assert [(name, int(count)) for name, count, _ in rows] == list(expected)

    assert cli.main(["predict", "gan", "--judge", "gan"]) != 0
    assert "give a run of mnist" in capsys.readouterr().err
