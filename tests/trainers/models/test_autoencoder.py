import numpy as np
import pytest
import tensorflow as tf

from summaries import read_run
from tests.trainers.models import cases
from tests.trainers.models.cases import Case
from tests.trainers.models.test_mnist import picture
from trainers.models import curvature

CASE = Case(
    config={"widths": (6,), "examples": 100, "history": 2},
    steps=20,
    # The mean image scores 383.
    learned=lambda runs: runs["eval"].scalars("loss").values[-1] < 350,
    tags={"train/loss": "scalar", "eval/loss": "scalar", "eval/reconstructions": "image"},
    predict=picture,
    prints=r"picture\.png(\t[01]\.\d{3}){6}\nWrote reconstructed\.png",
)


def test_all_methods_resume_exactly_and_the_second_order_ones_beat_descent(trained, tmp_path):
    runs = {"lbfgs": trained("autoencoder")}  # The conformance suite resumes this one.
    for method in ("descent", "kfac"):
        changes = {"method": method}
        runs[method] = run = cases.train("autoencoder", tmp_path / method, changes)
        cases.assert_resumes_exactly("autoencoder", run, tmp_path / f"{method}-killed", changes)

    last = {m: read_run(run.logdir / "train").scalars("loss").values[-1] for m, run in runs.items()}
    assert max(last["lbfgs"], last["kfac"]) < last["descent"] - 10


def test_lbfgs_agrees_with_the_dense_bfgs_update_of_its_last_moves():
    rng = np.random.default_rng(0)
    root = rng.normal(size=(9, 6))
    points = rng.normal(size=(6, 6)).astype(np.float32)
    gradients = (points @ root.T @ root).astype(np.float32)
    method = curvature.LBFGS([points[0]], history=3)

    for count, (point, gradient) in enumerate(zip(points, gradients, strict=True), 1):
        (direction,) = method.directions([tf.constant(point)], [gradient])

        moves, changes = (np.diff(rows[:count], axis=0)[-3:] for rows in (points, gradients))
        inverse = np.eye(6)
        if count > 1:
            inverse *= moves[-1] @ changes[-1] / (changes[-1] @ changes[-1])
        for s, y in zip(moves, changes, strict=True):
            shear = np.eye(6) - np.outer(s, y) / (s @ y)
            inverse = shear @ inverse @ shear.T + np.outer(s, s) / (s @ y)
        np.testing.assert_allclose(direction, -inverse @ gradient, atol=1e-4)


def test_lbfgs_points_downhill_after_a_concave_move():
    method = curvature.LBFGS([tf.constant([1.0])], history=2)
    for x in (1.0, 2.0):
        (direction,) = method.directions([tf.constant([x])], [tf.constant([-x])])
        assert direction[0] > 0


def test_kfac_solves_with_the_fisher_matrix_where_that_is_a_kronecker_product():
    rng = np.random.default_rng(0)
    # With every input paired with every error, the two are independent, as K-FAC assumes.
    inputs = np.repeat(rng.normal(size=(8, 3)), 7, axis=0).astype(np.float32)
    errors = np.tile(rng.normal(size=(7, 2)), (8, 1)).astype(np.float32)
    gradient = rng.normal(size=(3, 2)).astype(np.float32)
    method = curvature.KFAC([gradient], damping=1e-12)

    method.observe([inputs], [errors])
    (direction,) = method.directions([gradient], [gradient])

    each = np.einsum("ni,no->nio", inputs, errors).reshape(56, 6)
    expected = -np.linalg.solve(each.T @ each / 56, gradient.ravel())
    np.testing.assert_allclose(np.ravel(direction), expected, rtol=1e-3)


@pytest.mark.parametrize(("direction", "rate"), [(-1.0, 1), (-8.0, 1 / 8), (1.0, 0), (np.nan, 0)])
def test_line_search_halves_until_a_parabola_falls(direction, rate):
    one = tf.constant(1.0)
    assert curvature.line_search(lambda w: w[0] ** 2, [one], one, [2 * one], [direction]) == rate
