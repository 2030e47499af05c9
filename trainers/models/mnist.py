"""A convolutional classifier for MNIST, Fashion-MNIST or any other images in IDX files."""

import dataclasses
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainers import Arrays, Evaluator, Report, Trainer, WeightHistograms, replica_loss
from trainers.datasets import drawings, idx
from trainers.models.common import (
    DataFormat,
    Metadata,
    announce,
    grid,
    require_fraction,
    require_layout,
    require_positive,
    score,
)
from trainers.models.trained import Trained

TARGET = {"epochs": 5}
DOWNLOADS = {"data": "mnist"}
DISTRIBUTED = True


@dataclasses.dataclass(frozen=True)
class Config:
    data: Path | None = None
    """A folder of IDX files. Without it, an embedded sample of Fashion-MNIST is used."""
    batch_size: int = 100
    learning_rate: float = 0.04
    decay: float = 0.8
    """What the learning rate is multiplied by over each 600 steps."""
    momentum: float = 0.9
    filters: tuple[int, int] = (32, 64)
    hidden: int = 1024
    dropout: float = 0.4
    data_format: DataFormat = "channels_last"
    """The layout inside the network. channels_first may be faster on a GPU."""

    def __post_init__(self) -> None:
        require_positive(self, "batch_size", "learning_rate", "decay", "filters", "hidden")
        require_fraction(self, "momentum", "dropout")


class MaxPooling2D(keras.layers.MaxPooling2D):
    """Pools values from 0 up. XLA has no deterministic gradient for TensorFlow's own pooling.

    It has the name of the layer that it stands in for, so one checkpoint fits both.
    """

    def call(self, x: tf.Tensor) -> tf.Tensor:
        for axis in (1, 2) if self.data_format == "channels_last" else (2, 3):
            x = tf.pad(x, [(0, x.shape[axis] % 2 if each == axis else 0) for each in range(4)])
            pairs = [-1, *x.shape[1:axis], x.shape[axis] // 2, 2, *x.shape[axis + 1 :]]
            x = tf.reduce_max(tf.reshape(x, pairs), axis + 1)
        return x


def network(config: Config, size: tuple[int, int], classes: int, xla: bool = False) -> keras.Model:
    """From pixels [batch, height, width], 0 to 255, to logits [batch, classes]."""
    layout = {"data_format": config.data_format}

    def convolve_and_pool(filters: int) -> list[keras.Layer]:
        convolve = keras.layers.Conv2D(filters, 5, padding="same", activation="relu", **layout)
        pool = MaxPooling2D if xla else keras.layers.MaxPooling2D
        return [convolve, pool(padding="same", **layout)]

    return keras.Sequential(
        [
            keras.Input(size),
            keras.layers.Rescaling(1 / 255),
            keras.layers.Reshape((*size, 1) if "last" in config.data_format else (1, *size)),
            *convolve_and_pool(config.filters[0]),
            *convolve_and_pool(config.filters[1]),
            keras.layers.Flatten(**layout),
            keras.layers.Dense(config.hidden, activation="relu"),
            keras.layers.Dropout(config.dropout),
            keras.layers.Dense(classes),
        ]
    )


def build(config: Config, /, **options: Any) -> Trainer:
    require_layout(config.data_format)
    data = idx.load(config.data)
    announce(data.source)
    size = data.train_images.shape[1:]
    model = network(config, size, len(data.classes), xla=options.get("mode") == "xla")
    rate = keras.optimizers.schedules.ExponentialDecay(config.learning_rate, 600, config.decay)
    optimizer = keras.optimizers.SGD(rate, config.momentum, nesterov=True)

    def train_step(batch: tuple) -> dict[str, tf.Tensor]:
        images, labels = batch
        with tf.GradientTape() as tape:
            results = score(labels, model(images, training=True))
            loss = replica_loss(results["loss"])
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return results

    def eval_step(batch: tuple) -> dict[str, tf.Tensor]:
        images, labels = batch
        return score(labels, model(images))

    def show_mistakes(report: Report) -> None:
        if report.eval is not None:
            images, labels = data.test_images[:1000], data.test_labels[:1000]
            if len(wrong := images[np.argmax(model(images), axis=1) != labels]):
                report.eval_writer.image("misclassified", grid(wrong[:32], columns=8))

    train = Arrays((data.train_images, data.train_labels), config.batch_size)
    test = Arrays((data.test_images, data.test_labels), 250, shuffle=False)
    framing = list(drawings.measure(data.train_images))
    metadata = Metadata(size=size, classes=data.classes, framing=framing)
    defaults: dict[str, Any] = {
        "evaluate": Evaluator(eval_step, test),
        "hooks": [WeightHistograms(model), show_mistakes],
    }
    state = {"model": model, "optimizer": optimizer, "facts": metadata}
    return Trainer(train_step, train, state, **defaults | options)


def restore(run: Trained) -> keras.Model:
    """The run's network, with its trained weights."""
    model = network(run.config, tuple(run.metadata["size"]), len(run.metadata["classes"]))
    return run.restore("model", model)


def predict(run: Trained, images: tuple[Path, ...], /) -> None:
    """Classifies pictures.

    Args:
        images: Picture files. Each is cropped, centred and shaded as the training images were.
    """
    pixels = run.read_images(images)
    probabilities = tf.nn.softmax(restore(run)(pixels)).numpy()
    for path, chances in zip(images, probabilities, strict=True):
        print(f"{path}\t{run.metadata['classes'][chances.argmax()]}\t{chances.max():.3f}")
