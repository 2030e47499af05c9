"""One rule says whether a metric is better low or high."""

import keras
import pytest

from checkpointing import Checkpoint, CheckpointManager, Keep
from checkpointing.internal import metric_mode

LOW = """loss val_loss eval/loss loss/dice reward_loss mae val_mse test/rmse top1_err valLoss
perplexity brier_score false_positives_1 negative_log_likelihood cross_entropy fid_score"""
HIGH = """acc val_accuracy eval/acc@1 top5_acc error_type_accuracy valAcc val_auc_1 mAP mIoU mAP50
f1 rougeL episode_return score val_r2_score"""


@pytest.mark.parametrize(("names", "mode"), [(LOW, "min"), (HIGH, "max")], ids=["low", "high"])
def test_a_name_tells_its_direction_unless_a_mode_is_given(names, mode):
    assert [name for name in names.split() if metric_mode(name) != mode] == []
    assert [metric_mode(names.split()[0], given) for given in ("min", "max")] == ["min", "max"]


def test_the_name_of_each_keras_metric_tells_the_direction_that_keras_gives_it():
    directions = {}
    for cls in (each for each in vars(keras.metrics).values() if isinstance(each, type)):
        for arguments in ((), (0.5,), (2,), (2, [0])):
            try:
                metric = cls(*arguments)
                directions[metric.name] = {"up": "max", "down": "min"}[metric._direction]
                break
            except (TypeError, ValueError, KeyError, AttributeError, IndexError):
                continue
    assert len(directions) > 25
    assert {name: metric_mode(f"val_{name}") for name in directions} == directions


@pytest.mark.parametrize("name", ["speed", "val_mean", "reward_std", "neg_mean_squared_error"])
def test_a_name_that_tells_nothing_is_refused_before_the_folder_is_made(tmp_path, name):
    keep = Keep(best=1, metric=name)
    with pytest.raises(ValueError, match="Give mode='min' or mode='max'"):
        CheckpointManager(tmp_path / "run", {}, keep)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("name", "mode", "best"),
    [("accuracy", None, 2), ("accuracy", "min", 1), ("val_hits", None, 2), ("score", None, 1)],
)
def test_the_best_checkpoint_stays(tmp_path, name, mode, best):
    metrics = [keras.metrics.Recall(name="hits"), keras.metrics.MeanSquaredError(name="score")]
    with CheckpointManager(tmp_path, {"metrics": metrics}, Keep(1, 1, name, mode)) as manager:
        for step, value in enumerate([0.1, 0.9, 0.5], start=1):
            manager.save(step, {name: value})
    reader = CheckpointManager(tmp_path, {}, read_only=True)
    assert (reader.steps, reader.best_step) == ([best, 3], best)


def test_a_folder_that_format_2_ranked_the_wrong_way_loses_nothing_more(tmp_path, monkeypatch):
    def run(scores, mode):
        with CheckpointManager(tmp_path, {}, Keep(2, 1, "accuracy", mode)) as manager:
            for step, score in scores.items():
                manager.save(step, {"accuracy": score})
        return manager.steps

    with monkeypatch.context() as patch:
        patch.setattr("checkpointing.format.manifest.FORMAT", 2)
        assert run({1: 0.1, 2: 0.5, 3: 0.9, 4: 0.6}, "min") == [1, 3, 4]
    with pytest.warns(UserWarning, match="the highest is taken as the best"):
        assert Checkpoint.open(tmp_path, "best").step == 3
    assert CheckpointManager(tmp_path, {}, Keep(3, 1, "accuracy", "min"), True).best_step == 1
    assert run({5: 0.7, 6: 0.7}, None) == run({}, None) == [1, 3, 5, 6]
    assert run({7: 0.7}, None) == [1, 3, 6, 7]
    run({8: 0.7}, "min")
    assert Checkpoint.open(tmp_path, "best").step == 1
