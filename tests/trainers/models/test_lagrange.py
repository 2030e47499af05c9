import functools
import runpy
import sys

import pytest

from summaries import read_run
from tests.trainers.models.cases import Case
from trainers import cli, models
from trainers.models import figures, lagrange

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


def test_runs_without_matplotlib(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.setattr(figures, "_can_plot", functools.cache(figures._can_plot.__wrapped__))
    runpy.run_path(figures.__file__)  # It can be imported.

    assert cli.main(["train", "lagrange", "--steps", "200"]) == 0

    assert capsys.readouterr().err.count("Plots are left out") == 1
    assert set(read_run(tmp_path / "runs/lagrange/eval").tags) == {"x", "y", "multiplier"}
