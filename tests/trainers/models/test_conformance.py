"""What every bundled model must do."""

import contextlib
import importlib
import io
import pkgutil
import re

import numpy as np
import pytest
from PIL import Image

from summaries import read_runs
from tests.trainers.models import cases
from trainers import cli, models
from trainers.datasets import idx
from trainers.models import common
from trainers.models.trained import Trained

every_model = pytest.mark.parametrize("name", models.MODELS)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_every_model_file_is_registered():
    names = [module.name for module in pkgutil.iter_modules(models.__path__)]
    modules = {name: importlib.import_module(f"trainers.models.{name}") for name in names}
    assert {name for name in names if hasattr(modules[name], "build")} == set(models.MODELS)


@every_model
@pytest.mark.long
def test_learns_logs_its_tags_and_predicts(name, trained, tmp_path, capsys, monkeypatch):
    case, logdir = cases.case_of(name), trained(name).logdir

    runs = read_runs(logdir)
    assert case.learned(runs)
    tags = {f"{side}/{tag}": kind for side in runs for tag, kind in runs[side].tags.items()}
    assert case.tags.items() <= tags.items()
    assert runs.get("eval", runs["train"]).hparams["model"] == name

    monkeypatch.chdir(tmp_path)
    before = contents(logdir)
    capsys.readouterr()
    assert cli.main(["predict", str(logdir), *case.predict(tmp_path)]) == 0
    assert re.search(case.prints, capsys.readouterr().out)
    assert contents(logdir) == before


@every_model
@pytest.mark.long
def test_resumes_exactly(name, trained, tmp_path):
    cases.assert_resumes_exactly(name, trained(name), tmp_path / "run")


@pytest.mark.parametrize("name", ["mnist", "birnn"])
def test_small_pale_pictures_off_centre_are_classified_as_the_originals(name, trained, tmp_path):
    run, data = Trained(trained(name).logdir), idx.load()
    paths = [tmp_path / f"{index}.png" for index in range(60)]
    for path, pixels in zip(paths, data.test_images, strict=False):
        page = Image.new("L", (400, 300), 230)
        page.paste(Image.fromarray(230 - pixels // 3).resize((84, 84), Image.NEAREST), (290, 20))
        page.save(path)

    with contextlib.redirect_stdout(out := io.StringIO()):
        run.model.predict(run, tuple(paths))

    predicted = [line.split("\t")[1] for line in out.getvalue().splitlines()]
    assert np.mean(predicted == np.array(data.classes)[data.test_labels[:60]]) > 0.4


def test_metadata_refuses_other_class_names_and_takes_what_an_older_run_lacks():
    metadata = common.Metadata(size=(28, 28), classes=("0", "1"), framing=[0, 20])
    with pytest.raises(ValueError, match="differs in its classes from"):
        metadata.load_state_dict({"size": [28, 28], "classes": ["Bag", "Coat"]})

    metadata.load_state_dict({"size": [28, 28], "classes": ["0", "1"]})
    assert metadata["framing"] == [0, 20]
