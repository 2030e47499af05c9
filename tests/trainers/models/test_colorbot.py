import io
import re

import numpy as np
import pytest
from PIL import ImageColor

from summaries import read_run
from tests.trainers.models.cases import Case
from trainers import cli
from trainers.datasets import colors
from trainers.models import colorbot


def beats_the_mean_color(runs):
    data = colors.load()
    return runs["train"].scalars("loss").values[-1] < 0.7 * (data.train_rgb / 255).var(0).mean()


CASE = Case(
    config={"units": (24,), "learning_rate": 0.02},
    steps=60,
    learned=beats_the_mean_color,
    tags={"train/loss": "scalar", "eval/loss": "scalar", "eval/swatches": "image"},
    predict=lambda folder: ["Sky  Blue", "藍色"],
    prints=r"^sky blue\t#[0-9a-f]{6}\n藍色\t#[0-9a-f]{6}\n$",
)


@pytest.fixture
def run(trained):
    return trained("colorbot").logdir


def test_padding_changes_no_guess():
    model = colorbot.network(colorbot.Config(units=(8, 8)))
    model.set_weights([np.random.default_rng(0).normal(size=w.shape) for w in model.weights])

    alone = model(colorbot.spell(["red"]).to_tensor())
    padded = model(colorbot.spell(["red", "goldenrod"]).to_tensor())

    np.testing.assert_allclose(padded[:1], alone, atol=1e-5)


def test_logged_losses_are_those_of_piped_predictions_and_of_the_mean(run, monkeypatch, capsys):
    data = colors.load()
    monkeypatch.setattr("sys.stdin", io.StringIO("\r\n\r\n".join(data.test_names)))

    assert cli.main(["predict", str(run)]) == 0

    guesses = [ImageColor.getrgb(code) for code in capsys.readouterr().out.split()[1::2]]
    logged = read_run(run / "eval")
    for tag, guess in {"loss": guesses, "mean_color_loss": data.train_rgb.mean(0)}.items():
        error = np.mean(np.square(np.float64(guess) - data.test_rgb)) / 255**2
        assert logged.scalars(tag).values[-1] == pytest.approx(error, rel=0.005)


def test_at_a_terminal_it_asks_until_an_empty_line_and_paints_swatches(run, monkeypatch, capsys):
    keyboard = io.StringIO("teal\n\nnever read\n")
    keyboard.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", keyboard)
    monkeypatch.delenv("NO_COLOR", raising=False)
    for name, value in {"FORCE_COLOR": "1", "COLORTERM": "truecolor", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)

    assert cli.main(["predict", str(run)]) == 0

    out, err = capsys.readouterr()
    code, *painted = re.fullmatch(r"teal\t(#\w+)\t\x1b\[48;2;(\d+);(\d+);(\d+)m .*\n", out).groups()
    assert tuple(map(int, painted)) == ImageColor.getrgb(code)
    assert err.count("Name a colour") == 2


def test_an_empty_name_is_refused(run, capsys):
    assert cli.main(["predict", str(run), "red", " "]) != 0
    assert "empty" in capsys.readouterr().err
