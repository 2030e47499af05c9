"""After a failure, the run goes on from a sound state or not at all."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.trainers.fitting.problems import Crash, CrashAt, X, Y, assert_same, classifier, our_fit
from trainers import Arrays, NonFiniteError, Trainer, TrainingError, set_seed


def test_fit_does_not_start_over_from_weights_that_a_failed_call_has_trained(tmp_path):
    data = {"x": X, "y": Y, "batch_size": 8, "epochs": 2}
    model, crash = classifier(), CrashAt("on_train_batch_end", 3)
    with pytest.raises(Crash):
        our_fit(model, **data, logdir=tmp_path / "run", callbacks=[crash])

    with pytest.raises(TrainingError, match="half trained"):
        our_fit(model, **data, logdir=tmp_path / "run")

    again = our_fit(classifier(), **data, logdir=tmp_path / "run")
    assert_same(again, our_fit(classifier(), **data))


def norm_job(logdir, optimizer, **options):
    """At step 9 the norm is 0, which is finite, and its gradient is NaN."""
    set_seed(0)
    x, w = np.ones((40, 1), "float32"), keras.Variable([1.0])
    x[8] = 0

    def step(batch):
        with tf.GradientTape() as tape:
            loss = tf.sqrt(tf.reduce_sum((w * batch) ** 2))
        optimizer.apply(tape.gradient(loss, [w]), [w])
        return {"loss": loss}

    state = {"w": w, "optimizer": optimizer}
    return Trainer(step, Arrays(x, 1, shuffle=False), state, logdir=logdir, **options)


def test_a_nan_that_waits_in_an_accumulator_is_not_saved_and_is_traced_to_its_step(tmp_path):
    trainer = norm_job(tmp_path, keras.optimizers.Adam(gradient_accumulation_steps=4), save_every=5)

    with pytest.raises(NonFiniteError, match="last good checkpoint is step 5") as caught:
        trainer.train(40)

    assert trainer.explain(caught.value.step).startswith("At step 9,")


def test_explain_looks_into_a_step_that_has_branches():
    rate = keras.optimizers.schedules.CosineDecay(0.0, 100, warmup_target=0.1, warmup_steps=10)

    assert "Sqrt" in norm_job(None, keras.optimizers.Adam(rate)).explain(9)
