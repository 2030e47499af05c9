"""Learns a learning rate and a weight decay, by differentiating through a whole inner training."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf

from trainers import Trainer
from trainers.models.common import announce, require_positive
from trainers.models.figures import Trail
from trainers.models.trained import Trained

TARGET = {"steps": 200}
FIXED = ("inner_rate", "weight_decay")

FEATURES = 30
ROWS = {"train": 60, "validation": 500, "test": 2000}


@dataclasses.dataclass(frozen=True)
class Config:
    differentiation: Literal["reverse", "forward"] = "reverse"
    """Reverse stores every inner step. Forward stores none, and pays for each hyperparameter."""
    inner_steps: int = 30
    inner_rate: float = 0.5
    """At first."""
    weight_decay: float = 0.003
    """At first."""
    learning_rate: float = 0.1
    """Adam's, for the logarithms of those two."""
    inner_optimizer: Literal["sgd", "momentum", "adam"] = "sgd"
    """What the inner training uses. Its own state is differentiated through as well."""

    def __post_init__(self) -> None:
        require_positive(self, "inner_steps", "inner_rate", "weight_decay", "learning_rate")


class Task(tf.Module):
    """Logistic regression on so few noisy rows that it overfits without weight decay.

    `logs` are the logarithms of the rate and of the decay.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.logs = tf.Variable(np.log([config.inner_rate, config.weight_decay]))
        self.steps, self.optimizer = config.inner_steps, config.inner_optimizer
        rng = np.random.default_rng(0)
        truth, scales = 0.5 * rng.normal(size=FEATURES), np.geomspace(2, 0.5, FEATURES)
        # Each row is multiplied by its label, -1 or 1, so a right answer has a positive logit.
        self.rows = {}
        for split, count in ROWS.items():
            x = scales * rng.normal(size=(count, FEATURES))
            self.rows[split] = x * np.sign(x @ truth + rng.logistic(size=count))[:, None]

    def loss(self, weights: tf.Tensor, split: str = "validation") -> tf.Tensor:
        return tf.reduce_mean(tf.nn.softplus(-tf.linalg.matvec(self.rows[split], weights)))

    def update(self, state: tf.Tensor, logs: tf.Tensor) -> tf.Tensor:
        """One inner step. The state's rows are the weights, Adam's two moments and the count."""
        weights, first, second, count = tf.unstack(state)
        rate, decay = tf.unstack(tf.exp(logs))
        with tf.GradientTape() as tape:
            tape.watch(weights)
            loss = self.loss(weights, "train")
        move = tape.gradient(loss, weights) + decay * weights
        if self.optimizer == "momentum":
            move = first = 0.9 * first + move
        elif self.optimizer == "adam":
            first, second = 0.9 * first + 0.1 * move, 0.999 * second + 0.001 * tf.square(move)
            count = tf.stop_gradient(count + 1)
            # Inside the root, epsilon also keeps the root's gradient finite.
            move = first / (1 - 0.9**count) * tf.math.rsqrt(second / (1 - 0.999**count) + 1e-8)
        return tf.stack([weights - rate * move, first, second, count])

    def fit(self, logs: tf.Tensor) -> tf.Tensor:
        start = tf.zeros([4, FEATURES], tf.float64)
        return self._repeat(lambda state: [self.update(state, logs)], start)[0][0]

    def reverse(self, logs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The validation loss and its gradient, by going back through all the steps."""
        with tf.GradientTape() as tape:
            tape.watch(logs)
            loss = self.loss(self.fit(logs))
        return loss, tape.gradient(loss, logs)

    def forward(self, logs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The same, by carrying along how the weights change with each hyperparameter."""

        def advance(state: tf.Tensor, *tangents: tf.Tensor) -> list[tf.Tensor]:
            carried = []
            for tangent, unit in zip(
                tangents, tf.unstack(tf.eye(2, dtype=tf.float64)), strict=True
            ):
                with tf.autodiff.ForwardAccumulator([state, logs], [tangent, unit]) as changes:
                    updated = self.update(state, logs)
                carried.append(changes.jvp(updated))
            return [updated, *carried]

        states = self._repeat(advance, *tf.unstack(tf.zeros([3, 4, FEATURES], tf.float64)))
        weights, *tangents = (state[0] for state in states)
        with tf.GradientTape() as tape:
            tape.watch(weights)
            loss = self.loss(weights)
        return loss, tf.linalg.matvec(tf.stack(tangents), tape.gradient(loss, weights))

    def _repeat(self, body: Any, *start: tf.Tensor) -> list[tf.Tensor]:
        return tf.while_loop(lambda *_: True, body, list(start), maximum_iterations=self.steps)


def build(config: Config, /, **options: Any) -> Trainer:
    announce(", ".join(f"{count:,} {split}" for split, count in ROWS.items()) + " rows, generated")
    task = Task(config)
    logs = task.logs
    differentiate = getattr(task, config.differentiation)
    optimizer = keras.optimizers.Adam(config.learning_rate)
    fit = tf.function(task.fit)

    def train_step() -> dict[str, tf.Tensor]:
        loss, gradient = differentiate(logs.read_value())
        optimizer.apply([gradient], [logs])
        rate, decay = tf.unstack(tf.exp(logs))
        return {"loss": loss, "inner_rate": rate, "weight_decay": decay}

    def evaluate() -> dict[str, Any]:
        weights = fit(logs.read_value()).numpy()
        accuracy = np.mean(task.rows["test"] @ weights > 0)
        return {"loss": task.loss(weights, "test"), "accuracy": accuracy}

    rates, decays = np.geomspace(0.01, 10, 13), np.geomspace(1e-3, 1, 13)

    @functools.cache
    def landscape() -> np.ndarray:
        return np.array([[task.loss(fit(np.log([r, d]))) for r in rates] for d in decays])

    def draw_landscape(axes: Any) -> None:
        levels = np.linspace(landscape().min(), np.log(2), 16)  # Up to the loss of a coin toss.
        axes.contourf(rates, decays, landscape(), levels, cmap="Blues_r")
        axes.set(xscale="log", yscale="log", xlabel="inner rate", ylabel="weight decay")
        axes.set_title("validation loss: darker is lower")

    defaults: dict[str, Any] = {
        "evaluate": evaluate,
        "hooks": [Trail(lambda: np.exp(logs), draw_landscape)],
        "log_every": 5,
        "evaluate_every": 50,
    }
    state = {"task": task, "optimizer": optimizer}
    return Trainer(train_step, None, state, **defaults | options)


def forward(state: Mapping[str, Any], batch: None) -> tf.Tensor:
    task = state["task"]
    return task.loss(task.fit(task.logs))


def predict(run: Trained, /) -> None:
    """Prints the learned hyperparameters, and the gradient by their logarithms in three ways."""
    task = run.restore("task", Task(run.config))
    logs, nudge = task.logs.read_value(), 1e-5
    ahead, behind = (
        np.array([task.loss(task.fit(logs + move)) for move in sign * nudge * np.eye(2)])
        for sign in (1, -1)
    )
    gradients = task.forward(logs)[1], task.reverse(logs)[1], (ahead - behind) / (2 * nudge)
    print("name\tvalue\tforward\treverse\tfinite differences")
    for name, *row in zip(("inner_rate", "weight_decay"), np.exp(logs), *gradients, strict=True):
        print(name, *(f"{value:.6g}" for value in row), sep="\t")
