"""A convolutional classifier for MNIST, Fashion-MNIST or any other images in IDX files."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainers import Evaluator, Report, Trainer, WeightHistograms, replica_loss
from trainers.datasets import idx, pictures
from trainers.models.common import Facts, announce, grid, require_positive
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

    def __post_init__(self) -> None:
        require_positive(self, "batch_size", "learning_rate", "decay", "hidden")


def network(config: Config, size: tuple[int, int], classes: int) -> keras.Model:
    """From pixels [batch, height, width], 0 to 255, to logits [batch, classes]."""
    return keras.Sequential(
        [
            keras.Input(size),
            keras.layers.Rescaling(1 / 255),
            keras.layers.Reshape((*size, 1)),
            keras.layers.Conv2D(config.filters[0], 5, padding="same", activation="relu"),
            keras.layers.MaxPooling2D(padding="same"),
            keras.layers.Conv2D(config.filters[1], 5, padding="same", activation="relu"),
            keras.layers.MaxPooling2D(padding="same"),
            keras.layers.Flatten(),
            keras.layers.Dense(config.hidden, activation="relu"),
            keras.layers.Dropout(config.dropout),
            keras.layers.Dense(classes),
        ]
    )


def score(labels: tf.Tensor, logits: tf.Tensor) -> dict[str, tf.Tensor]:
    labels = tf.cast(labels, tf.int64)
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
    correct = tf.cast(tf.argmax(logits, axis=1) == labels, tf.float32)
    return {"loss": tf.reduce_mean(losses), "accuracy": tf.reduce_mean(correct)}


def build(config: Config, /, **options: Any) -> Trainer:
    data = idx.load(config.data)
    announce(data.source)
    size = data.train_images.shape[1:]
    model = network(config, size, len(data.classes))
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

    train = tf.data.Dataset.from_tensor_slices((data.train_images, data.train_labels))
    train = train.shuffle(len(train)).batch(config.batch_size)
    test = tf.data.Dataset.from_tensor_slices((data.test_images, data.test_labels)).batch(250)
    facts = Facts(
        size=size, classes=data.classes, background=float(np.median(data.train_images[:, 0]))
    )
    defaults: dict[str, Any] = {
        "evaluate": Evaluator(eval_step, test),
        "hooks": [WeightHistograms(model), show_mistakes],
    }
    state = {"model": model, "optimizer": optimizer, "facts": facts}
    return Trainer(train_step, train, state, **defaults | options)


def forward(state: Mapping[str, Any], batch: tuple) -> tf.Tensor:
    return state["model"](batch[0])


def restore(run: Trained) -> keras.Model:
    """The run's network, with its trained weights."""
    model = network(run.config, tuple(run.facts["size"]), len(run.facts["classes"]))
    run.restore(model=model)
    return model


def predict(run: Trained, images: tuple[Path, ...], /) -> None:
    """Classifies pictures.

    Args:
        images: Picture files. One is inverted if its border is unlike the training images'.
    """
    if not images:
        raise ValueError("Name one or more picture files to classify.")
    model = restore(run)
    for path in images:
        pixels = 255 * pictures.read(path, tuple(run.facts["size"]))
        border = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
        if abs(np.median(border) - run.facts["background"]) > 127.5:
            pixels = 255 - pixels
        probabilities = tf.nn.softmax(model(pixels[None]))[0].numpy()
        print(f"{path}\t{run.facts['classes'][probabilities.argmax()]}\t{probabilities.max():.3f}")
