"""Maximises x + y within the unit circle, by descent on the point and ascent on a multiplier."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from trainers import Trainer
from trainers.models.common import announce, require_positive
from trainers.models.figures import Trail
from trainers.models.trained import Trained

TARGET = {"steps": 600}
FIXED = ("start",)


@dataclasses.dataclass(frozen=True)
class Config:
    gains: tuple[float, float] = (1.0, 1.0)
    """The a and b of the objective a x + b y."""
    start: tuple[float, float] = (-0.6, 0.2)
    learning_rate: float = 0.04

    def __post_init__(self) -> None:
        require_positive(self, "learning_rate")
        if not math.hypot(*self.gains) > 0:
            raise ValueError(f"--gains is {self.gains}; give two numbers that are not both 0.")


class Problem(tf.Module):
    """The solution is the saddle of the Lagrangian: lowest in the point, highest in the price."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.gains = tf.constant(config.gains, tf.float32)
        self.point = tf.Variable(config.start, dtype=tf.float32)
        self.multiplier = tf.Variable(0.0)

    def __call__(self) -> dict[str, tf.Tensor]:
        objective = tf.reduce_sum(self.gains * self.point)
        constraint = tf.reduce_sum(tf.square(self.point)) - 1  # Met at 0 and below.
        lagrangian = self.multiplier * constraint - objective
        return {"objective": objective, "constraint": constraint, "lagrangian": lagrangian}

    def solution(self) -> dict[str, float]:
        x, y = self.point.numpy().tolist()
        return {"x": x, "y": y, "multiplier": float(self.multiplier)}


def build(config: Config, /, **options: Any) -> Trainer:
    announce("none; the problem is to maximise {:g} x + {:g} y".format(*config.gains))
    problem = Problem(config)
    point, multiplier = problem.point, problem.multiplier

    def train_step() -> dict[str, tf.Tensor]:
        with tf.GradientTape() as tape:
            results = problem()
        by_point, by_multiplier = tape.gradient(results["lagrangian"], [point, multiplier])
        point.assign_sub(config.learning_rate * by_point)
        # Below 0, the multiplier would pay the point for leaving the circle.
        multiplier.assign(tf.maximum(multiplier + config.learning_rate * by_multiplier, 0))
        return results | {"multiplier": multiplier.read_value()}

    def draw_circle(axes: Any) -> None:
        angles = np.linspace(0, 2 * np.pi, 100)
        axes.fill(np.cos(angles), np.sin(angles), alpha=0.2)
        axes.set(xlabel="x", ylabel="y", aspect="equal")

    defaults: dict[str, Any] = {
        "evaluate": problem.solution,
        "hooks": [Trail(point.numpy, draw_circle)],
        "log_every": 4,
        "evaluate_every": 100,
    }
    return Trainer(train_step, None, {"problem": problem}, **defaults | options)


def forward(state: Mapping[str, Any], batch: None) -> tf.Tensor:
    return state["problem"]()["lagrangian"]


def predict(run: Trained, /) -> None:
    """Prints the solution that was found, beside the exact one."""
    problem = run.restore("problem", Problem(run.config))
    a, b = run.config.gains
    length = math.hypot(a, b)
    exact = {"x": a / length, "y": b / length, "multiplier": length / 2}
    print("name\tfound\texact")
    for name, value in problem.solution().items():
        print(f"{name}\t{value:.6f}\t{exact[name]:.6f}")
