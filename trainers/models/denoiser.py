"""A small U-Net that learns to denoise from noisy images alone, by Noise2Self."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainers import Arrays, Evaluator, Report, Trainer
from trainers.datasets import idx, pictures
from trainers.models.common import DataFormat, announce, grid, require_layout, require_positive
from trainers.models.trained import Trained

TARGET = {"steps": 500}
DOWNLOADS = {"data": "mnist"}

SPACING = 3
"""A step hides one pixel in each square of this side, so no hidden pixel touches another."""


@dataclasses.dataclass(frozen=True)
class Config:
    data: Path | None = None
    """A folder of IDX files. Without it, an embedded sample of Fashion-MNIST is used."""
    noise: float = 0.4
    """The deviation of the Gaussian noise that is added, once, to pixels from 0 to 1."""
    filters: int = 16
    """At full size. They double at each of the two halvings."""
    refinements: int = 2
    """How many convolutions follow the U."""
    batch_size: int = 32
    learning_rate: float = 0.003
    """At first. It is a half of that after 500 steps, a third after 1000, and so on."""
    data_format: DataFormat = "channels_last"
    """The layout inside the network. channels_first may be faster on a GPU."""

    def __post_init__(self) -> None:
        require_positive(self, "noise", "filters", "refinements", "batch_size", "learning_rate")


def noisy_identity(shape: tuple[int, ...], dtype: Any = None) -> tf.Tensor:
    """A kernel that almost passes its input on, so that a new layer starts by doing no harm."""
    height, width, inputs, outputs = shape
    identity = np.zeros(shape, np.float32)
    identity[height // 2, width // 2] = np.eye(inputs, outputs)
    return keras.initializers.RandomNormal(stddev=0.01)(shape, dtype) + identity


def network(config: Config) -> keras.Model:
    """From images of one channel, whose sides are multiples of 4, to the same."""
    layout = {"data_format": config.data_format}

    def convolve(x: Any, filters: int, **options: Any) -> Any:
        return keras.layers.Conv2D(
            filters, 3, padding="same", activation="relu", **layout | options
        )(x)

    noisy = keras.Input((None, None, 1) if "last" in config.data_format else (1, None, None))
    full = convolve(noisy, config.filters)
    half = convolve(full, 2 * config.filters, strides=2)
    x = convolve(convolve(half, 4 * config.filters, strides=2), 4 * config.filters)
    for skipped, filters in (half, 2 * config.filters), (full, config.filters):
        x = keras.layers.Conv2DTranspose(filters, 2, strides=2, **layout)(x)
        x = convolve(x + skipped, filters)
    for _ in range(config.refinements):
        x = convolve(x, config.filters, kernel_initializer=noisy_identity)
    return keras.Model(noisy, keras.layers.Conv2D(1, 1, **layout)(x))


def denoise(model: keras.Model, images: tf.Tensor) -> tf.Tensor:
    """Applies the network to images [batch, height, width] of any size."""
    height, width = images.shape[1:]
    padded = tf.pad(images, [(0, 0), (0, -height % 4), (0, -width % 4)])
    channel = 1 if getattr(model, "input_shape", (None, None))[1] else 3
    return tf.squeeze(model(tf.expand_dims(padded, channel)), channel)[:, :height, :width]


def hide(images: tf.Tensor, phase: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Replaces a lattice of pixels by the mean of their neighbours. Also returns its mask."""
    rows, columns = (tf.range(side, dtype=tf.int64) % SPACING for side in images.shape[1:])
    mask = rows[:, None] * SPACING + columns == phase % SPACING**2
    ring = tf.constant([[1.0, 2, 1], [2, 0, 2], [1, 2, 1]])[..., None, None] / 12
    neighbours = tf.nn.conv2d(images[..., None], ring, 1, "SAME")[..., 0]
    return tf.where(mask, neighbours, images), tf.cast(mask, tf.float32)


def blind_loss(model: keras.Model, noisy: tf.Tensor, phase: tf.Tensor) -> tf.Tensor:
    """The error at hidden pixels. Their noise cannot be guessed, so only their signal is learnt.

    On average it is the error against the clean image plus the variance of the noise.
    """
    blinded, mask = hide(noisy, phase)
    errors = tf.reduce_mean(tf.square(denoise(model, blinded) - noisy), axis=0)
    return tf.math.divide_no_nan(tf.reduce_sum(mask * errors), tf.reduce_sum(mask))


def psnr(images: tf.Tensor, clean: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(tf.image.psnr(images[..., None], clean[..., None], max_val=1))


def add_noise(clean: np.ndarray, deviation: float, seed: int = 0) -> np.ndarray:
    return clean + deviation * np.random.default_rng(seed).standard_normal(clean.shape, np.float32)


def build(config: Config, /, **options: Any) -> Trainer:
    require_layout(config.data_format)
    data = idx.load(config.data)
    announce(f"{data.source}, with noise {config.noise}")
    # Training sees one noisy copy of each image, and never the image itself.
    train_noisy = add_noise(data.train_images / np.float32(255), config.noise)
    test_clean = data.test_images / np.float32(255)
    test_noisy = add_noise(test_clean, config.noise, seed=1)
    model = network(config)
    rate = keras.optimizers.schedules.InverseTimeDecay(config.learning_rate, 500, 1)
    optimizer = keras.optimizers.Adam(rate)

    def train_step(noisy: tf.Tensor) -> dict[str, tf.Tensor]:
        with tf.GradientTape() as tape:
            loss = blind_loss(model, noisy, phase=trainer.step_tensor)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return {"loss": loss}

    def eval_step(batch: tuple) -> dict[str, tf.Tensor]:
        noisy, clean = batch
        before, after = psnr(noisy, clean), psnr(denoise(model, noisy), clean)
        return {"psnr": after, "input_psnr": before, "gain": after - before}

    def show_images(report: Report) -> None:
        if report.eval is not None:
            noisy, clean = test_noisy[:16], test_clean[:16]
            shown = {"noisy": noisy, "denoised": denoise(model, noisy), "clean": clean}
            for name, images in shown.items():
                report.eval_writer.image(name, grid(images))

    train = Arrays(train_noisy, config.batch_size)
    test = Arrays((test_noisy, test_clean), 100, shuffle=False)
    defaults: dict[str, Any] = {"evaluate": Evaluator(eval_step, test), "hooks": [show_images]}
    state = {"model": model, "optimizer": optimizer}
    trainer = Trainer(train_step, train, state, **defaults | options)
    return trainer


def forward(state: Mapping[str, Any], noisy: tf.Tensor) -> tf.Tensor:
    return denoise(state["model"], noisy)


def predict(
    run: Trained, image: Path, /, *, out: Path = Path("denoised.png"), noise: float = 0.0
) -> None:
    """Denoises a picture of any size, in grey.

    Args:
        image: The picture file.
        out: The picture file to write.
        noise: Take the picture as clean: add this much noise, and print the PSNR before and after.
    """
    if not noise >= 0:
        raise ValueError(f"--noise is {noise}; give a deviation, 0 or more.")
    given = pictures.read(image)[None]
    model = run.restore("model", network(run.config))
    noisy = add_noise(given, noise)
    denoised = np.clip(denoise(model, noisy), 0, 1)
    if noise:
        print(f"input_psnr\t{psnr(noisy, given):.2f}\npsnr\t{psnr(denoised, given):.2f}")
    pictures.write(out, denoised[0], made_from=[image])
