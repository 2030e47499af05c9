import numpy as np

from tests.trainers.models.cases import Case
from trainers.models import lista


def beats_ista(runs):
    ours, theirs = (runs["eval"].scalars(tag).values[-1] for tag in ("error_db", "ista_error_db"))
    return ours < theirs - 3


CASE = Case(
    config={"length": 20, "nonzeros": 2, "measurements": 10, "depth": 3, "batch_size": 32},
    steps=200,
    learned=beats_ista,
    tags={"train/error_db": "scalar", "eval/shrinkage": "image", "eval/chord/true": "audio"},
    predict=lambda folder: ["--seed", "7"],
    prints=r"entry\ttrue\tlista\tista\n\d+(\t-?\d\.\d{3}){3}",
)


def test_untrained_network_is_ista():
    matrix = np.random.default_rng(0).standard_normal((20, 10), np.float32)
    measured, _ = lista.draw(lista.Config(**CASE.config), matrix, 5, seed=0)
    rate, expected = 1 / np.linalg.eigvalsh(matrix @ matrix.T).max(), np.zeros((5, 20))
    for _ in range(6):
        moved = expected - rate * (expected @ matrix - measured) @ matrix.T
        expected = moved - np.clip(moved, -0.7 * rate, 0.7 * rate)

    np.testing.assert_allclose(lista.Lista(matrix, 6, penalty=0.7)(measured), expected, atol=1e-5)


def test_signals_have_as_many_entries_as_asked_for():
    _, signals = lista.draw(lista.Config(), np.ones((61, 30), np.float32), 100, seed=0)
    assert set(np.count_nonzero(signals, axis=1)) == {5}


def test_an_entry_sounds_as_its_semitone():
    spectrum = np.abs(np.fft.rfft(lista.chord(np.eye(61)[24])))
    assert spectrum.argmax() == 440
