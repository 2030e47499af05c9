"""A sigmoid autoencoder, trained on one fixed batch by gradient descent, L-BFGS or K-FAC."""

import dataclasses
import itertools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf

from trainers import Arrays, Evaluator, Report, Trainer
from trainers.datasets import drawings, idx, pictures
from trainers.models.common import Metadata, announce, grid, require_positive
from trainers.models.curvature import KFAC, LBFGS, Tensors, line_search
from trainers.models.trained import Trained

TARGET = {"steps": 100}
DOWNLOADS = {"data": "mnist"}


@dataclasses.dataclass(frozen=True)
class Config:
    data: Path | None = None
    """A folder of IDX files. Without it, an embedded sample of Fashion-MNIST is used."""
    method: Literal["descent", "lbfgs", "kfac"] = "lbfgs"
    """What gives the direction. All three share one line search, so there is no rate to tune."""
    history: int = 10
    """How many moves L-BFGS remembers."""
    damping: float = 0.01
    """What K-FAC adds to the curvature. More makes it more like descent."""
    widths: tuple[int, ...] = (64, 16)
    """The encoder's layers, which the decoder mirrors."""
    examples: int = 2000
    """The size of the batch. L-BFGS needs the same one at every step."""

    def __post_init__(self) -> None:
        require_positive(self, "history", "damping", "examples", "widths")


def make_weights(config: Config, pixels: int) -> list[tf.Variable]:
    """A matrix for each layer, whose last row is the bias."""
    widths = [pixels, *config.widths, *config.widths[-2::-1], pixels]
    kernels = (keras.initializers.GlorotUniform()(shape) for shape in itertools.pairwise(widths))
    # A sigmoid's slope is a quarter of the one that Glorot's scale assumes.
    return [tf.Variable(tf.pad(4 * kernel, [(0, 1), (0, 0)])) for kernel in kernels]


def run_layers(weights: Tensors, images: tf.Tensor) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
    """Each layer's centred inputs and its logits, for flat images [batch, pixels] from 0 to 1."""
    inputs: list[tf.Tensor] = []
    logits: list[tf.Tensor] = []
    for matrix in weights:
        values = tf.sigmoid(logits[-1]) if logits else images
        inputs.append(tf.pad(values - 0.5, [(0, 0), (0, 1)], constant_values=1))
        logits.append(inputs[-1] @ matrix)
    return inputs, logits


def reconstruct(weights: Tensors, images: tf.Tensor) -> tf.Tensor:
    return tf.sigmoid(run_layers(weights, images)[1][-1])


def cross_entropy(images: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """In nats an image."""
    return tf.reduce_mean(tf.reduce_sum(tf.nn.softplus(logits) - images * logits, axis=1))


def build(config: Config, /, **options: Any) -> Trainer:
    data = idx.load(config.data)
    size = data.train_images.shape[1:]
    train, test = (
        images.reshape(len(images), -1) / np.float32(255)
        for images in (data.train_images[: config.examples], data.test_images)
    )
    announce(f"{data.source}; the batch is the first {len(train):,}")
    weights = make_weights(config, math.prod(size))
    # Start from the mean image, or the first long steps saturate the code in order to draw it.
    mean = np.clip(train.mean(axis=0), 0.01, 0.99)
    weights[-1][-1].assign(np.log(mean / (1 - mean)))
    metadata = Metadata(size=size, framing=list(drawings.measure(data.train_images)))
    state: dict[str, Any] = {"weights": weights, "facts": metadata}
    if config.method == "lbfgs":
        state["method"] = LBFGS(weights, config.history)
    elif config.method == "kfac":
        state["method"] = KFAC(weights, config.damping)
    method = state.get("method")

    def train_step(images: tf.Tensor) -> dict[str, tf.Tensor]:
        def loss_at(moved: Tensors) -> tf.Tensor:
            return cross_entropy(images, run_layers(moved, images)[1][-1])

        with tf.GradientTape(persistent=True) as tape:
            inputs, logits = run_layers(weights, images)
            loss = cross_entropy(images, logits[-1])
        gradients = tape.gradient(loss, weights)
        if isinstance(method, KFAC):
            chances = tf.sigmoid(logits[-1])
            drawn = tf.cast(trainer.rng.uniform(tf.shape(chances)) < chances, tf.float32)
            method.observe(inputs, tape.gradient(logits[-1], logits, chances - drawn))
        directions = method.directions(weights, gradients) if method else [-g for g in gradients]
        rate = line_search(loss_at, weights, loss, gradients, directions)
        for matrix, direction in zip(weights, directions, strict=True):
            matrix.assign_add(rate * direction)
        return {"loss": loss, "rate": rate}

    def eval_step(images: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"loss": cross_entropy(images, run_layers(weights, images)[1][-1])}

    def show_reconstructions(report: Report) -> None:
        if report.eval is not None:
            both = np.concatenate([test[:10], reconstruct(weights, test[:10])]).reshape(-1, *size)
            report.eval_writer.image("reconstructions", grid(both, columns=len(both) // 2))

    defaults: dict[str, Any] = {
        "evaluate": Evaluator(eval_step, Arrays(test, 1000, shuffle=False)),
        "hooks": [show_reconstructions],
        "log_every": 5,
        "evaluate_every": 25,
    }
    batches = tf.data.Dataset.from_tensors(train).repeat()
    trainer = Trainer(train_step, batches, state, **defaults | options)
    return trainer


def forward(state: Mapping[str, Any], images: tf.Tensor) -> tf.Tensor:
    return reconstruct(state["weights"], images)


def predict(
    run: Trained, images: tuple[Path, ...], /, *, out: Path = Path("reconstructed.png")
) -> None:
    """Prints the code of each picture, and draws the pictures above their reconstructions.

    Args:
        images: Picture files. Each is cropped, centred and shaded as the training images were.
        out: The picture file to write.
    """
    size = tuple(run.metadata["size"])
    given = run.read_images(images).reshape(len(images), -1) / np.float32(255)
    weights = run.restore("weights", make_weights(run.config, math.prod(size)))
    codes = reconstruct(weights[: len(run.config.widths)], given).numpy()
    for path, code in zip(images, codes, strict=True):
        print(path, *(f"{value:.3f}" for value in code), sep="\t")
    both = np.concatenate([given, reconstruct(weights, given)]).reshape(-1, *size)
    pictures.write(out, grid(both, len(images)), made_from=images)
