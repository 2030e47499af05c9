import math
import re
import subprocess
import sys
import warnings

import pytest

from checkpointing import CheckpointManager, Keep
from tests.support.logs import write_run
from trainers.cli import main


@pytest.fixture
def root(tmp_path):
    for name, rate, losses, accuracy in [("a", 0.1, [3, 1, 2], 0.5), ("b", 1, [4, math.nan], 0.75)]:
        train, test = {"loss": losses, "time/rate": [9]}, {"accuracy": [accuracy, 0.25]}
        write_run(tmp_path / name, {"rate": rate, "batch": 8}, train=train, eval=test)
    return tmp_path


def table(capsys, *args):
    assert main(["runs", *map(str, args)]) == 0
    return [line.split() for line in capsys.readouterr().out.splitlines() if line.strip("─- ")]


def test_a_trainers_folder_is_one_row_with_the_hparams_that_differ(root, capsys):
    assert table(capsys, root) == [
        ["eval/accuracy", "eval/accuracy", "train/loss", "train/loss"],
        ["run", "step", "rate", "last", "max", "last", "min"],
        ["a", "30", "0.1", "0.25", "0.5", "2", "1"],
        ["b", "20", "1", "0.25", "0.75", "nan", "4"],
    ]


def test_the_root_may_be_the_run_itself_and_hold_its_hparams(root, capsys):
    write_run(root / "a", {"note": "x"}, own={})
    assert table(capsys, root / "a", "--tag", "loss")[2:] == [["a", "30", "2", "1"]]
    assert table(capsys, root, "--tag", "loss")[2] == ["a", "30", "x", "0.1", "2", "1"]


def test_a_metrics_direction_is_that_of_the_checkpoints_and_sorting_needs_one(tmp_path, capsys):
    for name, speed in (("a", 1), ("b", 2)):
        write_run(tmp_path / name, {}, train={"loss": [1]}, eval={"speed": [speed]})
    assert main(["runs", str(tmp_path), "--sort", "speed"]) == 1
    assert "--minimize or --maximize" in capsys.readouterr().err
    keep = Keep(best=1, metric="val_speed", mode="max")
    with CheckpointManager(tmp_path / "a/checkpoints", {}, keep) as manager:
        manager.save(1)
    assert [row[0] for row in table(capsys, tmp_path, "--sort", "speed")[2:]] == ["b", "a"]


def test_runs_are_sorted_by_keras_name_for_a_metric_that_tag_leaves_out(tmp_path, capsys):
    for name, loss in (("a", 2), ("b", 1)):
        write_run(tmp_path / name, {}, train={"speed": [1]}, eval={"epoch_loss": [loss]})
    rows = table(capsys, tmp_path, "--sort", "val_loss", "--tag", "speed")
    assert [row[0] for row in rows[2:]] == ["b", "a"]


def test_runs_are_chosen_and_sorted_and_the_direction_can_be_set(root, capsys):
    assert [row[0] for row in table(capsys, root, "--sort", "accuracy")[2:]] == ["b", "a"]
    rows = table(capsys, root, "--run", "a*", "--tag", "train/loss", "--maximize", "loss")
    assert rows[1:] == [["run", "step", "last", "max"], ["a", "30", "2", "3"]]


@pytest.mark.parametrize("width", [40, 80])
def test_a_terminal_gets_every_number_in_tables_that_fit(tmp_path, capsys, monkeypatch, width):
    numbers = []
    for n, name in enumerate(["a", "b" * 60]):
        curves = {f"{name[0]}/metric number {i}": [9 * n + i / 7 + 1e-3] for i in range(9)}
        write_run(tmp_path / name, {"data": "/data" * 20 * n}, own=curves)
        numbers += [f"{value:.5g}" for (value,) in curves.values()]
    assert len(table(capsys, tmp_path)) == 4  # into a pipe, each run is one line
    monkeypatch.setenv("COLUMNS", str(width))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert main(["runs", str(tmp_path)]) == 0
    shown = re.sub("\x1b.*?m", "", capsys.readouterr().out)
    assert max(map(len, shown.splitlines())) <= width
    assert [shown.split().count(number) for number in numbers] == [2] * 18


def test_names_are_shown_literally(tmp_path, capsys):
    write_run(tmp_path / "[red]", {}, own={"a\x1b[0m": [1]})
    rows = table(capsys, tmp_path)
    assert (rows[0][0], rows[2][0]) == (r"a\x1b[0m", "[red]")


@pytest.mark.parametrize("command", ["runs", "export", "plot"])
def test_mistakes_get_one_line(root, capsys, command):
    (root / "empty").mkdir()
    cases = [([root / "no"], "no folder"), ([root / "empty"], "no event files")]
    for args, message in [*cases, ([root, "--tag", "los"], "loss, ")]:
        assert main([command, *map(str, args)]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line


def test_reading_commands_do_not_import_tensorflow(root):
    pytest.importorskip("matplotlib")
    code = (
        "import sys; from trainers.cli import main\n"
        "assert not any(main([command, '.']) for command in ('runs', 'export', 'plot'))\n"
        "assert not main(['thin', 'a', '--output', 'small'])\n"
        "assert 'tensorflow' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=root, check=True, capture_output=True)


def test_thin_says_what_it_kept(root, capsys):
    assert main(["thin", str(root / "a"), "--output", str(root / "small"), "--points", "2"]) == 0
    assert capsys.readouterr().out == "eval: kept 2 of 2 points\ntrain: kept 4 of 5 points\n"
    assert table(capsys, root / "small")[2] == ["small", "30", "0.25", "0.5", "2", "2"]


def test_a_tag_that_matches_nothing_gets_a_plain_list(root, capsys):
    assert main(["runs", str(root), "--tag", "acuracy"]) == 1
    assert "there are accuracy, eval/accuracy, loss, " in capsys.readouterr().err


def test_the_folder_of_all_runs_in_place_of_one_names_those_in_it(root, capsys):
    (root / "a/config.json").write_text("{}")
    assert main(["predict", str(root)]) == 1
    assert capsys.readouterr().err.endswith(f"The runs in it are {root / 'a'}.\n")


def test_diff_has_the_flag_that_its_warning_names_for_the_hidden_points(tmp_path, capsys):
    tf = pytest.importorskip("tensorflow")
    for attempt, steps in enumerate((5, 2)):
        writer = tf.summary.create_file_writer(str(tmp_path), filename_suffix=str(attempt))
        with writer.as_default():
            for step in range(steps):
                tf.summary.scalar("loss", 1.0, step=step)
        writer.close()
    command = ["diff", str(tmp_path), str(tmp_path)]
    with pytest.warns(UserWarning, match="2 points .*--raw"):
        main(command)
    with warnings.catch_warnings(action="error"):
        assert main([*command, "--raw"]) == 0
