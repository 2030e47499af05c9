import subprocess
import sys

import pytest

from summaries import read_run
from tests.trainers.models.cases import Case
from trainers import models
from trainers.models import lagrange

CASE = Case(
    config={},
    steps=400,
    learned=lambda runs: all(abs(runs["eval"].scalars(t).values[-1] - 0.7071) < 1e-3 for t in "xy"),
    tags={"train/objective": "scalar", "train/multiplier": "scalar", "eval/path": "image"},
    predict=lambda folder: [],
    prints=r"x\t0\.707\d+\t0\.707107",
)


def test_finds_the_point_and_the_multiplier_of_the_closed_form():
    trainer = models.make_trainer("lagrange", lagrange.Config(gains=(-1.2, 1.6)), hooks=[])
    assert trainer.train(steps=600).eval == pytest.approx(
        {"x": -0.6, "y": 0.8, "multiplier": 1}, abs=1e-3
    )


def test_multiplier_rests_at_zero_inside_the_circle():
    trainer = models.make_trainer("lagrange", lagrange.Config(start=(0, 0)), hooks=[])
    assert trainer.train(steps=10).eval == pytest.approx({"x": 0.4, "y": 0.4, "multiplier": 0})


def test_runs_without_matplotlib(tmp_path):
    program = (
        "import sys; sys.modules['matplotlib'] = None; from trainers import cli; "
        "sys.exit(cli.main(['train', 'lagrange', '--steps', '200']))"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Plots are left out") == 1
    assert set(read_run(tmp_path / "runs/lagrange/eval").tags) == {"x", "y", "multiplier"}
