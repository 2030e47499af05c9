"""A character LSTM that reads a colour's name and guesses its red, green and blue."""

import dataclasses
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import rich.console
import tensorflow as tf

from trainers import Evaluator, Report, Trainer
from trainers.datasets import colors
from trainers.models.common import announce, grid, require_fraction, require_positive, use_cudnn
from trainers.models.trained import Trained

TARGET = {"steps": 300}
DOWNLOADS = {"data": "colors"}


@dataclasses.dataclass(frozen=True)
class Config:
    data: Path | None = None
    """A folder with train.csv and test.csv, or one table. Without it, CSS's colours are used."""
    batch_size: int = 64
    learning_rate: float = 0.005
    """At first. It halves every 150 steps."""
    units: tuple[int, ...] = (256, 128)
    """The width of each LSTM."""
    dropout: float = 0.3

    def __post_init__(self) -> None:
        require_positive(self, "batch_size", "learning_rate", "units")
        require_fraction(self, "dropout")


def network(config: Config, cudnn: bool | str = "auto") -> keras.Model:
    """From bytes [batch, length], padded with 0, to colours [batch, 3] from 0 to 1."""
    names = keras.Input((None,), dtype="int32")
    x = keras.layers.Embedding(256, 32)(names)
    for units in config.units:
        x = keras.layers.LSTM(units, return_sequences=True, use_cudnn=cudnn)(x)
        x = keras.layers.Dropout(config.dropout)(x)
    # The output at each name's last byte has seen no padding, so the LSTMs need no mask.
    last = keras.ops.count_nonzero(names, axis=1) - 1
    x = keras.ops.take_along_axis(x, last[:, None, None], axis=1)[:, 0]
    return keras.Model(names, keras.layers.Dense(3, activation="sigmoid")(x))


def spell(names: Sequence[str]) -> tf.RaggedTensor:
    """Names as UTF-8 bytes, so that any name can be read without a vocabulary."""
    return tf.ragged.constant([list(name.encode(errors="replace")) for name in names], tf.int32)


def batches(names: Sequence[str], rgb: np.ndarray, size: int, shuffle: bool) -> tf.data.Dataset:
    """Each batch is padded only to its own longest name, which saves a quarter of the work."""
    examples = tf.data.Dataset.from_tensor_slices((spell(names), np.float32(rgb / 255)))
    examples = examples.shuffle(len(names)) if shuffle else examples
    return examples.batch(size).map(lambda spelled, color: (spelled.to_tensor(), color))


def build(config: Config, /, **options: Any) -> Trainer:
    data = colors.load(config.data)
    announce(data.source)
    model = network(config, use_cudnn(options))
    rate = keras.optimizers.schedules.ExponentialDecay(config.learning_rate, 150, 0.5)
    optimizer = keras.optimizers.Adam(rate, global_clipnorm=1.0)
    mean_color = np.float32(data.train_rgb.mean(axis=0) / 255)

    def train_step(batch: tuple) -> dict[str, tf.Tensor]:
        names, rgb = batch
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(names, training=True) - rgb))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return {"loss": loss}

    def eval_step(batch: tuple) -> dict[str, tf.Tensor]:
        names, rgb = batch
        return {
            "loss": tf.reduce_mean(tf.square(model(names) - rgb)),
            "mean_color_loss": tf.reduce_mean(tf.square(mean_color - rgb)),  # The loss to beat.
        }

    def show_swatches(report: Report) -> None:
        """Each swatch has the true colour on its left, and the guess on its right."""
        if report.eval is not None:
            guesses = model(spell(data.test_names[:32]).to_tensor())
            pairs = np.stack([data.test_rgb[:32] / 255, guesses], axis=1)  # [name, 2, 3]
            swatches = pairs[:, None].repeat(32, axis=1).repeat(24, axis=2)
            framed = np.pad(swatches, [(0, 0), (3, 3), (3, 3), (0, 0)])
            report.eval_writer.image("swatches", grid(framed, columns=8))

    train = batches(data.train_names, data.train_rgb, config.batch_size, shuffle=True)
    test = batches(data.test_names, data.test_rgb, 256, shuffle=False)
    defaults: dict[str, Any] = {
        "evaluate": Evaluator(eval_step, test),
        "hooks": [show_swatches],
        "log_every": 50,
        "evaluate_every": 50,  # An epoch is only a few steps.
        "save_every": 100,
    }
    return Trainer(
        train_step, train, {"model": model, "optimizer": optimizer}, **defaults | options
    )


def predict(run: Trained, names: tuple[str, ...] = (), /) -> None:
    """Prints the colour of each name, with a swatch if the output is a terminal.

    Args:
        names: Quote those of several words. Given none, it asks, or reads them from a pipe.
    """
    if not all(map(colors.normalize, names)):
        raise ValueError("One of the names is empty; give each at least one letter.")
    model = run.restore("model", network(run.config))
    console = rich.console.Console()
    for name in map(colors.normalize, names or ask()):
        rgb = np.rint(255 * model(spell([name]).to_tensor())[0]).astype(np.uint8)
        code = f"#{rgb.tobytes().hex()}"
        print(name, code, sep="\t", end="\t" if console.is_terminal else "\n", flush=True)
        if console.is_terminal:
            console.print(" " * 12, style=f"on {code}")


def ask() -> Iterator[str]:
    """Names from standard input, one a line. At a terminal, an empty line ends them."""
    if not sys.stdin.isatty():
        yield from filter(str.strip, sys.stdin)
        return
    while True:
        print("Name a colour, or press Enter to end: ", end="", file=sys.stderr, flush=True)
        if not (name := sys.stdin.readline().strip()):
            return
        yield name
