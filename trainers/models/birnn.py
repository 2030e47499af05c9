"""A bidirectional LSTM or GRU that classifies sequences of varying length: images, line by line."""

import dataclasses
from pathlib import Path
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf

from trainers import Arrays, Evaluator, Report, Trainer
from trainers.datasets import drawings, idx
from trainers.models.common import Metadata, announce, require_positive, score, use_cudnn
from trainers.models.trained import Trained

TARGET = {"epochs": 5}
DOWNLOADS = {"data": "mnist"}

SHOWN = 1000
"""How many test images the PR curves and the projector get."""


@dataclasses.dataclass(frozen=True)
class Config:
    data: Path | None = None
    """A folder of IDX files. Without it, an embedded sample of Fashion-MNIST is used."""
    lines: Literal["rows", "columns"] = "rows"
    """What is read at each time step. Blank ones at either end are left out."""
    cell: Literal["lstm", "gru"] = "lstm"
    layers: int = 1
    hidden: int = 64
    """The width of each direction."""
    merge: Literal["concat", "sum", "mul", "ave"] = "concat"
    """How a layer joins its two directions."""
    batch_size: int = 100
    learning_rate: float = 0.01
    decay: float = 0.6
    """What the learning rate is multiplied by over each 600 steps."""

    def __post_init__(self) -> None:
        require_positive(self, "layers", "hidden", "batch_size", "learning_rate", "decay")


class Classifier(keras.Model):
    """From sequences [batch, time, width], padded at the end, and their lengths, to logits."""

    def __init__(
        self, config: Config, width: int, classes: int, cudnn: bool | str = "auto"
    ) -> None:
        super().__init__()
        cell = {"lstm": keras.layers.LSTM, "gru": keras.layers.GRU}[config.cell]
        self.stack = [
            keras.layers.Bidirectional(cell(config.hidden, return_sequences=inner), config.merge)
            for inner in [True] * (config.layers - 1) + [False]
        ]
        for layer in self.stack:  # Or Keras warns that they ignore the mask, which they do not.
            for part in (layer, layer.forward_layer, layer.backward_layer):
                part.supports_masking = True
            # Set on the copies that Bidirectional makes, which lose it in older versions of Keras.
            layer.forward_layer.use_cudnn = layer.backward_layer.use_cudnn = cudnn
        self.head = keras.layers.Dense(classes)
        self(tf.zeros([1, 1, width]), tf.ones([1], tf.int32))  # Makes the weights.

    def embed(self, sequences: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        """The top layer's last states, merged. Padding reaches neither direction."""
        mask = tf.sequence_mask(lengths, tf.shape(sequences)[1])
        values = tf.cast(sequences, tf.float32) / 255
        for layer in self.stack:
            values = layer(values, mask=mask)
        return values

    def call(self, sequences: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        return self.head(self.embed(sequences, lengths))


def as_sequences(images: np.ndarray, lines: str) -> tuple[np.ndarray, np.ndarray]:
    """Each image from its first line with ink to its last, padded with zeros, and the lengths."""
    images = images if lines == "rows" else images.swapaxes(1, 2)
    inked = images.max(axis=2) > 0
    starts, ends = inked.argmax(axis=1), inked.shape[1] - inked[:, ::-1].argmax(axis=1)
    lengths = (ends - starts).astype(np.int32)
    sequences = np.zeros((len(images), lengths.max(), images.shape[2]), images.dtype)
    for sequence, image, start, end in zip(sequences, images, starts, ends, strict=True):
        sequence[: end - start] = image[start:end]
    return sequences, lengths


def build(config: Config, /, **options: Any) -> Trainer:
    data = idx.load(config.data)
    announce(f"{data.source}, read by {config.lines}")
    train = (*as_sequences(data.train_images, config.lines), data.train_labels)
    test = (*as_sequences(data.test_images, config.lines), data.test_labels)
    width = train[0].shape[2]
    model = Classifier(config, width, len(data.classes), use_cudnn(options))
    rate = keras.optimizers.schedules.ExponentialDecay(config.learning_rate, 600, config.decay)
    optimizer = keras.optimizers.Adam(rate, global_clipnorm=1.0)

    def eval_step(batch: tuple) -> dict[str, tf.Tensor]:
        sequences, lengths, labels = batch
        return score(labels, model(sequences, lengths))

    def train_step(batch: tuple) -> dict[str, tf.Tensor]:
        with tf.GradientTape() as tape:
            results = eval_step(batch)
        weights = model.trainable_weights
        optimizer.apply(tape.gradient(results["loss"], weights), weights)
        return results

    def show_classes(report: Report) -> None:
        if report.eval is None:
            return
        sequences, lengths, labels = (part[:SHOWN] for part in test)
        embeddings = model.embed(sequences, lengths)
        probabilities = tf.nn.softmax(model.head(embeddings))
        for label, name in enumerate(data.classes):
            report.eval_writer.pr_curve(name, labels == label, probabilities[:, label], "pr")
        names = np.array(data.classes)[labels]
        report.eval_writer.embedding("sequences", embeddings, names, data.test_images[:SHOWN])

    defaults: dict[str, Any] = {
        "evaluate": Evaluator(eval_step, Arrays(test, 250, shuffle=False)),
        "hooks": [show_classes],
    }
    size, framing = data.train_images.shape[1:], list(drawings.measure(data.train_images))
    metadata = Metadata(size=size, width=width, classes=data.classes, framing=framing)
    state = {"model": model, "optimizer": optimizer, "facts": metadata}
    return Trainer(train_step, Arrays(train, config.batch_size), state, **defaults | options)


def predict(run: Trained, images: tuple[Path, ...], /, *, embed: bool = False) -> None:
    """Classifies pictures.

    Args:
        images: Picture files. Each is cropped, centred and shaded as the training images were.
        embed: Print each picture's embedding instead.
    """
    pixels, classes = run.read_images(images), run.metadata["classes"]
    model = run.restore("model", Classifier(run.config, run.metadata["width"], len(classes)))
    embeddings = model.embed(*as_sequences(pixels, run.config.lines)).numpy()
    probabilities = tf.nn.softmax(model.head(embeddings)).numpy()
    for path, embedding, chances in zip(images, embeddings, probabilities, strict=True):
        if embed:
            print(path, *(f"{value:.6g}" for value in embedding), sep="\t")
        else:
            print(f"{path}\t{classes[chances.argmax()]}\t{chances.max():.3f}")
