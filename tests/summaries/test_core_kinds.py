"""The five core kinds, read back by TensorBoard's own reader."""

import fractions
import io
import wave

import keras
import ml_dtypes
import numpy as np
import PIL.Image
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import SummaryMetadata

from summaries import SummaryWriter, events, read_run
from summaries.encoders.histogram import histogram
from tests.summaries.helpers import accumulated, curves, examples, files, migrated, shown

DTYPES = [bool, "i1", "u1", "i2", "i4", "u4", "i8", "u8", "f2", "f4", ">f4", "f8"]
DTYPES += [ml_dtypes.bfloat16]


def back(writer):
    writer.flush()
    return accumulated(writer.logdir)


def pixels(reader, tag):
    return np.array(PIL.Image.open(io.BytesIO(reader.Images(tag)[0].encoded_image_string))).tolist()


def samples(reader, tag):
    with wave.open(io.BytesIO(reader.Audio(tag)[0].encoded_audio_string)) as clip:
        data = np.frombuffer(clip.readframes(clip.getnframes()), "<i2")
        return clip.getframerate(), data.reshape(-1, clip.getnchannels()).tolist()


def test_two_writers_keep_separate_steps(tmp_path):
    with SummaryWriter(tmp_path / "a") as a, SummaryWriter(tmp_path / "b") as b:
        b.global_step = 10
        for value in (0.5, 1.5):
            a.scalar("x", value)
            b.scalar("x", -value)
            a.step()
        assert [(e.step, e.value) for e in back(a).Scalars("x")] == [(0, 0.5), (1, 1.5)]
        assert [(e.step, e.value) for e in back(b).Scalars("x")] == [(10, -0.5), (10, -1.5)]


def test_a_scalar_is_one_number_of_any_type(writer):
    ones = [1, True, [[1.0]], fractions.Fraction(1), tf.ones([1], tf.bfloat16), tf.Variable(1)]
    ones += [keras.Variable(1.0), *(np.ones(1, dtype) for dtype in DTYPES)]
    for one in ones:
        writer.scalar("x", one)
    assert [event.value for event in back(writer).Scalars("x")] == [1] * len(ones)


def test_scalars_beyond_float32_become_infinite(writer):
    for value in (1e300, -1e300, np.nan):
        writer.scalar("x", value)
    np.testing.assert_equal([e.value for e in back(writer).Scalars("x")], [np.inf, -np.inf, np.nan])


def test_tags_are_stored_as_given_and_a_family_prefixes_once(writer):
    tags = ["a b", "a_b", "/λ//猫 ", "new\nline", "x" * 300]
    writer.scalars(dict.fromkeys(tags, 1))
    writer.scalars({"loss": 1}, "train")
    assert back(writer).Tags()["scalars"] == [*tags, "train/loss"]


@given(st.text(min_size=1), st.floats(width=32, allow_nan=False), st.integers(-(2**63), 2**63 - 1))
@examples(200)
def test_protobuf_reads_the_hand_encoded_scalar(tag, number, step):
    event = Event.FromString(events.scalar_record(tag, number, step)[12:-4])
    (value,) = event.summary.value
    assert (value.tag, value.simple_value, event.step) == (tag, number, step)
    assert value.HasField("simple_value")


def test_a_step_is_any_int64_in_any_wrapping(writer):
    for step in (-(2**63), np.int8(-1), tf.constant([7]), 8.0, 2**63 - 1):
        writer.scalar("x", 0, step=step)
    assert [e.step for e in back(writer).Scalars("x")] == [-(2**63), -1, 7, 8, 2**63 - 1]


def test_values_are_copied_at_the_call(writer):
    values = np.ones(3)
    writer.generic("g", values)
    values[:] = 0
    writer.flush()
    assert read_run(writer.logdir).tensors("g").values[0].tolist() == [1, 1, 1]


def test_record_every_keeps_multiples_and_ends_with_its_scope(writer):
    with writer.record_every(3):
        for step in range(7):
            writer.scalar("x", step)
            writer.histogram("h", [step])
            writer.step()
    writer.scalar("x", 7)
    assert [event.step for event in back(writer).Scalars("x")] == [0, 3, 6, 7]
    assert [event.step for event in back(writer).Histograms("h")] == [0, 3, 6]


def test_a_writer_without_a_logdir_only_counts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with SummaryWriter(None) as writer, writer.as_default():
        writer.scalar("x", 1)
        writer.embedding("e", np.eye(2))
        tf.summary.scalar("y", 1)
        writer.step()
        writer.load_state_dict(writer.state_dict())
    assert writer.global_step == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "i8", ml_dtypes.bfloat16])
@pytest.mark.parametrize("buckets", [1, 30, 255, 400])
def test_histogram_counts_equal_numpys(writer, dtype, buckets):
    values = (np.random.default_rng(0).normal(size=150_001) * 20).astype(dtype)
    writer.histogram("h", values, buckets=buckets)
    histo = back(writer).Histograms("h")[0].histogram_value
    exact = values.astype(float)
    counts, edges = np.histogram(exact, buckets)
    assert (histo.bucket[1:], histo.bucket_limit) == (counts.tolist(), edges.tolist())
    assert (histo.min, histo.max, histo.num) == (exact.min(), exact.max(), len(exact))
    assert histo.sum == pytest.approx(exact.sum(), abs=1)
    assert histo.sum_squares == pytest.approx(exact @ exact, rel=1e-4)


@given(arrays.arrays(st.sampled_from(["f2", "f4", "f8", "i2", "i8", "u8"]), st.integers(0, 40)))
@examples(300)
def test_each_finite_value_lands_between_its_buckets_edges(values):
    histo = histogram("h", values, 30, lambda *_: None)[0].histo
    finite = values[np.isfinite(values)].astype(float)
    edges = np.array(histo.bucket_limit)
    assert np.isfinite(edges).all()
    assert (edges[1:] >= edges[:-1]).all()
    assert np.cumsum(histo.bucket)[1:].tolist() == [
        *((finite < edge).sum() for edge in edges[1:-1]),
        len(finite),
    ]


def test_tensorboard_draws_empty_constant_and_huge_histograms(writer):
    writer.histogram("empty", [])
    writer.histogram("constant", np.full(5, 3.0))
    writer.histogram("huge", [-1e30, 1e30], buckets=2)
    writer.histogram("sparse", tf.IndexedSlices(tf.ones([1, 2]), tf.constant([0]), [3, 2]))
    writer.flush()
    reader = migrated(writer.logdir)
    assert shown(reader, "empty")[0][1].shape == (0, 3)
    assert shown(reader, "constant")[0][1].tolist() == [[3, 3, 5]]
    np.testing.assert_allclose(shown(reader, "huge")[0][1], [[-1e30, 0, 1], [0, 1e30, 1]])
    assert shown(reader, "sparse")[0][1][[0, -1], 2].tolist() == [4, 2]


def test_non_finite_values_are_left_out_with_one_warning_a_tag(writer):
    with pytest.warns(RuntimeWarning, match="2 values") as caught:  # noqa: PT031
        for tag in "aab":
            writer.histogram(tag, [1, np.nan, 2, -np.inf])
    assert [warning.filename for warning in caught] == [__file__] * 2
    histo = back(writer).Histograms("a")[0].histogram_value
    assert (histo.min, histo.max, sum(histo.bucket)) == (1, 2, 2)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_images_keep_their_pixels_in_each_layout(writer, channels):
    batch = np.random.default_rng(0).integers(0, 256, (5, 6, 7, channels), np.uint8)
    writer.image("batch", batch)
    writer.image("first", batch, max_images=1)
    writer.image("one", batch[0] / 255)
    writer.image("chw", batch.transpose(0, 3, 1, 2), max_images=1, channels_first=True)
    reader = back(writer)
    assert reader.Tags()["images"] == ["batch/0", "batch/1", "batch/2", "first", "one", "chw"]
    for tag, i in [("batch/2", 2), ("first", 0), ("one", 0), ("chw", 0)]:
        assert pixels(reader, tag) == batch[i].squeeze().tolist()


def test_image_values_are_clipped_and_never_wrapped(writer):
    writer.image("float", [[-0.5, 0.2, 1.5, 1e308]])
    writer.image("int", np.array([[-1, 100, 256]], np.int32))
    writer.image("range", [[-2, -1, 0.5, 1]], value_range=(-1, 1))
    reader = back(writer)
    assert pixels(reader, "float") == [[0, 51, 255, 255]]
    assert pixels(reader, "int") == [[0, 100, 255]]
    assert pixels(reader, "range") == [[0, 0, 191, 255]]


def test_non_finite_pixels_get_the_bad_color(writer):
    writer.image("default", [[np.nan, 1]])
    writer.image("grey", [[np.inf, 1]], bad_color=7)
    writer.image("rgba", [[[0, np.nan, 0, 0], [0, 0, 0, 1]]], tf.constant([1, 2, 3]))
    reader = back(writer)
    assert pixels(reader, "default") == [[[255, 0, 0], [255, 255, 255]]]
    assert pixels(reader, "grey") == [[7, 255]]
    assert pixels(reader, "rgba") == [[[1, 2, 3, 255], [0, 0, 0, 255]]]


def test_audio_takes_mono_stereo_float_and_integer(writer):
    writer.audio("mono", [0, 0.5, -2, 2, np.nan], 8000)
    writer.audio("stereo", np.array([[[1, -1], [2, 32767]]], np.int16), tf.constant(44100.0))
    writer.audio("bytes", np.array([[0, 128, 255]] * 4, np.uint8), 8000, max_outputs=2)
    writer.audio("wide", np.array([-(2**31), 2**30], np.int32), 8000)
    reader = back(writer)
    assert reader.Tags()["audio"] == ["mono", "stereo/0", "bytes/0", "bytes/1", "wide"]
    assert samples(reader, "mono") == (8000, [[0], [16384], [-32768], [32767], [0]])
    assert samples(reader, "stereo/0") == (44100, [[1, -1], [2, 32767]])
    assert samples(reader, "bytes/1") == (8000, [[-32768], [0], [32512]])
    assert samples(reader, "wide") == (8000, [[-32768], [16384]])


def test_generic_keeps_every_dtype_exactly(writer):
    tensors = [np.arange(6).reshape(2, 3).astype(dtype) for dtype in [*DTYPES, "c8", "c16"]]
    tensors += [np.array([b"a\0", b""], object), np.zeros((0, 2))]
    for tensor in tensors:
        writer.generic("g", tensor)
    theirs = [tf.make_ndarray(event.tensor_proto) for event in back(writer).Tensors("g")]
    for read in (theirs, read_run(writer.logdir).tensors("g").values):
        assert [(a.dtype.name, a.tolist()) for a in read] == [
            (a.dtype.name, a.tolist()) for a in tensors
        ]


def test_generic_takes_metadata_as_a_message_or_any_string(writer):
    message = SummaryMetadata(plugin_data={"plugin_name": "mine", "content": b"1"})
    forms = [message, message.SerializeToString(), "", "foo", b"\xff\x00", tf.constant("bar")]
    for i, metadata in enumerate(forms):
        writer.generic(str(i), 1, metadata)
    stored = [back(writer).SummaryMetadata(str(i)).plugin_data for i in range(len(forms))]
    assert [data.plugin_name for data in stored[:2]] == ["mine", "mine"]
    assert [data.content for data in stored] == [b"1", b"1", b"", b"foo", b"\xff\x00", b"bar"]


@pytest.mark.parametrize(
    ("kind", "value", "options", "message"),
    [
        ("scalar", [1, 2], {}, r"one number, got int64 of shape \(2,\)"),
        ("scalar", "1.5", {}, "real numbers, got str '1.5'"),
        ("scalar", None, {}, "real numbers, got NoneType"),
        ("scalar", 1j, {}, "real numbers, got complex"),
        ("scalar", 1, {"step": 2**63}, "fits int64"),
        ("scalar", 1, {"step": 1.5}, "fits int64, got float 1.5"),
        ("scalar", 1, {"walltime": np.nan}, "walltime"),
        ("scalar", 1, {"description": 5}, "description"),
        ("histogram", [[1], [1, 2]], {}, "an array, got a list"),
        ("histogram", [1], {"buckets": 0}, "buckets.*got 0"),
        ("image", np.zeros((3, 8, 8)), {}, r"channels_first=True.*\(3, 8, 8\)"),
        ("image", np.zeros(8), {}, "HW, HWC or NHWC"),
        ("image", np.zeros((0, 8)), {}, "HW, HWC or NHWC"),
        ("image", [[0]], {"value_range": (1, 1)}, "value_range"),
        ("image", [[0]], {"bad_color": (1, 2)}, "bad_color"),
        ("audio", np.zeros((99, 2)), {"sample_rate": 8000}, r"clip\[None\]"),
        ("audio", [0], {"sample_rate": 0}, "sample_rate"),
        ("generic", {"a": 1}, {}, "numbers or strings, got dict"),
        ("generic", 1, {"metadata": 2}, "SummaryMetadata"),
        ("text", 1, {}, "a string"),
        ("figure", np.zeros((2, 2)), {}, "matplotlib figure"),
        ("video", np.zeros((2, 2)), {}, "THW"),
        ("pr_curve", [0, 1], {"predictions": [0.5, 3]}, "from 0 to 1, got 3"),
        ("pr_curve", [0, 2], {"predictions": [0.5, 1]}, "0 or 1, got 2"),
        ("mesh", np.eye(3), {"faces": [[0, 1, 3]]}, "3 vertices"),
        ("embedding", np.eye(3), {"labels": ["a"]}, "3 labels"),
    ],
)
def test_wrong_input_raises_at_the_call_and_the_writer_goes_on(
    writer, kind, value, options, message
):
    with pytest.raises(ValueError, match=f"Cannot log 'my/tag': expected.*{message}"):
        getattr(writer, kind)("tag", value, family="my", **options)
    writer.scalar("x", 1)
    writer.flush()
    assert read_run(writer.logdir).tags == {"x": "scalar"}


def test_one_bad_entry_logs_none_of_the_scalars(writer):
    with pytest.raises(ValueError, match="'b'"):
        writer.scalars({"a": 1, "b": [1, 2]})
    writer.flush()
    assert curves(writer.logdir) == {}


def test_a_closed_writer_refuses_to_log(writer):
    writer.close()
    with pytest.raises(ValueError, match="closed"):
        writer.scalar("x", 1)
    assert not files(writer.logdir)


@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_values_of_other_frameworks_are_taken(writer, library):
    module = pytest.importorskip(library)
    options = {"requires_grad": True} if library == "torch" else {}
    writer.scalar("x", module.ones(1, dtype=module.bfloat16, **options))
    writer.image("i", module.ones((3, 1, 1), **options), channels_first=True)
    assert back(writer).Scalars("x")[0].value == 1
    assert pixels(back(writer), "i") == [[[255, 255, 255]]]


def test_a_value_can_be_dated(writer):
    writer.scalars({"x": 1}, walltime=0)
    writer.histogram("h", [1], walltime=12.5)
    reader = back(writer)
    assert (reader.Scalars("x")[0].wall_time, reader.Histograms("h")[0].wall_time) == (0, 12.5)
