import keras
import numpy as np
import pytest
import tensorflow as tf

from checkpointing import Keep
from tests.support.toy import ROWS, rows, steps_of, toy, weights
from trainers import Evaluator, Trainer


def mean(batch):
    return {"mean": tf.reduce_mean(batch)}


@pytest.mark.parametrize(
    "data",
    [
        lambda: rows().batch(8),
        lambda: [ROWS[:20], ROWS[20:]],
        lambda: lambda: iter([ROWS[:1], ROWS[1:]]),
    ],
)
def test_uneven_batches_count_by_their_size(data):
    evaluate = Evaluator(mean, data())

    assert evaluate() == evaluate() == {"mean": pytest.approx(ROWS.mean(), abs=1e-6)}


@pytest.mark.parametrize("weight", ["count", lambda batch: tf.math.count_nonzero(batch > 1)])
def test_a_weight_replaces_the_batch_size(weight):
    def step(batch):  # NaN where a batch has no such value.
        large = batch[batch > 1]
        return mean(large) | ({"count": tf.size(large)} if weight == "count" else {})

    results = Evaluator(step, rows().batch(2), weight=weight)()

    assert results == {"mean": pytest.approx(ROWS[ROWS > 1].mean())}


def test_metrics_are_reset_and_before_comes_first():
    total, offset = keras.metrics.Sum(name="total"), tf.Variable(5.0)

    def step(batch):
        total.update_state(batch + offset)

    evaluate = Evaluator(step, rows().batch(8), metrics=[total], before=lambda: offset.assign(0))

    assert evaluate() == evaluate() == {"total": pytest.approx(ROWS.sum(), abs=1e-5)}


@pytest.mark.parametrize(("mode", "eager"), [("eager", 1), ("graph", 0)])
def test_it_takes_the_trainers_mode_even_when_wrapped(mode, eager):
    evaluate = Evaluator(lambda batch: {"eager": tf.executing_eagerly()}, [np.zeros(1)])

    assert toy(evaluate=lambda: evaluate(), mode=mode).evaluate() == {"eager": eager}


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (lambda: rows().repeat(), {}, "never ends"),
        (lambda: iter([ROWS]), {}, "read only once"),
        (lambda: [], {}, "no batches"),
        (lambda: [ROWS], {"weight": "tokens"}, r"the step returns \['mean'\]"),
        (lambda: [ROWS], {"weight": lambda batch: 0}, "total weight of 0"),
    ],
)
def test_mistakes_are_explained(data, options, message):
    with pytest.raises(ValueError, match=message):
        Evaluator(mean, data(), **options)()


def test_each_evaluator_of_a_dict_has_its_prefix_and_sees_the_state_unchanged(tmp_path):
    def weight(batch):
        return {"w": trainer.state["w"][0]}

    changed = Evaluator(weight, [ROWS], before=lambda: trainer.state["w"].assign([7, 7]))
    evaluate = {"averaged": changed, "plain": Evaluator(weight, [ROWS])}
    trainer = toy(tmp_path, evaluate=evaluate, keep=Keep(best=1, metric="plain/w", mode="min"))

    assert trainer.train(5).eval == {"averaged/w": 7, "plain/w": trainer.state["w"][0]}
    assert steps_of(tmp_path / "eval", "averaged/w") == [5]


def test_an_interrupted_evaluation_puts_the_state_back():
    def evaluate():
        trainer.state["w"].assign([7, 7])
        raise KeyboardInterrupt

    trainer = toy(evaluate=evaluate)
    before = weights(trainer)
    with pytest.raises(KeyboardInterrupt):
        trainer.evaluate()

    assert weights(trainer) == before


def test_step_tensor_is_the_step_of_the_evaluation(tmp_path):
    def train(steps):
        evaluate = Evaluator(lambda batch: {"step": trainer.step_tensor}, [ROWS])
        trainer = Trainer(lambda: {}, None, {}, logdir=tmp_path, evaluate=evaluate)
        return trainer.train(steps).eval, trainer.evaluate()

    assert train(3) == train(3) == ({"step": 3}, {"step": 3})
