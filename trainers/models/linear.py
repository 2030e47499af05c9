"""Linear regression by stochastic gradient descent."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from trainers import Evaluator, Report, Trainer, replica_loss
from trainers.datasets import table
from trainers.models.common import Facts, announce, require_positive
from trainers.models.trained import Trained

TARGET = {"steps": 5000}
DOWNLOADS = {"data": "wine"}
DISTRIBUTED = True


@dataclasses.dataclass(frozen=True)
class Config:
    data: Path | None = None
    """A table of numbers. Without it, rows are generated from w = (-2, 4, 1) and b = 0.5."""
    target: str = "-1"
    """The name or the index of the column to predict."""
    batch_size: int = 64
    learning_rate: float = 0.1
    """At first. It is a half of that after 500 steps, a third after 1000, and so on."""

    def __post_init__(self) -> None:
        require_positive(self, "batch_size", "learning_rate")


def generate(rows: int = 6400) -> table.Table:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 3))
    y = x @ [-2, 4, 1] + 0.5 + rng.normal(scale=0.01, size=rows)
    source = f"{rows:,} generated rows of y = -2 x1 + 4 x2 + x3 + 0.5, with noise 0.01"
    return table.Table(("x1", "x2", "x3", "y"), np.column_stack([x, y]), True, source)


def network(features: int) -> keras.Model:
    """From standardized features to the standardized target."""
    return keras.Sequential(
        [keras.Input((features,)), keras.layers.Dense(1, kernel_initializer="zeros")]
    )


def coefficients(model: keras.Model, facts: Facts) -> tuple[np.ndarray, float]:
    """The weights and the bias in the table's own units."""
    kernel, bias = model.get_weights()
    mean, scale = facts["mean"], facts["scale"]  # The target's come last.
    weights = kernel[:, 0] * scale[-1] / scale[:-1]
    return weights, float(bias[0] * scale[-1] + mean[-1] - weights @ mean[:-1])


def build(config: Config, /, **options: Any) -> Trainer:
    data = generate() if config.data is None else table.read(config.data)
    target = data.column(config.target)
    features = [column for column in range(len(data.columns)) if column != target]
    if not features:
        raise ValueError(f"{data.source} has only the target; give it a column to predict from.")
    announce(f"{data.source}; the target is column {data.columns[target]}")
    # One rate suits every table once its columns are standardized.
    values = data.values[:, [*features, target]]
    mean, scale = values.mean(axis=0), np.where(np.ptp(values, axis=0), values.std(axis=0), 1)
    values = ((values - mean) / scale).astype(np.float32)
    names = [data.columns[column] for column in features]
    facts = Facts(mean=mean, scale=scale, features=names, target=target, named=data.has_header)

    model = network(len(features))
    rate = keras.optimizers.schedules.InverseTimeDecay(config.learning_rate, 500, 1)
    optimizer = keras.optimizers.SGD(rate)

    def error(rows: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(tf.square(model(rows[:, :-1]) - rows[:, -1:]))

    def eval_step(rows: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"loss": tf.cast(error(rows), tf.float64) * scale[-1] ** 2}

    def train_step(rows: tf.Tensor) -> dict[str, tf.Tensor]:
        with tf.GradientTape() as tape:
            mean_square = error(rows)
            loss = replica_loss(mean_square / 2)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return {"loss": tf.cast(mean_square, tf.float64) * scale[-1] ** 2}

    def show_weights(report: Report) -> None:
        weights, bias = coefficients(model, facts)
        report.writer.scalars(dict(zip(names, weights, strict=True)), family="weights")
        report.writer.scalar("bias", bias)

    rows = tf.data.Dataset.from_tensor_slices(values)
    defaults: dict[str, Any] = {
        "evaluate": Evaluator(eval_step, rows.batch(4096)),
        "hooks": [show_weights],
        "evaluate_every": 1000,  # A small table's epoch is only a few steps.
        "save_every": 1000,
    }
    state = {"model": model, "optimizer": optimizer, "facts": facts}
    train = rows.shuffle(len(rows)).batch(config.batch_size)
    return Trainer(train_step, train, state, **defaults | options)


def forward(state: Mapping[str, Any], rows: tf.Tensor) -> tf.Tensor:
    return state["model"](rows[:, :-1])


def predict(run: Trained, tables: tuple[Path, ...] = (), /) -> None:
    """Prints a prediction for each row of some tables or, given none, the coefficients.

    Args:
        tables: With the training table's columns, the target's optional. Headers may reorder them.
    """
    names = run.facts["features"]
    run.restore(model=(model := network(len(names))))
    weights, bias = coefficients(model, run.facts)
    if not tables:
        for name, weight in zip([*names, "bias"], [*weights, bias], strict=True):
            print(f"{name}\t{weight:.6g}")
    for data in map(table.read, tables):
        if data.has_header and run.facts["named"]:
            x = data.values[:, [data.column(name) for name in names]]
        elif len(data.columns) == len(names) + 1:
            x = np.delete(data.values, run.facts["target"], axis=1)
        elif len(data.columns) == len(names):
            x = data.values
        else:
            raise ValueError(
                f"{data.source} should have the {len(names)} columns {', '.join(names)}."
            )
        print(*(f"{value:.6g}" for value in x @ weights + bias), sep="\n")
