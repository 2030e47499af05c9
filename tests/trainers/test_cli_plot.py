import math

import numpy as np
import PIL.Image
import pytest

from tests.support.logs import write_run
from trainers.cli import main, plot

pytest.importorskip("matplotlib")


def draw(root, **flags):
    figure = plot.draw(plot.Flags(str(root), **flags))
    return figure.axes, [text.get_text() for text in figure.legends[0].texts]


def test_a_png_has_a_panel_a_tag_and_a_line_a_folder(tmp_path, capsys):
    write_run(tmp_path / "_a$^$", {}, train={"loss": [2, 1], r"$\bad$": [1]}, eval={"loss": [3]})
    panels, legend = draw(tmp_path)
    assert [(axes.get_title(), len(axes.lines)) for axes in panels] == [(r"$\bad$", 1), ("loss", 2)]
    assert legend == ["_a$^$: eval", "_a$^$: train"]
    assert main(["plot", str(tmp_path), "--output", str(tmp_path / "out.png"), "--log-y"]) == 0
    assert PIL.Image.open(capsys.readouterr().out.strip()).format == "PNG"


def test_smoothing_is_pandas_moving_average_and_leaves_gaps_open(tmp_path):
    pandas = pytest.importorskip("pandas")
    values = [4, 1, math.nan, 3, 8]
    write_run(tmp_path, {}, own={"x": values})
    (axes,), _ = draw(tmp_path, smoothing=0.75)
    expected = pandas.Series(values).ewm(alpha=0.25, ignore_na=True).mean().mask(np.isnan(values))
    np.testing.assert_allclose(axes.lines[0].get_ydata(), values)
    np.testing.assert_allclose(axes.lines[1].get_ydata(), expected)


def test_seeds_give_the_mean_and_spread_of_runs_with_equal_hparams(tmp_path):
    for name, rate, seed, values in [("a", 1, 0, [1, 2, 7]), ("b", 1, 1, [3, 6]), ("c", 2, 0, [9])]:
        write_run(tmp_path / name, {"rate": rate, "seed": seed, "logdir": name}, own={"x": values})
    (axes,), legend = draw(tmp_path, seeds=True)
    assert legend == ["rate=1 (n=2)", "rate=2 (n=1)"]
    assert axes.lines[0].get_xydata().tolist() == [[10, 2], [20, 4], [30, 7]]
    band = axes.collections[0].get_paths()[0].vertices
    spread = np.std([2, 6], ddof=1)
    np.testing.assert_allclose(np.unique(band[band[:, 0] == 20, 1]), [4 - spread, 4 + spread])


def test_without_hparams_seeds_are_told_by_name(tmp_path):
    for name in ("wide_seed1", "wide_seed2", "deep/0", "deep/1", "width32", "width64"):
        write_run(tmp_path / name, {}, own={"x": [1]})
    _, legend = draw(tmp_path, seeds=True)
    assert legend == ["deep/* (n=2)", "wide_* (n=2)", "width32 (n=1)", "width64 (n=1)"]


def test_smoothing_out_of_range_is_refused(tmp_path, capsys):
    assert main(["plot", str(tmp_path), "--smoothing", "1"]) == 1
    assert "less than 1" in capsys.readouterr().err
