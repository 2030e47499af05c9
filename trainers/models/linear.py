"""Linear regression by stochastic gradient descent."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf

from trainers import Arrays, Evaluator, Report, Trainer, replica_loss
from trainers.datasets import table
from trainers.models.common import Metadata, announce, require_positive
from trainers.models.trained import Trained

TARGET = {"steps": 5000}
DOWNLOADS = {"data": "wine"}
DISTRIBUTED = True

ANSWERS = {"yes": True, "no": False, None: None}


@dataclasses.dataclass(frozen=True)
class Config:
    data: Path | None = None
    """A table of numbers. Without it, rows are generated from w = (-2, 4, 1) and b = 0.5."""
    target: str = "-1"
    """The name or the index of the column to predict."""
    batch_size: int = 64
    learning_rate: float = 0.1
    """At first. It is a half of that after 500 steps, a third after 1000, and so on."""
    drop: tuple[str, ...] = ()
    """Columns to leave out, by name or index. Those without numbers always are."""
    decimal: str | None = None
    """The table's decimal mark, a point or a comma, if its numbers could be read either way."""
    header: Literal["yes", "no"] | None = None
    """Whether the first row names the columns, if it could be data too, as years could."""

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


def coefficients(model: keras.Model, metadata: Metadata) -> tuple[np.ndarray, float]:
    """The weights and the bias in the table's own units."""
    kernel, bias = model.get_weights()
    mean, scale = metadata["mean"], metadata["scale"]  # The target's come last.
    weights = kernel[:, 0] * scale[-1] / scale[:-1]
    return weights, float(bias[0] * scale[-1] + mean[-1] - weights @ mean[:-1])


def build(config: Config, /, **options: Any) -> Trainer:
    if config.data is not None:
        header = ANSWERS[config.header]
        data = table.read(config.data, drop=config.drop, decimal=config.decimal, header=header)
    elif config.drop or config.decimal or config.header:
        raise ValueError("--drop, --decimal and --header are for a table; name one with --data.")
    else:
        data = generate()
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
    metadata = Metadata(
        mean=mean, scale=scale, features=names, target=target, named=data.has_header
    )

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
        weights, bias = coefficients(model, metadata)
        report.writer.scalars(dict(zip(names, weights, strict=True)), family="weights")
        report.writer.scalar("bias", bias)

    defaults: dict[str, Any] = {
        "evaluate": Evaluator(eval_step, Arrays(values, 4096, shuffle=False)),
        "hooks": [show_weights],
        "evaluate_every": 1000,  # A small table's epoch is only a few steps.
        "save_every": 1000,
    }
    state = {"model": model, "optimizer": optimizer, "facts": metadata}
    return Trainer(train_step, Arrays(values, config.batch_size), state, **defaults | options)


def forward(state: Mapping[str, Any], rows: tf.Tensor) -> tf.Tensor:
    return state["model"](rows[:, :-1])


def predict(
    run: Trained,
    tables: tuple[Path, ...] = (),
    /,
    *,
    decimal: str | None = None,
    header: Literal["yes", "no"] | None = None,
) -> None:
    """Prints a prediction for each row of some tables or, given none, the coefficients.

    Args:
        tables: With the training table's columns, the target's optional. Headers may reorder them.
        decimal: Their decimal mark, if their numbers could be read either way.
        header: Whether their first row names the columns, if it could be data too.
    """
    names = run.metadata["features"]
    run.restore(model=(model := network(len(names))))
    weights, bias = coefficients(model, run.metadata)
    if not tables:
        for name, weight in zip([*names, "bias"], [*weights, bias], strict=True):
            print(f"{name}\t{weight:.6g}")
    for path in tables:
        cells = table.Cells(path, ANSWERS[header])
        columns = list(cells.numeric)
        if cells.has_header and run.metadata["named"]:
            columns = [cells.column(name) for name in names]
        elif len(columns) == len(names) + 1 and not run.config.drop:
            del columns[run.metadata["target"]]
        elif len(columns) != len(names):
            raise ValueError(f"{path} should have the {len(names)} columns {', '.join(names)}.")
        x = cells.table(columns, decimal).values
        print(*(f"{value:.6g}" for value in x @ weights + bias), sep="\n")
