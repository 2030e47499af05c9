from pathlib import Path

import numpy as np
import pytest

from tests.trainers.datasets.test_table import SAVED
from tests.trainers.models.cases import Case
from trainers import cli, models
from trainers.datasets import table


def rows(folder):
    (folder / "rows.csv").write_text("X3;x1;x2\n0;1;0\n")  # -2 + 0.5
    return [str(folder / "rows.csv")]


def found_the_coefficients(runs):
    tags = ["weights/x1", "weights/x2", "weights/x3", "bias"]
    actual = [runs["train"].scalars(tag).values[-1] for tag in tags]
    return np.allclose(actual, [-2, 4, 1, 0.5], atol=0.01, rtol=0)


CASE = Case(
    config={},
    steps=200,
    learned=found_the_coefficients,
    tags={"train/loss": "scalar", "train/weights/x1": "scalar", "eval/loss": "scalar"},
    predict=rows,
    prints=r"^-1\.(49|5)",
)


@pytest.mark.filterwarnings("ignore::trainers.ResumeWarning")
def test_predict_needs_only_the_features_and_other_data_is_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("a.csv").write_text("id;area;rooms;price\n7;1.000;1;2.003\n3;900;2;1.806\n5;800;1;1.603\n")
    flags = "--data a.csv --drop id --decimal , --learning-rate 0.5 --allow-changes"
    train = f"train linear {flags} --steps"
    assert cli.main([*train.split(), "400"]) == 0
    capsys.readouterr()

    assert cli.main(["predict", "runs/linear", str(SAVED / "blank-target-predict.csv")]) == 0
    actual = np.array(capsys.readouterr().out.split(), float)
    np.testing.assert_allclose(actual, [2410, 1706, 1986], rtol=1e-3)  # 2 area + 3 rooms

    Path("a.csv").write_text("id;area;rooms;price\n7;10;1;23\n3;9;2;24\n5;8;1;19\n")
    assert cli.main([*train.split(), "410"]) == 1
    assert "stepkeeper: This data differs in its mean, scale from" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["boston_house_prices.csv", "winequality-white.csv"])
def test_comes_within_two_percent_of_least_squares(name, real_data, tmp_path, capsys):
    linear, path = models.load("linear"), real_data / "regression" / name
    trainer = models.make_trainer("linear", linear.Config(path), logdir=tmp_path)
    report = trainer.train(**linear.TARGET)
    assert cli.main(["predict", str(tmp_path), str(path)]) == 0

    values = table.read(path).values
    x, y = np.column_stack([values[:, :-1], np.ones(len(values))]), values[:, -1]
    least = np.mean((x @ np.linalg.lstsq(x, y)[0] - y) ** 2)
    error = np.mean((np.array(capsys.readouterr().out.split(), float) - y) ** 2)
    assert least <= error <= 1.02 * least
    assert report.eval["loss"] == pytest.approx(error, rel=1e-4)


def prices():
    """A share's open, high and low prices, and its close."""
    rng = np.random.default_rng(0)
    start = 100 + np.cumsum(rng.normal(scale=3, size=2000))
    close, (above, below) = start + rng.normal(size=2000), rng.exponential(0.5, (2, 2000))
    return start, np.maximum(start, close) + above, np.minimum(start, close) - below, close


def sums_with_a_typo():
    """In one row alone, the third column is not the sum of the first two."""
    a, b, noise = np.random.default_rng(0).normal(size=(3, 40_000))
    return a, b, a + b + (np.arange(len(a)) == 7), a + noise


def one_row_more_than_a_batch():
    columns = np.random.default_rng(0).normal(size=(21, 65))
    return *columns[1:], columns.sum(axis=0)


def train_on(columns, folder):
    np.savetxt(folder / "a.csv", np.column_stack(columns), delimiter=",")
    return cli.main(f"train linear --data {folder}/a.csv --logdir {folder}/run".split())


@pytest.mark.parametrize(
    "make",
    [
        prices,
        pytest.param(sums_with_a_typo, marks=pytest.mark.slow),
        pytest.param(one_row_more_than_a_batch, marks=pytest.mark.slow),
    ],
)
def test_default_flags_reach_least_squares_on_hard_tables(make, tmp_path, capsys):
    *features, y = make()
    assert train_on([*features, y], tmp_path) == 0
    capsys.readouterr()
    assert cli.main(["predict", str(tmp_path / "run")]) == 0

    weights = np.array(capsys.readouterr().out.split()[1::2], float)
    x = np.column_stack([*features, np.ones(len(y))])
    least = np.mean((x @ np.linalg.lstsq(x, y)[0] - y) ** 2)
    assert np.mean((x @ weights - y) ** 2) <= 1.005 * least


def test_a_table_beyond_float32_fails_and_says_so_each_time(tmp_path, capsys):
    start, seconds = np.random.default_rng(0).uniform(0, [[1e9], [30]], (2, 2000))
    for _ in range(2):
        assert train_on([start, start + seconds, seconds], tmp_path) == 1
        assert "coefficients are not the best" in capsys.readouterr().err
