import keras
import pytest

from summaries import read_run
from tests.support.toy import steps_of, toy
from trainers import EarlyStopping, ProfilerWindow, ReduceLROnPlateau, WeightHistograms


def scored(logdir, scores, *hooks, **state):
    """A run whose evaluation at step 2n is scores[n - 1]; at odd steps it is the worst yet."""

    def evaluate():
        step = trainer.writer.global_step
        return {"score": 99 if step % 2 else scores[step // 2 - 1]}

    trainer = toy(logdir, evaluate=evaluate, evaluate_every=2, hooks=hooks)
    return trainer


def test_hooks_run_at_log_and_evaluation_steps():
    seen = []

    def hook(report):
        seen.append((report.step, report.epoch, report.train["step"], report.eval is not None))
        assert report.writer.global_step == report.eval_writer.global_step == report.step
        assert report.provisional == (report.step == 7)

    toy(hooks=[hook]).train(steps=7)

    assert seen == [(3, 0, 2, False), (5, 1, 4.5, True), (6, 1, 5, False), (7, 1, 7, True)]


def test_a_last_evaluation_at_a_log_step_doubles_no_point(tmp_path):
    def hook(report):
        report.writer.scalar("always", 1)
        if report.eval:
            report.eval_writer.scalar("evaluated", 1)

    toy(tmp_path, hooks=[hook]).train(steps=6)

    assert steps_of(tmp_path / "train", "always") == [3, 5, 6]
    assert steps_of(tmp_path / "eval", "evaluated") == [5, 6]


def test_a_provisional_call_changes_nothing():
    def hook(report):
        trainer.state["w"].assign([7, 7])
        report.stop()

    trainer = toy(hooks=[hook])

    assert not trainer.train(steps=2).stopped
    assert 7 not in trainer.state["w"].numpy()


def test_early_stopping_counts_across_restarts_and_stays_stopped(tmp_path):
    scores = [5, 3, 4, 2, 2, 6, 1, 0]
    for target in (5, 9, 11, 16, 16):
        report = scored(tmp_path, scores, EarlyStopping("score", 2, "min")).train(steps=target)

    assert (report.step, report.stopped) == (12, True)


def test_the_rate_falls_on_each_plateau_down_to_its_floor(tmp_path):
    optimizer = keras.optimizers.SGD(1.0)
    hook = ReduceLROnPlateau(optimizer, "score", 0.25, 1, "max", min_rate=0.125)

    scored(tmp_path, [1, 2, 2, 3, 1, 1], hook).train(steps=12)

    rates = read_run(tmp_path / "eval").scalars("learning_rate").values
    assert rates.tolist() == [1, 1, 0.25, 0.25, 0.125, 0.125]


def test_a_hook_can_follow_a_training_result():
    report = toy(hooks=[EarlyStopping("train/step", patience=2, mode="min")]).train(steps=50)

    assert report.step == 9


def test_an_unknown_metric_lists_the_known_ones():
    with pytest.raises(ValueError, match="no metric 'los'; this run has eval/loss"):
        toy(hooks=[EarlyStopping("los", 1)]).train(steps=5)


def test_a_scheduled_rate_cannot_be_reduced():
    optimizer = keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(1.0, 10))

    with pytest.raises(ValueError, match="follows a schedule"):
        ReduceLROnPlateau(optimizer, "loss", 0.5, 1)


def test_weight_histograms_count_each_weight(tmp_path):
    layer = keras.layers.Dense(4, name="head")
    layer.build((None, 3))

    toy(tmp_path, hooks=[WeightHistograms(layer, every=6)]).train(steps=12)

    run = read_run(tmp_path / "train")
    (kernel,) = (tag for tag in run.tags if tag.endswith("kernel"))
    assert run.histograms(kernel).steps.tolist() == [6, 12]
    assert run.histograms(kernel).values[0].counts.sum() == 12


@pytest.mark.parametrize("stop", [6, 100], ids=["within the run", "beyond its end"])
def test_the_profiler_window_records_the_steps_ops(stop, tmp_path):
    toy(tmp_path, hooks=[ProfilerWindow(3, stop)]).train(steps=9)

    (profile,) = tmp_path.glob("profile/**/*.xplane.pb")
    assert b"AssignSubVariableOp" in profile.read_bytes()
