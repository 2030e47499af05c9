"""`stepkeeper train`, `evaluate`, `predict` and `benchmark`."""

import gzip
import json
import os
import pty
import re
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
import tensorflow as tf

from checkpointing import Checkpoint, CheckpointManager
from summaries import read_run
from tests.support.jobs import ROOT, STEPKEEPER, started, wait_until
from tests.support.toy import files, shuffled, toy
from trainers import TrainingError, cli, models, set_seed
from trainers.cli import launch
from trainers.datasets import download, idx
from trainers.run import console


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(command):
    return cli.main(command.split())


def test_help_and_the_readers_do_not_import_tensorflow():
    program = (
        "import sys, summaries; from trainers import cli\n"
        "summaries.SummaryWriter('run', max_queue=0).scalar('x', 1)\n"
        "for command in ['--help', 'train --help', 'runs .', 'export .']:\n"
        "    assert not cli.main(command.split())\n"
        "assert 'tensorflow' not in sys.modules"
    )
    shown = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )

    assert all(f"  {name} " in shown.stdout for name in [*cli.COMMANDS, *models.MODELS])


@pytest.mark.parametrize("name", models.MODELS)
def test_a_models_help_lists_its_settings(name, capsys):
    with pytest.raises(SystemExit):
        run(f"train {name} --help")

    shown = capsys.readouterr().out
    assert all(f"{field.replace('_', '-')}" in shown for field in vars(models.load(name).Config()))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("trian", "no command 'trian'"),
        ("train resnet", "no model 'resnet'"),
        ("train linear --stpes 3", "--stpes"),
        ("train linear --steps many", "--steps"),
        ("train linear --steps 1 --epochs 1", "not both"),
        ("train linear --batch-size 0", "--batch-size is 0"),
        ("train linear --device abacus", "'abacus' is not a device"),
        ("train linear --device gpu:99", "no device 'gpu:99'; use one of auto, cpu"),
        ("train linear --target z", "no column 'z'"),
        ("train mnist --data nowhere", "nowhere"),
        ("train gan --strategy mirrored", "one device only"),
        ("train lagrange --download", "no data to download"),
        ("train --steps 3 linear", "start with linear"),
        ("train linear 3", "'3' is one too many"),
        ("train linear --steps 1.5", "--steps takes a whole number. See"),
        ("train linear --mode fast", "--mode takes eager or graph or xla"),
        ("train mnist --filters 8", "--filters takes 2 values, each a whole number"),
        ("train linear --max-time 230", "such as 3h50m"),
        ("train mnist --filters 8 0", "--filters is (8, 0); give numbers above 0"),
        ("train mnist --dropout 1", "--dropout is 1.0"),
        ("train linear --drop x1", "name one with --data"),
        ("predict nowhere", "There is no folder nowhere"),
        ("predict .", ". has no config.json"),
        (f"predict {sys.executable} runs/mnist", "is a file; first give the folder of a run"),
        ("predict --step 3 runs/mnist", "Name the run before --step"),
        ("evaluate", "RUN is missing"),
        ("evaluate . --step last", "--step takes a whole number or best or latest"),
        ("evaluate nowhere --follow --step 3", "leave --step out"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(command, message, capsys, tmp_path):
    assert run(command) == 1

    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: None, "train-images"),
        (lambda content: content[:5000], "cut short"),
        (lambda content: b"<html></html>", "web page"),
    ],
)
def test_a_bad_idx_file_is_named(damage, cause, tmp_path, capsys):
    (path,) = shutil.copytree(idx.SAMPLE, tmp_path / "data").glob("train-images*")
    content = damage(gzip.decompress(path.read_bytes()))
    path.unlink() if content is None else path.write_bytes(content)

    assert run("train mnist --data data") == 1

    (line,) = capsys.readouterr().err.splitlines()
    assert "train-images" in line
    assert cause in line


def test_changed_settings_need_a_flag(capsys):
    assert run("train linear --steps 5") == 0
    assert re.search(r"^Device: (the CPU|gpu:\d)", capsys.readouterr().err, re.MULTILINE)
    assert run("train linear --steps 9 --learning-rate 0.01") == 1
    assert "learning_rate was 0.1 and is now 0.01" in capsys.readouterr().err

    assert run("train linear --steps 9 --learning-rate 0.01 --allow-changes") == 0
    assert read_run("runs/linear/eval").hparams["learning_rate"] == 0.01


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    logdir = tmp_path_factory.mktemp("runs") / "linear"
    assert run(f"train linear --steps 6 --save-every 2 --logdir {logdir}") == 0
    return logdir


def test_predict_takes_a_step(finished, capsys):
    shown = []
    for flag in ["", "--step 6", "--step 2"]:
        assert run(f"predict {finished} {flag}") == 0
        shown.append(capsys.readouterr())

    assert shown[0] == shown[1]
    assert shown[2].err.startswith("Using linear at step 2, on ")
    assert shown[2].out != shown[0].out


def test_predict_and_evaluate_take_an_average_of_checkpoints(finished, capsys):
    def weights(arguments):
        assert run(f"predict {arguments}") == 0
        return np.array(capsys.readouterr().out.split()[1::2], float)

    each = [weights(f"{finished} --step {step}") for step in (2, 4, 6)]
    assert run(f"checkpoints average {finished} --output mean") == 0
    assert run("evaluate mean") == 0
    assert "step\t6\nloss\t" in capsys.readouterr().out
    np.testing.assert_allclose(weights("mean"), np.mean(each, axis=0), atol=1e-4)


def test_predict_reads_its_checkpoint_once(finished, monkeypatch):
    opened, open_ = [], CheckpointManager._open
    monkeypatch.setattr(CheckpointManager, "_open", lambda *a: opened.append(a) or open_(*a))
    assert (run(f"predict {finished}"), len(opened)) == (0, 1)


def test_a_run_that_is_out_of_time_goes_on_with_the_same_command(finished, capsys):
    assert run("train linear --steps 6 --max-time 0.001s") == 0
    assert "step\t6" not in capsys.readouterr().out
    assert run("train linear --steps 6 --max-time 1d3h50m --reopen") == 0

    differences = Checkpoint.open("runs/linear").differences(Checkpoint.open(finished))
    assert not [key for key in differences if key.startswith("model")]


def test_another_models_folder_is_refused(finished, capsys):
    assert run(f"train lagrange --logdir {finished} --allow-changes") == 1
    assert "holds a run of linear" in capsys.readouterr().err


def test_a_mistyped_run_is_told_its_neighbours(finished, capsys):
    assert run(f"evaluate {finished}r") == 1
    assert f"The runs beside it are {finished}." in capsys.readouterr().err


@pytest.mark.parametrize(
    "damage", [{"batch_size": "64"}, {"seed": None}, {"model": []}, {"data": 3}, {"drop": "x"}]
)
def test_a_wrong_type_in_config_json_is_named(finished, damage, tmp_path, capsys):
    recorded = json.loads((finished / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(recorded | damage))

    assert run("evaluate .") == 1

    assert f"config.json gives {next(iter(damage))} as" in capsys.readouterr().err


def test_a_run_from_before_a_setting_existed_resumes_with_its_default(capsys):
    recorded = {"model": "lagrange", "seed": 0, "start": [-0.6, 0.2], "learning_rate": 0.04}
    lagrange = models.load("lagrange")
    set_seed(0)
    lagrange.build(lagrange.Config(), config=recorded, logdir="old", hooks=[]).train(steps=1)

    with pytest.raises(TrainingError, match="gains was absent"):
        models.make_trainer("lagrange", lagrange.Config(gains=(1, 2)), logdir="old").train(steps=2)
    assert run("train lagrange --start 0 0 --logdir old --allow-changes") == 1
    assert "has start [-0.6, 0.2], which cannot change" in capsys.readouterr().err
    models.make_trainer("lagrange", lagrange.Config(), logdir="old", hooks=[]).train(steps=2)


def test_the_version_is_the_projects(capsys):
    assert run("--version") == 0
    assert re.match(r"stepkeeper \d+\.\d+\S*\ntensorflow", capsys.readouterr().out)


def test_an_evaluator_task_is_told_to_follow_and_does_not_train(monkeypatch, capsys, tmp_path):
    task = {"type": "evaluator", "index": 0}
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": {}, "task": task}))

    assert run("train linear --strategy multi-worker") == 1

    assert "evaluate RUN --follow" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("made", "message"),
    [
        (["trainers.py"], "trainers.py hides Stepkeeper's package `trainers`"),
        (["summaries/__init__.py"], "summaries hides Stepkeeper's package `summaries`"),
        (["checkpointing.py", "checkpointing-1.dist-info/METADATA"], "pip uninstall checkpointing"),
        (["summaries/notes.txt"], None),
    ],
)
def test_the_command_says_what_hides_its_packages(made, message, tmp_path):
    for name in made:
        (path := tmp_path / "mine" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("Version: 1\n")
    shutil.copy(launch.__file__, tmp_path / "stepkeeper_launch.py")  # As the wheel does.
    program = "import stepkeeper_launch, sys; sys.exit(stepkeeper_launch.main())"
    paths = {"PYTHONPATH": os.pathsep.join([str(tmp_path / "mine"), str(ROOT)])}

    done = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | paths, capture_output=True, text=True
    )

    assert done.returncode == bool(message)
    assert message in done.stderr if message else "usage" in done.stdout


def test_data_is_downloaded_only_when_asked_for(tmp_path, monkeypatch):
    (table := tmp_path / "table.csv").write_text("a,b\n1,2\n2,4\n")
    asked = []
    monkeypatch.setattr(download, "fetch", lambda name: asked.append(name) or table)

    assert (run("train linear --steps 1 --logdir generated"), asked) == (0, [])
    assert (run("train linear --steps 1 --download"), asked) == (0, ["wine"])
    assert json.loads((tmp_path / "runs/linear/config.json").read_text())["data"] == str(table)
    assert run("train linear --steps 1 --download --data colors --logdir other") == 0
    assert asked == ["wine", "colors"]


@pytest.mark.long
def test_a_follower_evaluates_checkpoints_as_they_appear(tmp_path):
    folder = tmp_path / "runs/linear"
    assert run("train linear --steps 10 --evaluate-every 10") == 0
    with started([*STEPKEEPER, "evaluate", folder, "--follow"], stdout=subprocess.PIPE) as follower:
        assert follower.stdout.readline() == "step\t10\n"
        assert run("train linear --steps 30 --evaluate-every 10 --save-every 10") == 0
        before = {path: data for path, data in files(folder).items() if "follow" not in path.parts}
        wait_until(
            lambda: (
                "loss" in (r := read_run(folder / "follow")).tags and len(r.scalars("loss")) == 3
            )
        )

    assert run(f"evaluate {folder} --follow --timeout 0") == 0  # Has nothing to add.
    theirs, ours = (read_run(folder / side).scalars("loss") for side in ("follow", "eval"))
    assert theirs.steps.tolist() == [10, 20, 30]
    assert theirs.values.tolist() == ours.values.tolist()
    assert before.items() <= files(folder).items()


def test_progress_is_plain_lines_when_not_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(console, "_LINE_SECONDS", 0)
    monkeypatch.setattr(console, "_BAR_SECONDS", 0)
    toy(quiet=False).train(epochs=2)

    shown = capsys.readouterr().err
    assert re.search(r"^step 9/10  [\d.]+ steps/s  0:00:0\d left  loss ", shown, re.MULTILINE)
    assert "\x1b" not in shown


def test_progress_is_a_bar_on_a_terminal(monkeypatch):
    monkeypatch.setattr(console, "_BAR_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    screen, device = pty.openpty()
    shown = bytearray()

    def read():
        while not shown.endswith(b"the end"):
            shown.extend(os.read(screen, 4096))

    (reader := threading.Thread(target=read, daemon=True)).start()
    with open(device, "w", encoding="utf-8") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        toy(quiet=False).train(epochs=2)
        print("the end", end="", file=terminal, flush=True)
        reader.join(60)
    os.close(screen)

    assert re.search(r"━.*step 9/10 .* steps/s .* left", shown.decode())


def test_a_slow_skip_shows_progress_and_the_faster_form(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(console, "_SLOW_SKIP_SECONDS", 0)
    monkeypatch.setattr(console, "_LINE_SECONDS", 0)

    def replayed():
        return lambda epoch: (batch for batch in shuffled().repeat())

    for steps in (600, 601):
        toy(tmp_path, replayed, log_every=600, quiet=False).train(steps=steps)

    shown = capsys.readouterr().err
    assert "function of the epoch" in shown
    assert re.search(r"skipped 51\d/600 batches", shown)


def test_benchmark_gives_rates_for_each_mode(capsys):
    assert run("benchmark linear --seconds 0.02 --format json") == 0

    rows = json.loads(capsys.readouterr().out)
    assert [(row["mode"], row["batch_size"]) for row in rows] == [
        ("eager", 64),
        ("graph", 64),
        ("xla", 64),
    ]
    assert all(row["forward"] > 0 and row["training"] > 0 for row in rows)


def test_benchmark_takes_a_model_that_ranks_its_checkpoints(capsys):
    assert run("benchmark ptb --size test --seconds 0.02 --modes graph") == 0
    assert re.search(r"graph +[\d,.]+ +[\d,.]+", capsys.readouterr().out)


def test_benchmark_runs_the_network_of_a_model_without_its_own_forward_pass(capsys):
    assert run("benchmark mnist --filters 2 2 --hidden 4 --seconds 0.02 --modes eager") == 0
    assert re.search(r"eager +[\d,.]+ +[\d,.]+", capsys.readouterr().out)


def test_a_network_with_max_pooling_trains_under_xla():
    assert run("train mnist --filters 2 2 --hidden 4 --steps 1 --mode xla") == 0


def test_benchmark_reports_a_mode_that_cannot_run(capsys, monkeypatch):
    def forward(state, batch):
        return tf.strings.as_string(batch)

    monkeypatch.setattr(models.load("linear"), "forward", forward)

    assert run("benchmark linear --seconds 0.02 --modes xla") == 0
    assert re.search(r"xla +cannot run +[\d,]+\s+xla: .*AsString", capsys.readouterr().out)
