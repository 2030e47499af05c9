import argparse
import dataclasses
import io
from pathlib import Path

import keras
import numpy as np
import PIL.Image
import pytest
import tensorflow as tf
from tensorboard.plugins.pr_curve import summary as pr_curve_summary

from summaries import read_run
from tests.summaries.helpers import accumulated, migrated, shown


def run_of(writer):
    writer.flush()
    return read_run(writer.logdir)


def test_text_is_a_string_or_a_table(writer):
    writer.text("t", "**λ**")
    writer.text("t", tf.constant([["a", "b"]]), step=1)
    assert run_of(writer).text("t").values == ["**λ**", [["a", "b"]]]
    assert shown(migrated(writer.logdir), "t")[0][1].item() == "**λ**".encode()


def test_hparams_keep_their_types_and_are_never_skipped(writer):
    @dataclasses.dataclass
    class Config:
        layers: tuple = (np.int64(32), 64)
        optimizer: object = dataclasses.field(default_factory=lambda: {"rate": np.float32(0.1)})
        flags: object = dataclasses.field(default_factory=lambda: argparse.Namespace(fast=np.True_))
        data: Path = Path("a/b")
        clip: None = None
        seed: int = 2**60 + 1

    with writer.record_every(2):
        writer.hparams(Config(), step=1)
    stored = run_of(writer).hparams
    expected = {"layers": [32, 64], "optimizer.rate": 0.1, "flags.fast": True, "data": "a/b"}
    assert repr(stored) == repr(expected | {"clip": None, "seed": 2**60 + 1})
    with pytest.raises(ValueError, match=r"'a\.b' twice"):
        writer.hparams({"a.b": 1, "a": {"b": 2}})


def test_a_pr_curve_equals_tensorboards(writer):
    rng = np.random.default_rng(0)
    labels, scores, weights = rng.random(500) < 0.3, rng.random(500), rng.random(500)
    scores[:2] = 0, 1
    writer.pr_curve("pr", labels, scores, thresholds=11, weights=weights)
    theirs = pr_curve_summary.pb("pr", labels, scores, 11, weights).value[0].tensor
    np.testing.assert_allclose(
        run_of(writer).tensors("pr").values[0], tf.make_ndarray(theirs), 1e-5
    )


def test_a_figure_becomes_an_image_and_is_closed(writer):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    writer.figure("f", pyplot.figure(figsize=(2, 1), dpi=50, facecolor="blue"))
    pixels = run_of(writer).images("f").values[0].numpy()
    assert (pixels.shape, pixels[0, 0].tolist()) == ((50, 100, 4), [0, 0, 255, 255])
    assert not pyplot.get_fignums()


def test_a_video_is_a_gif_with_every_frame(writer):
    writer.video("v", np.eye(3).reshape(3, 3, 1, 1), fps=5, channels_first=True)
    gif = PIL.Image.open(io.BytesIO(run_of(writer).images("v").values[0].data))
    colors = [gif.seek(i) or gif.convert("RGB").getpixel((0, 0)) for i in range(gif.n_frames)]
    assert (colors, gif.info["duration"]) == ([(255, 0, 0), (0, 255, 0), (0, 0, 255)], 200)


def test_embedding_columns_get_a_header_and_thumbnails_a_square_sprite(writer, tmp_path):
    images = np.arange(1, 4, dtype=np.uint8).reshape(3, 1, 1).repeat(2, axis=2)
    writer.embedding("e", np.eye(3), {"word": tf.constant(list("abc")), "n": [1, 2, 3]}, images)
    assert next(tmp_path.rglob("*.tsv")).read_text() == "word\tn\na\t1\nb\t2\nc\t3\n"
    sprite = np.array(PIL.Image.open(next(tmp_path.rglob("*.png"))))
    assert sprite.tolist() == [[1, 1, 2, 2], [3, 3, 0, 0]]


def test_the_graph_of_a_function_is_traced_and_not_run(writer):
    calls = tf.Variable(0.0)
    writer.graph(tf.function(lambda x: calls.assign_add(tf.sin(x))), tf.TensorSpec([]))
    assert run_of(writer).tags == {"__run_graph__": "graph"}
    assert "Sin" in {node.op for node in accumulated(writer.logdir).Graph().node}
    assert calls.numpy() == 0
    with pytest.raises(ValueError, match="example inputs"):
        writer.graph(tf.function(lambda x: x))


def test_weights_get_distinct_tags_that_are_the_same_for_a_rebuilt_model(writer):
    for step in range(2):
        layers = [keras.layers.Dense(2, use_bias=False, name=name) for name in (None, None, "to_1")]
        writer.weights(keras.Sequential([keras.Input([3]), *layers]), step=step)
    writer.weights([tf.Variable(1.0), tf.Variable(2.0)], "plain")
    run = run_of(writer)
    tags = [f"weights/sequential/{name}/kernel" for name in ("dense", "dense_1", "to_1")]
    assert list(run.tags) == ["plain/Variable", "plain/Variable_1", *tags]
    assert [h.counts.sum() for h in run.histograms(tags[0]).values] == [6, 6]
    with pytest.raises(ValueError, match="built model"):
        writer.weights(keras.layers.Dense(1))


@pytest.mark.parametrize("width", [2, 8])
def test_thumbnails_may_have_their_channels_first(writer, tmp_path, width):
    images = np.random.default_rng(0).random((2, 5, width, 3))
    writer.embedding("last", np.eye(2), images=images)
    first = np.moveaxis(images, 3, 1)
    writer.embedding("first", np.eye(2), images=first, channels_first=width <= 4)
    assert len(list(tmp_path.glob("embeddings/*.png"))) == 1  # files are named by content
