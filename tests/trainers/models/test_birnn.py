import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from tests.trainers.models.cases import Case
from tests.trainers.models.test_mnist import picture
from trainers import cli
from trainers.datasets import idx
from trainers.models import birnn

CASE = Case(
    config={"hidden": 8, "batch_size": 32, "learning_rate": 0.03},
    steps=60,
    learned=lambda runs: runs["eval"].scalars("accuracy").values[-1] > 0.45,
    tags={
        "train/accuracy": "scalar",
        "eval/accuracy": "scalar",
        "eval/pr/Trouser": "pr_curve",
        "eval/sequences": "embedding",
    },
    predict=picture,
    prints=r"picture\.png\t\w.*\t[01]\.\d{3}",
)
MERGES = {
    "concat": lambda a, b: np.concatenate([a, b], axis=-1),
    "sum": np.add,
    "mul": np.multiply,
    "ave": lambda a, b: (a + b) / 2,
}


def unroll(cell, sequence):
    """The outputs of a bare Keras cell for one sequence, with no padding and no mask."""
    state, outputs = cell.get_initial_state(1), []
    for values in sequence:
        output, state = cell(values[None], state)
        outputs.append(output[0])
    return np.array(outputs)


@pytest.mark.parametrize(
    ("cell", "layers", "merge"),
    [("lstm", 1, "concat"), ("gru", 2, "sum"), ("lstm", 2, "mul"), ("gru", 1, "ave")],
)
def test_embedding_is_the_last_state_of_each_direction_whatever_the_padding(cell, layers, merge):
    model = birnn.Classifier(birnn.Config(cell=cell, layers=layers, merge=merge, hidden=3), 4, 2)
    padded, lengths = np.random.default_rng(0).integers(256, size=(2, 4, 4)), np.array([2, 4])

    embeddings = model.embed(padded, lengths)

    for embedding, sequence, length in zip(embeddings, padded, lengths, strict=True):
        values = sequence[:length].astype(np.float32) / 255
        for layer in model.stack:
            ahead = unroll(layer.forward_layer.cell, values)
            back = unroll(layer.backward_layer.cell, values[::-1])
            values = MERGES[merge](ahead, back[::-1])
        np.testing.assert_allclose(embedding, MERGES[merge](ahead[-1], back[-1]), atol=1e-6)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(arrays(np.uint8, (3, 5, 2), elements=st.sampled_from([0, 0, 0, 9])))
def test_a_sequence_is_its_image_without_the_blank_ends(images):
    sequences, lengths = birnn.as_sequences(images.swapaxes(1, 2), "columns")
    for image, sequence, length in zip(images, sequences, lengths, strict=True):
        inked = np.flatnonzero(image.sum(axis=1))
        expected = image[inked[0] : inked[-1] + 1] if len(inked) else image
        np.testing.assert_array_equal(sequence[:length], expected)


def test_predict_embeds_dark_ink_on_white_as_the_training_images(trained, tmp_path, capsys):
    pixels = idx.load().test_images[0]
    Image.fromarray(pixels).save(tmp_path / "light.png")
    Image.fromarray(255 - pixels).save(tmp_path / "dark.png")
    paths = [str(tmp_path / name) for name in (trained("birnn").logdir, "light.png", "dark.png")]

    assert cli.main(["predict", *paths, "--embed"]) == 0

    light, dark = (line.split("\t")[1:] for line in capsys.readouterr().out.splitlines())
    assert len(light) == 2 * CASE.config["hidden"]
    assert light == dark
