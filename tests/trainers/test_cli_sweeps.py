"""A sweep in `runs`, `export` and `plot`."""

import csv
import io
import json
import math
import re
import statistics
import sys

import pytest

from tests.support.logs import write_run
from trainers import Run, set_seed
from trainers.cli import main, plot

# The one lucky seed is in the worse setting.
ACCURACIES = {0.1: [0.9, 0.3, 0.3], 0.001: [0.6, 0.7, 0.8]}


@pytest.fixture
def sweep(tmp_path):
    for rate, accuracies in ACCURACIES.items():
        for seed, accuracy in enumerate(accuracies):
            settings = {"rate": rate, "seed": seed, "net": "=resnet", "step": -2}
            settings["deep"] = rate == 0.1
            train = {"loss": [2, math.nan if accuracy == 0.9 else 1], "epoch": [1, 2]}
            train |= {f"loss/part {number}": [1 / 3] for number in range(6)}
            folder = tmp_path / f"{rate}-{seed}"
            write_run(folder, settings, train=train, eval={"accuracy": [accuracy, 0.25]})
    return tmp_path


def out(capsys, *args):
    assert main(list(map(str, args))) == 0
    return capsys.readouterr().out


def objects(capsys, *args):
    return json.loads(out(capsys, "runs", *args, "--format", "json"), parse_constant=pytest.fail)


def test_seeds_are_one_row_and_sort_by_their_mean(sweep, capsys):
    assert objects(capsys, sweep, "--sort", "accuracy")[0]["run"] == "0.1-0"
    best, worst = objects(capsys, sweep, "--sort", "accuracy", "--seeds")
    assert best["settings"] == {"rate": 0.001, "net": "=resnet", "step": -2, "deep": False}
    assert best["runs"] == ["0.001-0", "0.001-1", "0.001-2"]
    expected = {"mean": 0.5, "std": statistics.stdev(ACCURACIES[0.1]), "count": 3}
    assert worst["metrics"]["eval/accuracy"]["max"] == pytest.approx(expected)
    assert worst["metrics"]["train/loss"]["last"]["mean"] == "NaN"
    rows = out(capsys, "runs", sweep, "--seeds", "--tag", "accuracy").splitlines()
    assert " ".join(rows[-2].split()) == "deep=False, rate=0.001 3 20 0.25 ± 0 0.7 ± 0.1"
    rows = out(capsys, "runs", sweep, "--seeds", "--where", "rate=1e-3").splitlines()
    assert rows[-1].split()[:2] == ["rate=1e-3", "3"]


def test_the_seed_of_the_script_counts_where_the_config_has_none(tmp_path, capsys):
    for name, rate, seed in [("a", 1, 0), ("b", 1, 1), ("c", 2, 0), ("edited", 2, 0)]:
        set_seed(seed)
        with Run(tmp_path / name, {}, config={"rate": rate}, quiet=True) as run:
            for _ in run.steps(1):
                run.log(loss=seed)
    rows = objects(capsys, tmp_path, "--seeds")
    assert [row["runs"] for row in rows] == [["a", "b"], ["c"], ["edited"]]
    assert [row["run"] for row in objects(capsys, tmp_path, "--where", "seed=1")] == ["b"]


@pytest.mark.parametrize(
    ("where", "names"),
    [
        ("rate=1e-3 seed=1", ["0.001-1"]),
        ("rate=0.1 --where seed=1 seed=2", ["0.1-1", "0.1-2"]),
        ("deep=true net==res* seed=0", ["0.1-0"]),
    ],
)
def test_where_selects_the_same_runs_in_each_command(sweep, capsys, where, names):
    args = [sweep, "--where", *where.split()]
    assert [row["run"] for row in objects(capsys, *args)] == names
    points = csv.DictReader(io.StringIO(out(capsys, "export", *args, "--tag", "accuracy")))
    assert sorted({point["run"] for point in points}) == [f"{name}/eval" for name in names]
    pytest.importorskip("matplotlib")
    flags = plot.parse(plot.Flags, [*map(str, args), "--tag", "accuracy"], "plot")
    assert len(plot.draw(flags).axes[0].lines) == len(names)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("runs . --where rat=1", "Did you mean rate?"),
        ("export . --where rate=5", "its values are 0.001, 0.1."),
        ("runs . --where rate", "takes NAME=VALUE"),
        ("runs . --sort acuracy", "Did you mean accuracy?"),
        ("runs . --seed", "Did you mean --seeds?"),
        ("staus .", "Did you mean status?"),
        ("train minst", "Did you mean mnist?"),
        ("train linear --lerning-rate=1", "Did you mean --learning-rate?"),
    ],
)
def test_a_mistake_gets_its_remedy(sweep, capsys, monkeypatch, args, message):
    monkeypatch.chdir(sweep)
    assert main(args.split()) == 1
    assert message in capsys.readouterr().err


def test_csv_has_every_setting_and_no_formula(sweep, capsys):
    row = next(csv.DictReader(io.StringIO(out(capsys, "runs", sweep, "--format", "csv"))))
    expected = {"run": "0.001-0", "step": "20", "config.step": "-2", "net": "'=resnet"}
    assert expected.items() <= row.items()
    assert float(row["train/loss/part 0 min"]) == pytest.approx(1 / 3, rel=1e-7)
    assert [name for name in row if "epoch" in name] == ["train/epoch last"]


@pytest.mark.parametrize("ending", ["csv", "jsonl", "parquet"])
def test_export_adds_the_settings_as_columns(sweep, capsys, ending):
    pandas = pytest.importorskip("pandas")
    write_run(sweep / "other", {"net": 18}, own={"accuracy": [1]})
    path = sweep / f"points.{ending}"
    out(capsys, "export", sweep, "--settings", "--tag", "accuracy", "--output", path)
    read = {"csv": pandas.read_csv, "parquet": pandas.read_parquet}.get(ending)
    frame = read(path) if read else pandas.read_json(path, lines=True)
    means = frame[frame.step == 10].groupby("rate").value.mean()
    assert means.to_dict() == pytest.approx({0.1: 0.5, 0.001: 0.7})
    assert set(frame["config.step"].dropna()) == {-2}
    assert str(frame.net.iloc[-1]) == "18"


def test_a_terminal_gets_one_table_that_names_what_it_leaves_out(sweep, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    shown = re.sub("\x1b.*?m", "", out(capsys, "runs", sweep, "--sort", "train/loss"))
    table, note = shown.split("\n\n")
    assert table.count("0.1-0") == 1
    assert re.match(r" +train/loss +eval/accuracy.*\nrun +step +deep +rate +seed", table)
    assert "train/loss/part 4" in " ".join(note.split())
    assert out(capsys, "runs", sweep, "--all").count("0.33333") == 6 * 12
