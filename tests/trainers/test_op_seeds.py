"""`seed=` means under a Trainer what it means in TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf

from tests.trainers.sources.reading import Run
from tests.trainers.test_randomness import draws
from trainers import Evaluator, Trainer, set_seed

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def draw(seed=7):
    return tf.random.uniform([2], seed=seed)


def in_a_loop(function):
    # TensorFlow's own parallel rounds would take their numbers in any order.
    return tf.map_fn(lambda _: function(), tf.ones(2), parallel_iterations=1)


def in_a_branch(function):
    return tf.cond(draw(None)[0] < 2, function, lambda: tf.zeros(2))


def twice_then_looped():
    function = tf.function(draw)
    return lambda: [function(), function(), in_a_loop(function)[1], draw(8)]


def paired_in_a_loop():
    function = tf.function(lambda: tf.function(draw)())
    return lambda: in_a_loop(lambda: tf.stack([function(), function()]))


def mixed():
    return [draw(), draw(), draw(8), draw(None)]


PROGRAMS = {
    "two seeds": lambda: lambda: [draw(), draw(8), draw(), draw(8)],
    "two loops": lambda: lambda: [in_a_loop(draw), in_a_loop(draw)],
    "branches": lambda: lambda: [in_a_branch(draw), draw(), in_a_branch(draw), draw(8)],
    "a compiled step": lambda: tf.function(mixed),
    "a function in a loop": paired_in_a_loop,
}


def flat(program):
    return lambda: tf.reshape(tf.convert_to_tensor(program()), [8])


def pattern(numbers):
    """For each number, where it came first."""
    numbers = np.ravel(numbers).tolist()
    return [numbers.index(number) for number in numbers]


@pytest.mark.parametrize("mode", ["graph", "xla"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_same_draws_are_alike_as_in_a_graph_of_tensorflows(name, mode):
    set_seed(1)
    plain = tf.function(flat(PROGRAMS[name]()))
    expected = pattern([plain() for _ in range(3)])

    assert pattern(draws(flat(PROGRAMS[name]()), mode, steps=3)) == expected


@pytest.mark.parametrize("seed", [0, 1])
def test_ops_without_a_seed_are_not_taken_for_ops_with_a_small_one(seed):
    numbers = draws(flat(lambda: [draw(None), draw(0), draw(None), draw(0)]), seed=seed, steps=1)

    assert pattern(numbers) == [0, 1, 2, 3, 4, 5, 2, 3]


def test_a_function_that_was_traced_outside_a_loop_draws_anew_in_each_round():
    assert pattern(draws(flat(twice_then_looped()), steps=1)) == [0, 1, 0, 1, 4, 5, 6, 7]


@pytest.mark.parametrize("name", ["two seeds", "a compiled step"])
def test_in_eager_mode_the_same_draws_are_alike_as_in_eager_tensorflow(name):
    set_seed(1)
    plain = flat(PROGRAMS[name]())
    expected = pattern([plain() for _ in range(3)])

    assert pattern(draws(flat(PROGRAMS[name]()), "eager", steps=3)) == expected


def test_ops_without_a_seed_draw_what_stored_runs_drew():
    numbers = draws(flat(lambda: [draw(), draw(None), draw(), draw(None)]), steps=2)

    assert numbers[:, [2, 6]].ravel().tolist() == [
        0.7961421012878418,
        0.5616260766983032,
        0.5472934246063232,
        0.2983180284500122,
    ]


def test_an_evaluation_draws_alike_within_a_batch_and_anew_for_each():
    def step(batch):
        image, mask = draw()[0], draw()[0]
        return {"apart": abs(image - mask), "mean": image, "square": image**2}

    trainer = Trainer(lambda: {}, None, {}, evaluate=Evaluator(step, tf.data.Dataset.range(300)))

    results = trainer.evaluate()
    assert results["apart"] == 0
    assert results["square"] - results["mean"] ** 2 == pytest.approx(1 / 12, abs=0.02)


def test_a_datasets_maps_draw_alike_in_every_epoch():
    def make():
        return tf.data.Dataset.range(2).map(lambda _: (draw(), draw())).map(lambda *x: (*x, draw()))

    numbers = np.array(Run(make).batches(6))

    assert (numbers == numbers[:, :1]).all()
    assert len(np.unique(numbers)) == 12


def test_gradients_go_through_a_function_with_a_seed():
    weights = tf.Variable(tf.ones(64))
    drop = tf.function(lambda x: tf.nn.dropout(x, 0.5, seed=7))

    def train_step():
        with tf.GradientTape() as tape:
            total = tf.reduce_sum(in_a_loop(lambda: drop(weights * 1))[0])
        mask = in_a_loop(lambda: drop(tf.ones(64)))[0]
        return {"apart": tf.reduce_sum(abs(tape.gradient(total, weights) - mask))}

    assert Trainer(train_step, None, {}).train(1).train == {"apart": 0}


def test_a_function_that_the_trainer_has_traced_goes_on_drawing_elsewhere(tmp_path):
    module = tf.Module()
    module.pair = tf.function(lambda: tf.stack([draw(), draw()]), input_signature=[])
    Trainer(lambda: {"x": module.pair()[0, 0]}, None, {"module": module}).train(1)
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))

    for numbers in (
        [module.pair(), module.pair()],
        [loaded.pair(), loaded.pair()],
        list(tf.data.Dataset.range(2).map(lambda _: module.pair())),
    ):
        assert pattern(numbers) == [0, 1, 0, 1, 4, 5, 4, 5]
