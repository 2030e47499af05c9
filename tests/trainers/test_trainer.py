"""What the Trainer counts, writes and returns."""

import dataclasses
import json
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf

from checkpointing import CheckpointManager, Keep, LockedError
from summaries import read_run
from tests.support.toy import ROWS, files, shuffled, steps_of, toy, weights
from trainers import Evaluator, NonFiniteError, Trainer, TrainingError
from trainers.run import schedule


def saved_steps(logdir):
    return CheckpointManager(logdir / "checkpoints", {}, read_only=True).steps


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_summaries_are_means_since_the_last_one(mode, tmp_path):
    report = toy(tmp_path, mode=mode).train(steps=8)

    series = read_run(tmp_path / "train").scalars("step")
    assert series.steps.tolist() == [3, 6, 8]
    assert series.values.tolist() == [2, 5, 7.5]
    assert (report.step, report.epoch, report.train["step"]) == (8, 1, 7.5)


def test_by_default_it_evaluates_and_saves_at_each_epoch_and_the_last_step(tmp_path):
    toy(tmp_path, keep=Keep(last=None)).train(steps=12)

    assert steps_of(tmp_path / "eval") == saved_steps(tmp_path) == [5, 10, 12]
    assert steps_of(tmp_path / "train", "time/steps_per_second") == [3, 6, 9, 12]
    names = {path.name for path in tmp_path.iterdir()}
    assert names == {
        "train",
        "eval",
        "checkpoints",
        "config.json",
        "train.log",
        "attempts.jsonl",
        "draws.json",
    }


def test_cadences_are_kept_and_may_change_between_restarts(tmp_path):
    toy(tmp_path, evaluate_every=4, save_every=7, keep=Keep(last=None)).train(steps=8)
    toy(tmp_path, evaluate_every=6, save_every=10, keep=Keep(last=None)).train(epochs=3)

    assert steps_of(tmp_path / "eval") == [4, 8, 12, 15]
    assert saved_steps(tmp_path) == [7, 8, 10, 15]


def test_a_timed_save_only_saves(tmp_path, monkeypatch):
    monkeypatch.setattr(schedule, "SAVE_SECONDS", 0)
    monkeypatch.setattr(schedule, "LOOP_SECONDS", 0)
    toy(tmp_path, keep=Keep(last=None)).train(steps=4)

    assert saved_steps(tmp_path) == [1, 2, 3, 4]
    assert (steps_of(tmp_path / "train"), steps_of(tmp_path / "eval")) == ([3, 4], [4])


def test_every_evaluation_competes_for_the_best_checkpoint(tmp_path):
    scores = iter([3, 1, 2, 4])
    keep = Keep(last=1, best=1, metric="score", mode="min")
    toy(tmp_path, evaluate=lambda: {"score": next(scores)}, evaluate_every=2, keep=keep).train(8)

    assert saved_steps(tmp_path) == [4, 8]


def test_a_finished_run_trains_nothing_and_changes_no_file(tmp_path, capsys):
    first = toy(tmp_path)
    expected, before = first.train(steps=8), files(tmp_path)

    again = toy(tmp_path, quiet=False)
    report = again.train(steps=8)

    assert (report.step, report.train, report.eval) == (8, expected.train, expected.eval)
    assert weights(again) == weights(first)
    assert files(tmp_path) == before
    assert "Resumed at step 8, in epoch 2, after batch 3." in (said := capsys.readouterr().err)
    assert "nothing to do" in said


def test_the_last_summary_is_hidden_when_training_continues(tmp_path):
    toy(tmp_path).train(steps=7)
    assert (steps_of(tmp_path / "train"), steps_of(tmp_path / "eval")) == ([3, 6, 7], [5, 7])

    toy(tmp_path).train(steps=10)
    assert (steps_of(tmp_path / "train"), steps_of(tmp_path / "eval")) == ([3, 6, 9, 10], [5, 10])
    assert read_run(tmp_path / "train").scalars("step").values[2] == 8


def test_changes_between_two_calls_are_kept(tmp_path):
    trainer = toy(tmp_path)
    trainer.train(steps=2)
    trainer.state["w"].assign([1000, 1000])

    assert trainer.train(steps=3).eval["loss"] > 1e5


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_the_step_can_log_at_its_own_number(mode, tmp_path):
    def train_step():
        trainer.writer.scalar("inside", trainer.step_tensor)

    trainer = Trainer(train_step, None, {}, logdir=tmp_path, mode=mode)
    trainer.train(steps=12)

    series = read_run(tmp_path / "train").scalars("inside")
    assert series.steps.tolist() == series.values.tolist() == list(range(1, 13))


def test_batches_of_any_structure_reach_the_step():
    words = tf.ragged.constant([["a"], ["b", "c"], ["d", "e", "f"]])
    data = tf.data.Dataset.from_tensor_slices({"words": words, "pair": ([1, 2, 3], [4, 5, 6])})

    def train_step(batch):
        return {"words": tf.size(batch["words"]), "sum": tf.reduce_sum(batch["pair"])}

    report = Trainer(train_step, data.batch(2), {}).train(epochs=1)

    assert report.train == {"words": 3, "sum": 10.5}


def test_without_a_logdir_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    assert toy().train(epochs=2).step == 10
    assert not list(tmp_path.iterdir())


def test_it_trains_off_the_main_thread(tmp_path):
    thread = threading.Thread(target=lambda: toy(tmp_path).train(steps=6))
    thread.start()
    thread.join()

    assert saved_steps(tmp_path) == [5, 6]


def test_a_second_trainer_cannot_take_the_folder(tmp_path):
    def intrude(report):
        with pytest.raises(LockedError):
            toy(tmp_path, config={"other": 1}).train(steps=9)

    toy(tmp_path, hooks=[intrude], config={"mine": 1}).train(steps=2)

    assert json.loads((tmp_path / "config.json").read_text()) == {"mine": 1}


@dataclasses.dataclass
class Config:
    rate: float = 0.1
    shape: tuple = (2, 3)


def test_the_config_is_recorded_once(tmp_path):
    for steps in (4, 8):
        toy(tmp_path, config=Config()).train(steps=steps)

    assert json.loads((tmp_path / "config.json").read_text()) == {"rate": 0.1, "shape": [2, 3]}
    assert read_run(tmp_path / "eval").hparams["rate"] == 0.1
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("events.*"))
    assert written.count(b"session_start_info") == 1


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"config": Config(rate=0.2)}, "config.rate was 0.1 and is now 0.2"),
        ({"mode": "eager"}, 'mode was "graph" and is now "eager"'),
        ({"seed": 1}, "seed was 0 and is now 1"),
    ],
)
@pytest.mark.filterwarnings("ignore:The data at step")
def test_changed_settings_are_refused_unless_allowed(change, shown, tmp_path):
    toy(tmp_path, config=Config()).train(steps=4)
    before, options = files(tmp_path), {"config": Config()} | change

    with pytest.raises(TrainingError, match=shown):
        toy(tmp_path, **options).train(steps=8)
    assert files(tmp_path) == before

    toy(tmp_path, allow_changes=True, **options).train(steps=6)
    assert toy(tmp_path, **options).train(steps=8).step == 8


def diverging(logdir, **options):
    def train_step():
        return {"fine": 1.0, "loss": 1 / tf.cast(27 - trainer.step_tensor, tf.float32)}

    trainer = Trainer(train_step, None, {}, logdir=logdir, save_every=10, log_every=10, **options)
    return trainer


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_non_finite_result_names_the_key_the_step_and_the_checkpoint(mode, tmp_path):
    with pytest.raises(NonFiniteError, match=r"inf for 'loss' at step 27\..*checkpoint is step 20"):
        diverging(tmp_path, mode=mode).train(steps=50)

    assert saved_steps(tmp_path) == steps_of(tmp_path / "train") == [10, 20]
    assert "'loss' at step 27" in (tmp_path / "train.log").read_text()


def test_a_key_can_be_exempt_from_the_finite_check(tmp_path):
    assert diverging(tmp_path, allow_non_finite=["loss"]).train(steps=50).step == 50


def test_a_non_finite_weight_is_never_saved(tmp_path):
    w = tf.Variable(1.0)

    def train_step():
        w.assign(w * 1e10)
        return {"loss": 0.0}

    with pytest.raises(NonFiniteError, match=r"^w is not finite after step 4.*is step 2"):
        Trainer(train_step, None, {"w": w}, logdir=tmp_path, save_every=2).train(steps=9)
    assert saved_steps(tmp_path) == [2]


def test_a_layer_that_is_frozen_after_building_may_hold_infinity(tmp_path):
    mask = keras.layers.Dense(2, bias_initializer=keras.initializers.Constant(-np.inf))
    mask.build((None, 2))
    mask.trainable = False
    trainer = Trainer(lambda: {}, None, {"mask": mask}, logdir=tmp_path)

    trainer.train(steps=1)
    mask.trainable = True
    with pytest.raises(NonFiniteError, match="mask/bias"):
        trainer.train(steps=2)
    assert saved_steps(tmp_path) == [1]


def failing_once(at):
    failed = []

    def hook(report):
        if report.step == at and not failed:
            failed.append(True)
            raise ZeroDivisionError

    return hook


def test_an_exception_in_the_step_leaves_events_flushed_and_the_folder_free(tmp_path):
    def train_step():
        tf.debugging.assert_less(trainer.step_tensor, tf.constant(5, tf.int64))
        return {"loss": 1.0}

    trainer = Trainer(train_step, None, {}, logdir=tmp_path, log_every=2)
    with pytest.raises(tf.errors.InvalidArgumentError):
        trainer.train(steps=9)

    assert steps_of(tmp_path / "train") == [2, 4]
    CheckpointManager(tmp_path / "checkpoints", {}).close()


def test_after_an_exception_the_same_trainer_goes_back_to_its_checkpoint(tmp_path):
    def data():
        return lambda epoch: shuffled()

    unbroken = toy(None, data)
    unbroken.train(steps=12)
    trainer = toy(tmp_path, data, hooks=[failing_once(at=9)])
    with pytest.raises(ZeroDivisionError):
        trainer.train(steps=12)
    trainer.train(steps=12)

    assert weights(trainer) == weights(unbroken)
    assert steps_of(tmp_path / "train") == [3, 6, 9, 12]


def test_after_an_exception_without_a_checkpoint_it_refuses_to_go_on():
    trainer = toy(hooks=[failing_once(at=3)])
    with pytest.raises(ZeroDivisionError):
        trainer.train(steps=12)

    with pytest.raises(TrainingError, match="no checkpoint to go back to"):
        trainer.train(steps=12)


def nothing(batch):
    return {}


@pytest.mark.parametrize(
    ("arguments", "options", "target", "message"),
    [
        ((nothing, (ROWS, ROWS), {}), {}, {}, "from_tensor_slices"),
        ((nothing, 3, {}), {}, {}, "data is a int"),
        ((nothing, [], {}), {}, {}, "no batches for epoch 0"),
        ((nothing, iter([1]), {}), {}, {}, "read only once"),
        ((nothing, None, []), {}, {}, "state is a list"),
        ((nothing, None, {"trainer": tf.Module()}), {}, {}, "the Trainer's own"),
        ((None, None, {}), {}, {}, "train_step needs a callable"),
        ((lambda _: tf.constant(1.0), None, {}), {}, {}, "return scalars by name"),
        ((lambda _: {"x": tf.ones(2)}, None, {}), {}, {}, r"shape \(2,\) for 'x'"),
        ((lambda _: {"x": "text"}, None, {}), {"mode": "eager"}, {}, "return a real scalar"),
        ((nothing, None, {}), {"mode": "fast"}, {}, "eager, graph, xla"),
        ((nothing, None, {}), {"log_every": 0}, {}, "log_every is 0"),
        ((nothing, None, {}), {"config": {"f": object()}}, {}, "config cannot be stored"),
        ((nothing, None, {}), {"keep": Keep(3, 1, "x", "min")}, {}, "no metric 'x'"),
        ((nothing, None, {}), {}, {"epochs": 1}, "never ends"),
        ((nothing, None, {}), {}, {"epochs": 1, "steps": 1}, "either steps= or epochs="),
        ((nothing, None, {}), {}, {"steps": np.float32(1.5)}, "whole number"),
    ],
)
def test_mistakes_are_explained(arguments, options, target, message):
    with pytest.raises((TypeError, ValueError, TrainingError), match=message):
        Trainer(*arguments, **options).train(**target or {"steps": 2})


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_result_of_any_real_dtype_is_taken(mode):
    dtypes = tf.bfloat16, tf.float16, tf.uint8, tf.bool
    trainer = Trainer(lambda: {d.name: tf.cast(1, d) for d in dtypes}, None, {}, mode=mode)

    assert trainer.train(2).train == {dtype.name: 1 for dtype in dtypes}


def test_many_trainers_set_off_no_retracing_warning(caplog):
    for _ in range(6):
        Trainer(lambda batch: {}, [np.zeros(1)], {}, evaluate=Evaluator(nothing, [ROWS])).train(1)

    assert "retracing" not in caplog.text


def logs_through_tensorflow(logdir, mode):
    def train_step():
        tf.summary.scalar("library", trainer.step_tensor)

    trainer = Trainer(train_step, None, {}, logdir=logdir, mode=mode)
    trainer.train(3)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_tf_summary_calls_in_the_step_are_logged(mode, tmp_path):
    logs_through_tensorflow(tmp_path, mode)

    series = read_run(tmp_path / "train").scalars("library")
    assert series.steps.tolist() == series.values.tolist() == [1, 2, 3]


def test_under_xla_tf_summary_calls_get_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="tf.summary, which logs nothing under XLA"):
        logs_through_tensorflow(tmp_path, "xla")
