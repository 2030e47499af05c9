import csv
import io
import json
import math
import subprocess
import sys

import pytest

from summaries import SummaryWriter, read_runs, to_frame
from tests.support.logs import write_run
from trainers.cli import main


def export(capsys, *args):
    assert main(["export", *map(str, args)]) == 0
    return capsys.readouterr().out


def rows(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


@pytest.mark.parametrize("ending", ["csv", "jsonl", "parquet"])
def test_pandas_reads_back_every_point(tmp_path, capsys, ending):
    pandas = pytest.importorskip("pandas")
    write_run(
        tmp_path / "a", {}, train={'a,"b"\nλ': [0.1, -2], "x": range(12_000)}, eval={"x": [3]}
    )
    path = tmp_path / "new" / f"points.{ending}"
    assert export(capsys, tmp_path, "--output", path) == ""
    read = {
        "csv": lambda: pandas.read_csv(path),
        "jsonl": lambda: pandas.DataFrame(map(json.loads, path.read_text().splitlines())),
        "parquet": lambda: pandas.read_parquet(path),
    }
    expected = to_frame(read_runs(tmp_path))
    assert len(expected) == 12_003
    pandas.testing.assert_frame_equal(read[ending](), expected, rtol=1e-15, atol=0)


def test_filters_take_patterns_and_the_folders_inside_a_run(tmp_path, capsys):
    for name in ("a[1]", "b"):
        write_run(tmp_path / name, {}, train={"loss": [1], "rate": [2]}, eval={"loss": [3]})
    kept = rows(export(capsys, tmp_path, "--run", "a[1]", "--tag", "l*"))
    assert [(r["run"], r["value"]) for r in kept] == [
        ("a[1]/eval", "3.0"),
        ("a[1]/train", "1.0"),
    ]


@pytest.mark.parametrize("tag", ["eval/loss", "eval/*"])
def test_a_tag_may_be_named_with_its_folder_as_in_runs(tmp_path, capsys, tag):
    write_run(tmp_path / "a", {}, train={"loss": [1]}, eval={"loss": [3]})
    for root in (tmp_path, tmp_path / "a"):
        assert [row["value"] for row in rows(export(capsys, root, "--tag", tag))] == ["3.0"]


@pytest.mark.parametrize("name", ["x.xlsx", "x.JSON", "x.tsv", "x.csv.gz"])
def test_a_name_that_promises_another_format_is_refused(tmp_path, capsys, name):
    write_run(tmp_path, {}, own={"x": [1]})
    assert main(["export", str(tmp_path), "--output", str(tmp_path / name)]) == 1
    assert ".csv" in capsys.readouterr().err
    assert not (tmp_path / name).exists()
    export(capsys, tmp_path, "--output", tmp_path / name, "--format", "csv")
    export(capsys, tmp_path, "--output", tmp_path / "x.txt")
    assert (tmp_path / name).read_text() == (tmp_path / "x.txt").read_text()


def test_formulas_stay_text_and_negative_numbers_stay_numbers(tmp_path, capsys):
    tags = ["\t1", " =1", "+1", "-1", "=1+1", "@a"]
    write_run(tmp_path / "=run", {}, own={tag: [-1] for tag in tags})
    exported = [(row["run"], row["tag"], row["value"]) for row in rows(export(capsys, tmp_path))]
    assert exported == [("'=run", f"'{tag}", "-1.0") for tag in tags]


def test_json_stays_valid_with_non_finite_values(tmp_path, capsys):
    write_run(tmp_path, {}, own={"x": [math.nan, -math.inf]})
    lines = export(capsys, tmp_path, "--format", "jsonl").splitlines()
    assert [json.loads(line)["value"] for line in lines] == ["NaN", "-Infinity"]


def test_abandoned_points_come_only_with_raw(tmp_path, capsys):
    for value in (1, 2):
        with SummaryWriter(tmp_path) as writer:
            writer.load_state_dict({})
            writer.scalar("x", value)
    assert [row["value"] for row in rows(export(capsys, tmp_path))] == ["2.0"]
    assert [row["value"] for row in rows(export(capsys, tmp_path, "--raw"))] == ["1.0", "2.0"]


def test_input_and_output_can_be_urls(tmp_path, capsys, monkeypatch):
    fsspec = pytest.importorskip("fsspec")
    monkeypatch.chdir(tmp_path)
    url = f"memory://{tmp_path.name}"
    with SummaryWriter(f"{url}/a") as writer:
        writer.scalar("x", 1)
    export(capsys, url, "--output", f"{url}/points.csv")
    with fsspec.open(f"{url}/points.csv", "rt") as file:
        assert [row["run"] for row in rows(file.read())] == ["a"]
    assert not list(tmp_path.iterdir())


def test_a_reader_that_leaves_early_is_no_error(tmp_path):
    write_run(tmp_path, {}, own={"x": range(20_000)})
    code = "import sys; from trainers.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", code, "export", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"run,tag,step,wall_time,value\n"
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)
