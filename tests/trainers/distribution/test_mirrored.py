"""MirroredStrategy over logical CPU devices. These must be made first, so each test is forked."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support.jobs import run_forked
from tests.support.toy import steps_of
from tests.trainers.distribution.classifier import classifier
from trainers import ResumeWarning, Trainer, TrainingError
from trainers.testing import assert_resumable


def split_the_cpu():
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 3)


@functools.cache  # Two strategies in one process would mix up their collective ops.
def mirrored(replicas):
    return tf.distribute.MirroredStrategy([f"CPU:{index}" for index in range(replicas)])


def match_one_device(folder):
    split_the_cpu()
    one = classifier(None)
    expected = one.train(epochs=2)
    for mode in ("graph", "eager"):
        two = classifier(folder / mode, mirrored(2), mode=mode, logs_inside=True)
        report = two.train(epochs=2)

        for ours, theirs in zip(
            two.state["model"].weights, one.state["model"].weights, strict=True
        ):
            np.testing.assert_allclose(ours, theirs, rtol=1e-5)
        assert report.train == pytest.approx(expected.train, rel=1e-5)
        assert report.eval == pytest.approx(
            {"loss": expected.eval["loss"], "examples": 36}, rel=1e-5
        )
    assert steps_of(folder / "graph" / "train", "inside") == list(range(1, 13))


def test_two_replicas_match_one_device_on_uneven_batches(tmp_path):
    run_forked(match_one_device, tmp_path)


def resume_batch_norm(folder):
    split_the_cpu()
    assert_resumable(lambda logdir: classifier(logdir, mirrored(2), normalize=True), stops=[8])

    trainer = classifier(folder, strategy := mirrored(2), normalize=True)
    trainer.train(steps=7)
    norm = trainer.state["model"].layers[1]
    gammas, means = (
        strategy.experimental_local_results(v.value) for v in (norm.gamma, norm.moving_mean)
    )
    for copies in (gammas, means):
        assert [copy.device[-5:] for copy in copies] == ["CPU:0", "CPU:1"]
    assert (gammas[0].numpy() == gammas[1].numpy()).all()
    assert (means[0].numpy() != means[1].numpy()).all()
    assert np.isfinite(means).all()


def move_to_other_replica_counts(folder):
    split_the_cpu()
    saved = tf.train.load_variable(
        str(folder / "checkpoints"), "model/layers/1/gamma/.ATTRIBUTES/VARIABLE_VALUE"
    )
    for strategy in (None, mirrored(3)):
        moved = classifier(folder, strategy, normalize=True)
        with pytest.warns(ResumeWarning, match="replicas was 2"):
            moved.train(steps=7)
        np.testing.assert_array_equal(moved.state["model"].layers[1].gamma, saved)
    assert moved.train(steps=12).eval["examples"] == 36


@pytest.mark.long
def test_batch_norm_resumes_exactly_and_moves_to_other_replica_counts(tmp_path):
    run_forked(resume_batch_norm, tmp_path)
    run_forked(move_to_other_replica_counts, tmp_path)


def make_mistakes():
    split_the_cpu()
    with (strategy := mirrored(2)).scope():
        w, optimizer = keras.Variable(1.0), keras.optimizers.SGD(name="forgotten")

    trainer = Trainer(lambda: optimizer.apply([w * 1], [w]), None, {"w": w}, strategy=strategy)
    with pytest.raises(TrainingError, match="forgotten/iteration"):
        trainer.train(steps=1)

    def descend(reduce, mode):
        def train_step(batch):
            with tf.GradientTape() as tape:
                loss = reduce(batch * w)
            optimizer.apply(tape.gradient(loss, [w]), [w])

        state, before = {"w": w, "optimizer": optimizer}, w.numpy()
        Trainer(train_step, [tf.ones(6)], state, strategy=strategy, mode=mode).train(steps=1)
        return before - w.numpy()

    for mode in ("graph", "eager"):
        with pytest.raises(TrainingError, match=r"summed over 2 replicas.*replica_loss"):
            descend(tf.reduce_mean, mode)
        for scaled in (tf.nn.compute_average_loss, lambda losses: tf.reduce_sum(losses) / 6):
            assert descend(scaled, mode) == pytest.approx(0.01, rel=1e-3)
    with pytest.raises(ValueError, match="cannot run in mode 'xla'"):
        classifier(None, strategy, mode="xla")


def test_mistakes_are_explained():
    run_forked(make_mistakes)
