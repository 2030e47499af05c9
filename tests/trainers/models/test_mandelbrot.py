import numpy as np
import pytest

from tests.trainers.models.cases import Case
from trainers import models
from trainers.models import mandelbrot

CASE = Case(
    config={"size": 64},
    steps=200,
    learned=lambda runs: abs(runs["eval"].scalars("area").values[-1] - 1.5066) < 0.1,
    tags={"train/area": "scalar", "train/set": "image", "train/counts": "histogram"},
    predict=lambda folder: [],
    prints=r"Wrote mandelbrot\.png: [12]\d\.\d+% is inside after 200 iterations",
)


def escape_counts(c, steps):
    z, counts = np.zeros_like(c), np.zeros(c.shape, int)
    for _ in range(steps):
        inside = abs(z) <= 2
        counts += inside
        z[inside] = z[inside] ** 2 + c[inside]
    return counts


def test_escape_counts_agree_with_numpy():
    config = mandelbrot.Config(center=(-0.5, 0.25), span=2, size=64)
    offsets = np.linspace(-63 / 64, 63 / 64, 64)
    c = (offsets - 0.5) + 1j * (0.25 - offsets[:, None])
    trainer = models.make_trainer("mandelbrot", config, hooks=[])
    counts = trainer.state["orbits"].counts

    trainer.train(steps=20)
    np.testing.assert_array_equal(counts, escape_counts(c, 20))

    # At the edge of the set, orbits are chaotic and in time show the rounding of complex64.
    trainer.train(steps=200)
    double, single = escape_counts(c, 200), escape_counts(c.astype(np.complex64), 200)
    assert np.sum(counts != double) <= 2 * np.sum(single != double) < 0.02 * c.size


def test_a_zoom_beyond_complex64_is_refused():
    with pytest.raises(ValueError, match="cannot tell the pixels apart"):
        mandelbrot.Config(span=1e-6)
