"""Linear regression by stochastic gradient descent."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf

from trainers import Arrays, Evaluator, Report, Trainer, TrainingError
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


def whitening(features: np.ndarray, config: Config) -> np.ndarray:
    """Returns a `basis` [columns, rank] that makes `features @ basis` uncorrelated columns.

    Plain descent crawls along the small differences between correlated columns. A gradient that is
    multiplied by `basis @ basis.T` moves equally fast in every direction.
    """
    _, spread, directions = np.linalg.svd(features / len(features) ** 0.5, full_matrices=False)
    is_real = spread > 1e-6  # Below that, float32 holds little but rounding.
    basis = directions[is_real].T / spread[is_real]
    # A step would overshoot on a row that lies far out, so the directions of such rows are damped.
    rows = features @ basis
    reach = np.square(rows).sum(axis=1) * config.learning_rate / config.batch_size
    damping = (rows.T * np.maximum(reach, 1)) @ rows / len(rows)
    return basis @ np.linalg.inv(np.linalg.cholesky(damping)).T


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
    values = data.values[:, [*features, target]]
    mean, scale = values.mean(axis=0), np.where(np.ptp(values, axis=0), values.std(axis=0), 1)
    values = (values - mean) / scale
    x, y = values[:, :-1], values[:, -1]
    basis = tf.constant(whitening(x, config), tf.float32)
    least = np.mean(np.square(x @ np.linalg.lstsq(x, y, rcond=1e-10)[0] - y), keepdims=True)
    values = values.astype(np.float32)
    names = [data.columns[column] for column in features]
    metadata = Metadata(
        mean=mean,
        scale=scale,
        features=names,
        target=target,
        named=data.has_header,
        least_error=least,
    )

    model = network(len(features))
    rate = keras.optimizers.schedules.InverseTimeDecay(config.learning_rate, 500, 1)
    optimizer = keras.optimizers.SGD(rate)

    def squares(rows: tf.Tensor) -> tf.Tensor:
        return tf.square(model(rows[:, :-1]) - rows[:, -1:])

    def results(errors: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"loss": tf.cast(tf.reduce_mean(errors), tf.float64) * scale[-1] ** 2}

    def eval_step(rows: tf.Tensor) -> dict[str, tf.Tensor]:
        return results(squares(rows))

    def train_step(rows: tf.Tensor) -> dict[str, tf.Tensor]:
        with tf.GradientTape() as tape:
            errors = squares(rows)
            # Not a mean: each row counts alike, also in a short batch or a replica's share.
            loss = tf.reduce_sum(errors) / (2 * min(config.batch_size, len(values)))
        of_kernel, of_bias = tape.gradient(loss, model.trainable_weights)
        of_kernel = basis @ tf.matmul(basis, of_kernel, transpose_a=True)
        optimizer.apply([of_kernel, of_bias], model.trainable_weights)
        return results(errors)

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


def check(trainer: Trainer, report: Report) -> None:
    """Raises unless the error is within 2% of the least that any weights can have."""
    metadata, error = trainer.state["facts"], (report.eval or trainer.evaluate())["loss"]
    variance = metadata["scale"][-1] ** 2
    least = metadata["least_error"].item() * variance
    if not error <= 1.02 * least + 1e-9 * variance:  # An exact fit still has float32's rounding.
        raise TrainingError(
            f"The squared error is {error:.5g}, and least squares has {least:.5g}, so these "
            "coefficients are not the best. Go on with more --steps. If that does not help, some "
            "columns agree in their first six digits: give their differences instead."
        )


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
    model = run.restore("model", network(len(names)))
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
