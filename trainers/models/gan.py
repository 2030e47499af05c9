"""A convolutional generative adversarial network for small grey images, such as MNIST's."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

from trainers import Arrays, Evaluator, Report, Trainer
from trainers.datasets import idx
from trainers.models import mnist
from trainers.models.common import (
    DataFormat,
    Metadata,
    announce,
    grid,
    require_layout,
    require_positive,
)
from trainers.models.trained import Trained

TARGET = {"steps": 1000}
DOWNLOADS = {"data": "mnist"}


@dataclasses.dataclass(frozen=True)
class Config:
    data: Path | None = None
    """A folder of IDX files. Without it, an embedded sample of Fashion-MNIST is used."""
    batch_size: int = 64
    generator_rate: float = 1e-3
    discriminator_rate: float = 2e-4
    latent: int = 100
    """How many noise values an image is made from."""
    filters: int = 32
    """At half the image's size. Both networks have twice as many at a quarter."""
    hidden: int = 256
    """The width of each network's dense layer."""
    data_format: DataFormat = "channels_last"
    """The layout inside the network. channels_first may be faster on a GPU."""

    def __post_init__(self) -> None:
        require_positive(self, "generator_rate", "discriminator_rate")
        require_positive(self, "batch_size", "latent", "filters", "hidden")


class Reshape(keras.layers.Reshape):
    """Also moves the channels to the front, so that one checkpoint fits both layouts."""

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return tf.transpose(super().call(x), (0, 3, 1, 2))

    def compute_output_spec(self, x: keras.KerasTensor) -> keras.KerasTensor:
        *sides, channels = self.target_shape
        return keras.KerasTensor((None, channels, *sides), x.dtype)


def make_generator(config: Config, size: tuple[int, int]) -> keras.Model:
    """From noise [batch, latent] to images [batch, height, width], -1 to 1."""
    height, width = (math.ceil(side / 4) for side in size)
    layout = {"data_format": config.data_format}
    axis = -1 if "last" in config.data_format else 1
    double = {"kernel_size": 4, "strides": 2, "padding": "same", **layout}
    reshape = keras.layers.Reshape if axis == -1 else Reshape
    return keras.Sequential(
        [
            keras.Input((config.latent,)),
            keras.layers.Dense(config.hidden, use_bias=False),
            keras.layers.BatchNormalization(momentum=0.9),
            keras.layers.ReLU(),
            keras.layers.Dense(height * width * 2 * config.filters, use_bias=False),
            reshape((height, width, 2 * config.filters)),
            keras.layers.BatchNormalization(axis, momentum=0.9),
            keras.layers.ReLU(),
            keras.layers.Conv2DTranspose(config.filters, use_bias=False, **double),
            keras.layers.BatchNormalization(axis, momentum=0.9),
            keras.layers.ReLU(),
            keras.layers.Conv2DTranspose(1, activation="tanh", **double),
            keras.layers.Cropping2D(((0, -size[0] % 4), (0, -size[1] % 4)), **layout),
            keras.layers.Reshape(size),
        ]
    )


def make_discriminator(config: Config, size: tuple[int, int]) -> keras.Model:
    """From images to the logit [batch, 1] of their being real."""
    layout = {"data_format": config.data_format}
    axis = -1 if "last" in config.data_format else 1
    halve = {"kernel_size": 4, "strides": 2, "padding": "same", **layout}
    return keras.Sequential(
        [
            keras.Input(size),
            keras.layers.Reshape((*size, 1) if axis == -1 else (1, *size)),
            keras.layers.Conv2D(config.filters, activation="leaky_relu", **halve),
            keras.layers.Conv2D(2 * config.filters, use_bias=False, **halve),
            keras.layers.BatchNormalization(axis, momentum=0.9),
            keras.layers.LeakyReLU(0.2),
            keras.layers.Flatten(**layout),
            keras.layers.Dense(config.hidden, use_bias=False),
            keras.layers.BatchNormalization(momentum=0.9),
            keras.layers.LeakyReLU(0.2),
            keras.layers.Dense(1),
        ]
    )


def losses(real_logits: tf.Tensor, fake_logits: tf.Tensor) -> dict[str, tf.Tensor]:
    """The generator's is -log D(fake), which keeps its gradient while the fakes are poor."""
    missed, fooled = tf.nn.softplus(-real_logits), tf.nn.softplus(fake_logits)
    return {
        "generator_loss": tf.reduce_mean(tf.nn.softplus(-fake_logits)),
        "discriminator_loss": tf.reduce_mean(missed) + tf.reduce_mean(fooled),
    }


def draw_noise(count: int, latent: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((count, latent), np.float32)


def between(start: np.ndarray, end: np.ndarray, count: int) -> np.ndarray:
    """A walk [count, latent] along a quarter turn. A straight line would shrink the noise."""
    angles = np.linspace(0, np.pi / 2, count, dtype=np.float32)[:, None]
    return np.cos(angles) * start + np.sin(angles) * end


def paint(generator: keras.Model, noise: np.ndarray) -> np.ndarray:
    """The generator's images as uint8."""
    images = [generator(part) for part in np.array_split(noise, math.ceil(len(noise) / 500))]
    return np.rint(127.5 * (np.concatenate(images) + 1)).astype(np.uint8)


def build(config: Config, /, **options: Any) -> Trainer:
    require_layout(config.data_format)
    data = idx.load(config.data)
    announce(data.source)
    size = data.train_images.shape[1:]
    generator, discriminator = make_generator(config, size), make_discriminator(config, size)
    generator_optimizer = keras.optimizers.Adam(config.generator_rate, beta_1=0.5)
    discriminator_optimizer = keras.optimizers.Adam(config.discriminator_rate, beta_1=0.5)

    def contest(pixels: tf.Tensor, training: bool = False) -> dict[str, tf.Tensor]:
        real = tf.cast(pixels, tf.float32) / 127.5 - 1
        fake = generator(trainer.rng.normal([config.batch_size, config.latent]), training=training)
        # Each batch is normalized by itself, which gives away fakes that are all alike.
        return losses(discriminator(real, training=True), discriminator(fake, training=True))

    def train_step(pixels: tf.Tensor) -> dict[str, tf.Tensor]:
        with tf.GradientTape(persistent=True) as tape:
            results = contest(pixels, training=True)
        forging, judging = generator.trainable_weights, discriminator.trainable_weights
        # Both gradients come first, so that neither sees the other network's update.
        to_forge = tape.gradient(results["generator_loss"], forging)
        to_judge = tape.gradient(results["discriminator_loss"], judging)
        generator_optimizer.apply(to_forge, forging)
        discriminator_optimizer.apply(to_judge, judging)
        return results

    fixed = draw_noise(64, config.latent)

    def show_samples(report: Report) -> None:
        report.writer.image("samples", grid(paint(generator, fixed)))
        report.writer.image("walk", grid(paint(generator, between(fixed[0], fixed[1], 10)), 10))

    train = Arrays(data.train_images, config.batch_size)
    test = Arrays(data.test_images, 250, shuffle=False)
    defaults: dict[str, Any] = {
        "evaluate": Evaluator(contest, test),
        "hooks": [show_samples],
        "evaluate_every": 500,
        "save_every": 500,
    }
    state = {
        "generator": generator,
        "discriminator": discriminator,
        "generator_optimizer": generator_optimizer,
        "discriminator_optimizer": discriminator_optimizer,
        "facts": Metadata(size=size),
    }
    trainer = Trainer(train_step, train, state, **defaults | options)
    return trainer


def forward(state: Mapping[str, Any], pixels: tf.Tensor) -> tf.Tensor:
    generator = state["generator"]
    shape = [tf.shape(pixels)[0], generator.input_shape[1]]
    return state["discriminator"](generator(tf.random.stateless_normal(shape, seed=[0, 0])))


def predict(
    run: Trained,
    /,
    *,
    out: Path = Path("samples.png"),
    count: int = 64,
    seed: int = 0,
    walk: bool = False,
    judge: str | None = None,
) -> None:
    """Draws samples into one picture.

    Args:
        out: The picture file to write.
        count: How many samples.
        seed: Another seed gives other samples.
        walk: Interpolate between two latent points.
        judge: A run of `mnist`. Prints how many samples it puts in each class, and how surely.
    """
    if count < 1 or seed < 0:
        raise ValueError(f"--count is {count} and --seed {seed}; they start from 1 and from 0.")
    size = tuple(run.metadata["size"])
    generator = run.restore("generator", make_generator(run.config, size))
    noise = draw_noise(2 if walk else count, run.config.latent, seed)
    images = paint(generator, between(noise[0], noise[1], count) if walk else noise)
    if judge is not None:
        _print_classes(Trained(judge), images)
    Image.fromarray(grid(images)).save(out)
    print(f"Wrote {count} samples to {out}.")


def _print_classes(judge: Trained, images: np.ndarray) -> None:
    size = images.shape[1:]
    if judge.name != "mnist" or tuple(judge.metadata["size"]) != size:
        raise ValueError(f"{judge.folder} cannot judge; give a run of mnist on images of {size}.")
    logits = mnist.restore(judge).predict(images, batch_size=250, verbose=0)
    probabilities = tf.nn.softmax(logits).numpy()
    print("class\tsamples\tconfidence")
    for label, name in enumerate(judge.metadata["classes"]):
        sureness = probabilities[probabilities.argmax(axis=1) == label, label]
        print(name, len(sureness), f"{sureness.mean():.3f}" if len(sureness) else "-", sep="\t")
