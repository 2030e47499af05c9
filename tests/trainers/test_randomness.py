"""Noise that resumes must still be noise."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from trainers import Evaluator, ResumeWarning, Trainer, set_seed

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def draws(draw, mode="graph", seed=0, steps=6):
    """What each step has drawn, a row for each."""
    set_seed(seed)
    kept = tf.Variable(tf.zeros([steps + 1, 8]))

    def train_step():
        kept.scatter_nd_update([[trainer.step_tensor]], [draw()])

    trainer = Trainer(train_step, None, {"kept": kept}, mode=mode)
    trainer.train(steps)
    return kept.numpy()[1:]


def twice(function):
    return lambda: tf.concat([function(), function()], axis=0)


@pytest.mark.parametrize(
    ("mode", "make"),
    [
        *(
            (mode, lambda: twice(lambda: tf.random.normal([4])))
            for mode in ("eager", "graph", "xla")
        ),
        *((mode, lambda: twice(lambda: keras.random.normal([4]))) for mode in ("eager", "graph")),
        ("graph", lambda: twice(tf.function(lambda: tf.random.normal([4])))),
        ("graph", lambda: lambda: tf.map_fn(lambda x: x * tf.random.normal([]), tf.ones(8))),
        ("xla", lambda: lambda: tf.map_fn(lambda x: x * tf.random.normal([]), tf.ones(8))),
        ("eager", lambda: lambda: np.random.rand(8).astype("float32")),
    ],
)
def test_no_number_comes_twice_in_a_run_or_under_another_seed(mode, make):
    numbers = np.concatenate([draws(make(), mode, seed) for seed in (0, 1)])

    assert len(np.unique(numbers)) == numbers.size


def scaled(x):
    return x * tf.random.normal([])


class Scoped(tf.Module):
    @tf.Module.with_name_scope  # It leaves the scope of whoever calls it.
    def __call__(self, x):
        return scaled(x)


@pytest.mark.parametrize(
    "make", [lambda: scaled, lambda: tf.function(scaled), Scoped], ids=["plain", "traced", "scoped"]
)
def test_the_rows_of_a_vectorized_map_get_their_own_noise(make):
    body = make()
    with pytest.warns(ResumeWarning, match="vectorized_map"):
        numbers = draws(lambda: tf.vectorized_map(body, tf.ones(8)))

    assert len(np.unique(numbers)) == numbers.size


def test_a_draw_after_a_vectorized_map_or_in_a_scope_of_its_name_is_seeded_as_any_other():
    def draw():
        ones = tf.vectorized_map(lambda row: tf.vectorized_map(tf.abs, row), tf.ones([2, 4]))
        with tf.name_scope("loop_body"):
            return tf.reshape(ones, [8]) * tf.random.normal([8])

    assert (draws(draw) == draws(lambda: tf.random.normal([8]))).all()


@pytest.mark.parametrize(
    "draw",
    [
        lambda n: tf.random.normal([n], 3, 2),
        lambda n: tf.random.uniform([n], 3, 9, tf.int32),
        lambda n: tf.random.gamma([n], [1.0, 5.0], 2.0)[:, 1],
        lambda n: tf.random.poisson([n], [1.0, 5.0])[:, 1],
        lambda n: tf.random.categorical([[0.0, 1.0, 2.0]], n),
        lambda n: tf.raw_ops.ParameterizedTruncatedNormal(
            shape=[2, n],
            means=[0.0, 5.0],
            stdevs=[1.0, 2.0],
            minvals=[-1.0, 4.0],
            maxvals=[1.0, 9.0],
        )[1],
    ],
)
def test_each_distribution_is_that_of_tensorflows_own_op(draw):
    def moments():
        values = tf.cast(draw(50_000), tf.float32)
        return {"mean": tf.reduce_mean(values), "deviation": tf.math.reduce_std(values)}

    set_seed(0)
    expected = {key: float(value) for key, value in moments().items()}

    assert Trainer(moments, None, {}).train(1).train == pytest.approx(expected, rel=0.03)


def test_gradients_go_through_the_noise():
    scale = tf.Variable(2.0)

    def train_step():
        with tf.GradientTape() as tape:
            sample = tf.random.normal([], stddev=scale) + tf.reduce_mean(
                tf.random.gamma([9999], scale)
            )
        return {"gradient": tape.gradient(sample, scale), "sample": sample}

    set_seed(0)
    results = Trainer(train_step, None, {}).train(1).train

    assert results["gradient"] == pytest.approx((results["sample"] - 2) / 2 + 1, abs=0.05)


def test_variables_that_the_step_makes_start_apart_and_alike_each_time():
    def start():
        module = tf.Module()

        def train_step():
            if not hasattr(module, "a"):
                module.a, module.b = (tf.Variable(tf.random.normal([2])) for _ in range(2))
            return {"sum": tf.reduce_sum(module.a + module.b)}

        set_seed(0)
        Trainer(train_step, None, {"module": module}).train(1)
        return [*module.a.numpy(), *module.b.numpy()]

    assert start() == start()
    assert len(set(start())) == 4


def test_each_batch_of_an_evaluation_has_its_own_noise():
    def step(batch):
        return {"mean": (noise := tf.random.normal([])), "square": noise**2}

    trainer = Trainer(lambda: {}, None, {}, evaluate=Evaluator(step, tf.data.Dataset.range(300)))

    assert trainer.evaluate() == pytest.approx({"mean": 0, "square": 1}, abs=0.3)
    assert trainer.evaluate() == trainer.evaluate()


def test_a_random_function_that_the_trainer_has_traced_can_be_exported(tmp_path):
    module = tf.Module()
    module.sample = tf.function(lambda: tf.random.normal([]), input_signature=[])
    Trainer(lambda: {"x": module.sample()}, None, {"module": module}).train(1)

    tf.saved_model.save(module, str(tmp_path))

    loaded = tf.saved_model.load(str(tmp_path))
    assert loaded.sample() != loaded.sample()
