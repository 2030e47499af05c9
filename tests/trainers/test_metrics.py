"""A Keras metric's results are logged as they are, and it says whether high or low is best."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from checkpointing import Checkpoint, Keep
from summaries import read_run
from tests.trainers.fitting.problems import X, Y, classifier, our_fit
from trainers import EarlyStopping, Evaluator, Trainer
from trainers.testing import assert_resumable

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def counting(logdir, mode="graph", **options):
    """The metric sees 1, 2, 3 and so on, in epochs of four steps."""
    count, mean = tf.Variable(0.0), keras.metrics.Mean()

    def step(batch):
        mean.update_state(count.assign_add(1.0))
        return {"mean": mean.result(), "count": count + 0.25}

    state = {"count": count, "mean": mean}
    return Trainer(step, tf.data.Dataset.range(4), state, logdir=logdir, mode=mode, **options)


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_a_metric_starts_afresh_with_each_epoch_and_is_not_averaged_again(mode, tmp_path):
    counting(tmp_path, mode, log_every=2).train(epochs=2)

    run = read_run(tmp_path / "train")
    assert run.scalars("mean").values.tolist() == [1.5, 2.5, 5.5, 6.5]
    assert run.scalars("count").values.tolist() == [1.75, 3.75, 5.75, 7.75]


def test_a_metric_resumes_in_the_middle_of_an_epoch():
    assert_resumable(lambda logdir: counting(logdir, log_every=3), steps=10, stops=[6])


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_an_evaluators_step_may_return_a_metrics_result(mode):
    mean = keras.metrics.Mean()
    evaluate = Evaluator(lambda batch: {"x": mean(batch)}, [np.ones(1), np.zeros(3)])
    trainer = Trainer(lambda: {}, None, {}, evaluate=evaluate, mode=mode)

    assert trainer.evaluate() == trainer.evaluate() == {"x": 0.25}


def rising_then_falling(logdir, name, make_metric=None, **options):
    """The evaluation is highest at step 4, and lowest at step 1."""
    w, hits = tf.Variable(0), tf.constant([0, 1, 2, 3, 4, 2])
    metrics = {name: make_metric()} if make_metric else {}

    def score(batch):
        predictions = tf.cast(tf.range(4) < hits[w], tf.float32)
        if not metrics:
            return {name: tf.reduce_mean(predictions)}
        metrics[name].update_state(tf.ones(4), predictions)

    evaluate = Evaluator(score, [np.zeros(1)], metrics=metrics)
    options |= {"logdir": logdir, "evaluate": evaluate, "evaluate_every": 1}
    return Trainer(lambda: {"w": w.assign_add(1)}, None, {"w": w}, **options).train(5)


@pytest.mark.parametrize(("name", "metric"), [("accuracy", None), ("hits", keras.metrics.Recall)])
def test_the_best_is_the_highest_if_the_metric_or_its_name_says_so(name, metric, tmp_path):
    options = {"keep": Keep(last=1, best=1, metric=name), "hooks": [EarlyStopping(name, 2)]}

    report = rising_then_falling(tmp_path, name, metric, **options)

    assert (Checkpoint.open(tmp_path, "best").step, report.stopped) == (4, False)


@pytest.mark.parametrize("option", ["keep", "hooks"])
def test_a_name_that_tells_no_direction_asks_for_the_mode(option, tmp_path):
    given = {"keep": Keep(best=1, metric="hits"), "hooks": [EarlyStopping("hits", 2)]}

    with pytest.raises(ValueError, match="mode='min' or mode='max'"):
        rising_then_falling(tmp_path, "hits", **{option: given[option]})


def test_fit_keeps_the_best_by_the_direction_of_a_compiled_metric(tmp_path):
    model = classifier(metrics=[keras.metrics.SparseCategoricalAccuracy(name="hits")])
    keep = Keep(last=1, best=1, metric="hits")

    history = our_fit(model, x=X, y=Y, batch_size=4, epochs=8, logdir=tmp_path, keep=keep)

    scores = history.history["hits"]
    assert scores[0] < max(scores)
    assert Checkpoint.open(tmp_path, "best").step == 11 * (1 + np.argmax(scores))
