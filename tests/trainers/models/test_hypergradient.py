import numpy as np
import pytest
import tensorflow as tf

from tests.trainers.models.cases import Case
from trainers.models import hypergradient

CASE = Case(
    config={"inner_steps": 10, "inner_rate": 1.5},
    steps=40,
    learned=lambda runs: np.diff(runs["train"].scalars("loss").values[[0, -1]])[0] < -0.03,
    tags={
        "train/inner_rate": "scalar",
        "train/weight_decay": "scalar",
        "eval/loss": "scalar",
        "eval/path": "image",
    },
    predict=lambda folder: [],
    prints=r"weight_decay\t\S+\t(\S{6})\S*\t\1\S*\t\1",
)


def validation_loss(task, logs):
    """The whole inner training again, in NumPy."""
    (rate, decay), rows = np.exp(logs), task.rows["train"]
    weights = np.zeros(rows.shape[1])
    first = second = 0
    for count in range(1, task.steps + 1):
        gradient = -rows.T @ (1 / (1 + np.exp(rows @ weights))) / len(rows)
        move = gradient + decay * weights
        if task.optimizer == "momentum":
            move = first = 0.9 * first + move
        elif task.optimizer == "adam":
            first, second = 0.9 * first + 0.1 * move, 0.999 * second + 0.001 * move**2
            move = first / (1 - 0.9**count) / np.sqrt(second / (1 - 0.999**count) + 1e-8)
        weights -= rate * move
    return np.logaddexp(0, -task.rows["validation"] @ weights).mean()


@pytest.mark.parametrize("optimizer", ["sgd", "momentum", "adam"])
@pytest.mark.parametrize("differentiation", ["forward", "reverse"])
def test_gradient_agrees_with_finite_differences(differentiation, optimizer):
    task = hypergradient.Task(hypergradient.Config(inner_optimizer=optimizer))
    differentiate = tf.function(getattr(task, differentiation))
    for logs in np.log([(0.02, 0.5), (0.5, 0.003), (1.0, 0.1)][: 2 if optimizer == "adam" else 3]):
        loss, gradient = differentiate(logs)

        nudges = 1e-5 * np.eye(2)
        rises = [validation_loss(task, logs + n) - validation_loss(task, logs - n) for n in nudges]
        assert float(loss) == pytest.approx(validation_loss(task, logs))
        np.testing.assert_allclose(gradient, np.array(rises) / 2e-5, rtol=1e-6, atol=1e-10)
