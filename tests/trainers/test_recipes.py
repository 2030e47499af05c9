"""Clipping, accumulation, EMA and mixed precision, as docs/trainer.md gives them."""

import keras
import pytest
import tensorflow as tf

from tests.support.toy import shuffled
from trainers import Evaluator, Trainer, set_seed
from trainers.testing import assert_resumable

Adam = keras.optimizers.Adam
RECIPES = {
    "clipping": lambda: Adam(0.1, global_clipnorm=0.01),
    "accumulation": lambda: Adam(0.1, gradient_accumulation_steps=4),
    "ema": lambda: Adam(0.1, use_ema=True, ema_momentum=0.9),
    # The scale starts too high, so that it falls, and then grows again.
    "mixed precision": lambda: keras.optimizers.LossScaleOptimizer(
        Adam(0.1), initial_scale=2.0**17, dynamic_growth_steps=2
    ),
}


def make(recipe, logdir):
    set_seed(0)
    dtype = "mixed_float16" if recipe == "mixed precision" else "float32"
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, dtype=dtype)])
    optimizer = RECIPES[recipe]()

    def error(batch):
        outputs = tf.cast(model(batch[:, :2]), tf.float32)
        return {"loss": tf.reduce_mean((outputs - batch[:, 2:]) ** 2)}

    def train_step(batch):
        with tf.GradientTape() as tape:
            results = error(batch)
            scaled = optimizer.scale_loss(results["loss"])
        optimizer.apply(tape.gradient(scaled, model.trainable_weights), model.trainable_weights)
        return results

    def use_averages():  # The Trainer puts the weights back after each evaluation.
        optimizer.finalize_variable_values(model.trainable_weights)

    evaluate = Evaluator(error, shuffled(), before=use_averages if recipe == "ema" else None)
    state = {"model": model, "optimizer": optimizer}
    return Trainer(train_step, shuffled(), state, logdir=logdir, evaluate=evaluate, log_every=3)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.long
def test_the_recipe_resumes_exactly(recipe):
    assert_resumable(lambda logdir: make(recipe, logdir), steps=13, stops=[6])


def test_evaluation_sees_the_average_and_training_does_not():
    trainer = make("ema", None)
    averaged = trainer.train(steps=10).eval["loss"]

    batch = next(iter(shuffled().rebatch(22)))
    plain = tf.reduce_mean((trainer.state["model"](batch[:, :2]) - batch[:, 2:]) ** 2)
    assert abs(averaged - plain) > 0.01
