"""Recovers sparse signals from few measurements, by ISTA's iterations unrolled and trained."""

import dataclasses
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainers import Report, Trainer
from trainers.models.common import Metadata, announce, require_positive
from trainers.models.figures import plot
from trainers.models.trained import Trained

TARGET = {"epochs": 8}

SAMPLE_RATE = 8000


@dataclasses.dataclass(frozen=True)
class Config:
    length: int = 61
    """Of a signal. As audio, its entries are tones over five octaves: 61 makes them semitones."""
    nonzeros: int = 5
    measurements: int = 30
    noise: float = 0.01
    """The deviation of a measurement's error."""
    depth: int = 8
    """The number of iterations."""
    batch_size: int = 128
    learning_rate: float = 0.005
    """At first. It is a half of that after 500 steps, a third after 1000, and so on."""

    def __post_init__(self) -> None:
        require_positive(self, "nonzeros", "measurements", "depth", "batch_size", "learning_rate")
        if self.nonzeros > self.length:
            raise ValueError(f"--nonzeros is {self.nonzeros}; give at most --length {self.length}.")


def draw(config: Config, matrix: np.ndarray, count: int, seed: int) -> tuple[np.ndarray, ...]:
    """Noisy measurements [count, measurements], and the signals [count, length] behind them."""
    rng = np.random.default_rng(seed)
    present = rng.random((count, config.length)).argsort(axis=1) < config.nonzeros
    signals = present * rng.standard_normal(present.shape, np.float32)
    errors = config.noise * rng.standard_normal((count, config.measurements), np.float32)
    return signals @ matrix + errors, signals


class Lista(tf.Module):
    """Until it is trained, exactly ISTA for the lasso with that penalty."""

    def __init__(self, matrix: np.ndarray, depth: int, penalty: float) -> None:
        super().__init__()
        rate = 1 / np.linalg.norm(matrix, 2) ** 2
        self.encoder = tf.Variable(rate * matrix.T, dtype=tf.float32)
        self.mixer = tf.Variable(np.eye(len(matrix)) - rate * matrix @ matrix.T, dtype=tf.float32)
        # Each layer shrinks by a sum of soft thresholds, of which only the first counts at first.
        knots = np.tile(rate * penalty * np.array([1, 4, 16]), (depth, 1))
        self.log_knots = tf.Variable(np.log(knots), dtype=tf.float32)
        self.slopes = tf.Variable(np.tile([1, 0, 0], (depth, 1)), dtype=tf.float32)
        self.depth = depth

    def shrink(self, values: tf.Tensor, layer: int) -> tf.Tensor:
        # [knots, batch, length]
        excess = tf.nn.relu(tf.abs(values) - tf.exp(self.log_knots[layer, :, None, None]))
        return tf.sign(values) * tf.reduce_sum(self.slopes[layer, :, None, None] * excess, axis=0)

    def __call__(self, measured: tf.Tensor) -> tf.Tensor:
        drive = tf.matmul(measured, self.encoder)
        estimate = self.shrink(drive, 0)
        for layer in range(1, self.depth):
            estimate = self.shrink(drive + estimate @ self.mixer, layer)
        return estimate


def error_db(estimates: tf.Tensor, signals: tf.Tensor) -> tf.Tensor:
    """The energy of the error over that of the signals, in decibels."""
    ratio = tf.reduce_sum(tf.square(estimates - signals)) / tf.reduce_sum(tf.square(signals))
    return 10 / np.log(10) * tf.math.log(ratio)


def best_penalty(config: Config, matrix: np.ndarray) -> float:
    """The one with which ISTA does best at this depth, so that it is a fair rival."""
    measured, signals = draw(config, matrix, 500, seed=1)
    return min(
        np.geomspace(0.02, 1, 10).tolist(),
        key=lambda penalty: error_db(Lista(matrix, config.depth, penalty)(measured), signals),
    )


def chord(signal: np.ndarray) -> np.ndarray:
    """A second of sound, in which each entry is the strength of one tone."""
    seconds = np.arange(SAMPLE_RATE) / SAMPLE_RATE
    tones = np.sin(2 * np.pi * seconds[:, None] * np.geomspace(110, 3520, len(signal)))
    sound = np.exp(-3 * seconds) * (tones @ signal)
    return sound / max(1, np.abs(sound).max())


def build(config: Config, /, **options: Any) -> Trainer:
    announce(
        f"generated signals with {config.nonzeros} of {config.length} entries set, "
        f"seen through {config.measurements} measurements"
    )
    shape = config.length, config.measurements
    matrix = np.random.default_rng(0).standard_normal(shape, np.float32)
    matrix /= np.linalg.norm(matrix, axis=1, keepdims=True)
    metadata = Metadata(matrix=matrix, penalty=best_penalty(config, matrix))
    model, ista = (Lista(matrix, config.depth, metadata["penalty"]) for _ in range(2))
    rate = keras.optimizers.schedules.InverseTimeDecay(config.learning_rate, 500, 1)
    optimizer = keras.optimizers.Adam(rate)

    def new_signals(epoch: int) -> tf.data.Dataset:
        # The Trainer has seeded np.random for this epoch. Seeds 0 to 2 serve other ends.
        examples = draw(config, matrix, 250 * config.batch_size, np.random.randint(3, 2**31))
        return tf.data.Dataset.from_tensor_slices(examples).batch(config.batch_size)

    def train_step(batch: tuple) -> dict[str, tf.Tensor]:
        measured, signals = batch
        with tf.GradientTape() as tape:
            error = error_db(model(measured), signals)
        optimizer.apply(tape.gradient(error, model.variables), model.variables)
        return {"error_db": error}

    measured, signals = draw(config, matrix, 2000, seed=2)
    by_ista = ista(measured).numpy()

    def evaluate() -> dict[str, tf.Tensor]:
        ours, theirs = error_db(model(measured), signals), error_db(by_ista, signals)
        return {"error_db": ours, "ista_error_db": theirs}

    def draw_shrinkage(axes: Any) -> None:
        values = np.linspace(-1, 1, 201, dtype=np.float32)
        axes.plot(values, ista.shrink(values[None], 0)[0], "k--", label="ISTA")
        for layer in sorted({0, config.depth // 2, config.depth - 1}):
            axes.plot(values, model.shrink(values[None], layer)[0], label=f"layer {layer + 1}")
        axes.set(xlabel="input", ylabel="output")
        axes.legend(loc="upper left")

    def show(report: Report) -> None:
        if report.eval is not None:
            plot(report.eval_writer, "shrinkage", draw_shrinkage)
            heard = {"true": signals[0], "lista": model(measured[:1])[0], "ista": by_ista[0]}
            for name, signal in heard.items():
                report.eval_writer.audio(name, chord(np.array(signal)), SAMPLE_RATE, family="chord")

    defaults: dict[str, Any] = {"evaluate": evaluate, "hooks": [show]}
    state = {"model": model, "optimizer": optimizer, "facts": metadata}
    return Trainer(train_step, new_signals, state, **defaults | options)


def predict(run: Trained, /, *, seed: int = 0) -> None:
    """Measures a new signal, and prints its larger entries as LISTA and ISTA recover them.

    Args:
        seed: Another seed gives another signal.
    """
    if seed < 0:
        raise ValueError(f"--seed is {seed}; give a whole number, 0 or more.")
    config, matrix = run.config, run.metadata["matrix"]
    model, ista = (Lista(matrix, config.depth, run.metadata["penalty"]) for _ in range(2))
    run.restore("model", model)
    measured, signal = draw(config, matrix, 1, seed)
    versions = np.concatenate([signal, model(measured), ista(measured)])
    print("entry\ttrue\tlista\tista")
    for entry in np.flatnonzero(signal[0].astype(bool) | (np.abs(versions).max(axis=0) > 0.1)):
        print(entry, *(f"{value:z.3f}" for value in versions[:, entry]), sep="\t")
    print("error_db\t", *(f"{error_db(v, versions[0]):.1f}" for v in versions[1:]), sep="\t")
