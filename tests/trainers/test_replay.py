"""Any step of a run can be rebuilt, and a NaN can be traced to its cause."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from checkpointing import Keep
from tests.support.toy import ROWS
from trainers import Arrays, Evaluator, NonFiniteError, ReduceLROnPlateau, Trainer, set_seed
from trainers.testing import curve_differences

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def job(logdir, rate=0.1, mode="graph"):
    """It keeps each step's weights and batch in its state, for comparison."""
    set_seed(0)
    w, optimizer = keras.Variable(tf.random.normal([3])), keras.optimizers.Adam(rate)
    seen = tf.Variable(tf.zeros([20, 6]), trainable=False)

    def train_step(batch):
        seen.scatter_nd_update([[trainer.step_tensor]], [tf.concat([w, batch[0]], axis=0)])
        trainer.writer.scalar("inside", w[0])
        optimizer.apply([w - tf.reduce_mean(batch, 0) + tf.random.normal([3])], [w])
        return {"loss": tf.reduce_sum(w)}

    trainer = Trainer(
        train_step,
        Arrays(ROWS[:20], 4),
        {"w": w, "optimizer": optimizer, "seen": seen},
        logdir=logdir,
        evaluate=Evaluator(lambda batch: {"loss": tf.random.normal([])}, [np.zeros(1)]),
        hooks=[ReduceLROnPlateau(optimizer, "loss", 0.5, patience=1)],
        evaluate_every=2,
        save_every=6,
        keep=Keep(last=None),
        mode=mode,
    )
    return trainer


def replayed(trainer, step):
    batch = trainer.replay(step)
    return [*trainer.state["w"].numpy(), *np.asarray(batch)[0]]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_replay_gives_the_state_and_the_batch_of_any_step_and_writes_nothing(mode, tmp_path):
    first = job(tmp_path, mode=mode)
    first.train(14)
    seen, before = first.state["seen"].numpy(), contents(tmp_path)

    for trainer in (first, job(tmp_path, mode=mode)):
        for step in (11, 4, 7, 1, 14):
            assert replayed(trainer, step) == seen[step].tolist()
    assert contents(tmp_path) == before


def test_training_goes_on_after_a_replay_as_if_there_had_been_none(tmp_path):
    unbroken, trainer = job(tmp_path / "unbroken"), job(tmp_path / "run")
    unbroken.train(14)
    trainer.replay(3)
    trainer.train(8)
    trainer.replay(5)
    trainer.train(14)

    assert (trainer.state["seen"].numpy() == unbroken.state["seen"].numpy()).all()
    assert not list(curve_differences(tmp_path / "unbroken", tmp_path / "run"))


def test_replay_uses_the_rate_that_each_step_had(tmp_path):
    job(tmp_path, rate=0.1).train(8)
    later = job(tmp_path, rate=0.7)
    later.train(14)
    seen, fresh = later.state["seen"].numpy(), job(tmp_path, rate=0.7)

    for step in (4, 8, 11, 14):
        assert replayed(fresh, step) == seen[step].tolist()


class Logarithm(keras.Layer):
    def call(self, x):
        return tf.math.log(x)


def diverging(logdir, data, last_layer, mode="graph"):
    set_seed(0)
    scale = keras.layers.Dense(3, kernel_initializer="identity", use_bias=False, name="scale")
    model = keras.Sequential([keras.Input((3,)), scale, last_layer], name="net")
    optimizer = keras.optimizers.SGD(0.0)

    def train_step(batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(batch["x"]))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return {"loss": loss}

    state, batches = {"model": model, "optimizer": optimizer}, Arrays({"x": data}, 4, shuffle=False)
    return Trainer(train_step, batches, state, logdir=logdir, save_every=2, mode=mode)


def spoiled(value, rows):
    data = np.ones((20, 3), np.float32)
    data[rows, 1] = value
    return data


def test_explain_names_the_rows_of_a_bad_batch(tmp_path):
    trainer = diverging(tmp_path, spoiled(np.nan, [9, 11]), keras.layers.Identity())
    with pytest.raises(NonFiniteError, match=r"print\(trainer\.explain\(3\)\)") as caught:
        trainer.train(5)

    assert (caught.value.step, caught.value.key) == (3, "loss")
    assert "batch['x'] holds NaN in rows 1, 3" in trainer.explain(3)
    assert "all finite" in trainer.explain(2)


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_explain_names_the_first_op_and_its_layer(mode, tmp_path):
    trainer = diverging(tmp_path, spoiled(-2, [13]), Logarithm(name="logarithm"), mode)
    with pytest.raises(NonFiniteError):
        trainer.train(5)

    text = trainer.explain(4)

    assert "the op Log in net" in text
    assert "logarithm" in text
    assert f"{__file__}:" in text
    assert "made NaN. Its inputs were: shape (4, 3) from -2 to 1." in text
    assert np.isfinite(trainer.state["model"].get_weights()[0]).all()


def test_explain_finds_a_cause_in_the_gradient_from_a_variables_error(tmp_path):
    trainer = diverging(tmp_path, spoiled(0, [8]), keras.layers.Lambda(tf.sqrt, name="root"))
    with pytest.raises(NonFiniteError) as caught:
        trainer.train(5)

    assert caught.value.step == 4
    text = trainer.explain(caught.value.step)

    assert "step 3" in text
    assert "in the gradient of net" in text
    assert "root" in text
