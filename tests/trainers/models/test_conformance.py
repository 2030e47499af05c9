"""What every bundled model must do."""

import importlib
import pkgutil
import re

import pytest

from summaries import read_runs
from trainers import cli, models
from trainers.testing import assert_resumable

pytestmark = pytest.mark.filterwarnings("error::trainers.ResumeWarning")
every_model = pytest.mark.parametrize("name", models.MODELS)


def case_of(name):
    """A model without a test module, or without a CASE in it, fails here."""
    return importlib.import_module(f"{__package__}.test_{name}").CASE


def make(name, logdir, **options):
    config = models.load(name).Config(**case_of(name).config)
    return models.make_trainer(name, config, logdir=logdir, quiet=True, **options)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_every_model_file_is_registered():
    names = [module.name for module in pkgutil.iter_modules(models.__path__)]
    modules = {name: importlib.import_module(f"trainers.models.{name}") for name in names}
    assert {name for name in names if hasattr(modules[name], "build")} == set(models.MODELS)


@every_model
def test_learns_logs_its_tags_and_predicts(name, tmp_path, capsys, monkeypatch):
    case, logdir = case_of(name), tmp_path / "run"
    trainer = make(name, logdir, log_every=max(1, case.steps // 4))
    trainer.train(steps=case.steps)

    runs = read_runs(logdir)
    assert case.learned(runs)
    tags = {f"{side}/{tag}": kind for side in runs for tag, kind in runs[side].tags.items()}
    assert case.tags.items() <= tags.items()
    assert runs["."].hparams["model"] == name

    monkeypatch.chdir(tmp_path)
    before = contents(logdir)
    capsys.readouterr()
    assert cli.main(["predict", str(logdir), *case.predict(tmp_path)]) == 0
    assert re.search(case.prints, capsys.readouterr().out)
    assert contents(logdir) == before


@every_model
def test_resumes_exactly(name):
    cadences = {"log_every": 2, "evaluate_every": 4}
    assert_resumable(lambda logdir: make(name, logdir, **cadences), steps=6, stops=[3])
