import struct
import tempfile
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.hparams import metadata as hparams_metadata
from tensorboard.summary.writer.record_writer import RecordWriter, masked_crc32c

from summaries import DamageWarning, SummaryWriter, read_events, read_run, read_runs, to_frame
from tests.summaries.helpers import curves, examples, files, migrated, shown, steps


def write_foreign(path, events):
    """Writes with TensorBoard's own record writer, and returns where each record starts."""
    with open(path, "wb") as file:
        starts = []
        for event in events:
            starts.append(file.tell())
            RecordWriter(file).write(event.SerializeToString())
    return starts


def point(step, tag="x", value=0, time=1):
    values = [{"tag": tag, "simple_value": value}]
    return Event(wall_time=time, step=step, summary={"value": values})


def start(step):
    return Event(step=step, session_log={"status": "START"})


def assert_same_as_tensorboard(logdir):
    run, reader = read_run(logdir, raw=True), migrated(logdir)
    others = tags_of(reader, "graph_tagged_run_metadata") | tags_of(reader, "hparams")
    assert set(run.tags) == set(reader.Tags()["tensors"]) - others
    if (tag := hparams_metadata.SESSION_START_INFO_TAG) in others:
        content = reader.SummaryMetadata(tag).plugin_data.content
        items = hparams_metadata.parse_session_start_info_plugin_data(content).hparams.items()
        assert run.hparams == {name: item.ListFields()[0][1] for name, item in items}
    for tag, kind in run.tags.items():
        theirs = shown(reader, tag)
        if kind == "scalar":
            series = run.scalars(tag)
            np.testing.assert_array_equal(series.values, [value for _, value in theirs])
            assert series.steps.tolist() == [step for step, _ in theirs]
            assert series.wall_times.tolist() == [event.wall_time for event in reader.Tensors(tag)]
        elif kind == "histogram":
            for ours, (_, rows) in zip(run.histograms(tag).values, theirs, strict=True):
                table = np.stack([ours.edges[:-1], ours.edges[1:], ours.counts], axis=1)
                np.testing.assert_allclose(table, rows, rtol=1e-6)
        elif kind in ("image", "audio"):
            series, skip = (run.images(tag), 2) if kind == "image" else (run.audio(tag), 0)
            ours = list(zip(series.steps, (item.data for item in series.values), strict=True))
            assert ours == [(step, data) for step, blobs in theirs for data in blobs[skip:]]
        else:
            ours = [array.ravel().tolist() for array in run.tensors(tag).values]
            assert ours == [array.ravel().tolist() for _, array in theirs]
    return {*run.tags.values(), *["hparams"] * bool(run.hparams)}


def tags_of(reader, plugin):
    return set(reader.PluginTagToContent(plugin)) if plugin in reader.ActivePlugins() else set()


def test_files_of_other_projects_read_as_in_tensorboard(real_data):
    folders = sorted((real_data / "tfevents").iterdir())
    with warnings.catch_warnings():
        warnings.simplefilter("error", DamageWarning)
        kinds = set().union(*map(assert_same_as_tensorboard, folders))
    assert kinds >= {"scalar", "histogram", "image", "hparams", "graph"}
    (torn,) = files(real_data / "tfevents" / "tf1_truncated_tail")
    assert len(list(read_events(torn))) == 91


def test_tensor_encodings_read_as_in_tensorboard(tmp_path):
    writer = tf.summary.create_file_writer(str(tmp_path))
    with writer.as_default():
        for step in range(40):
            tf.summary.scalar("a", step / 3, step)
            tf.summary.scalar("b", -step, step)
        tf.summary.histogram("h", [1, 2, 2, 5], 0)
        tf.summary.image("i", tf.ones([2, 3, 4, 3]), 0)
        tf.summary.audio("s", tf.fill([2, 5, 1], 0.5), 8000, 0)
        tf.summary.text("t", "λ", 0)
        tf.summary.write("raw", [1, 2], 0)
    writer.close()
    assert len(assert_same_as_tensorboard(tmp_path)) == 6
    run = read_run(tmp_path)
    assert run.images("i").values[1].numpy().tolist() == np.full((3, 4, 3), 255).tolist()
    clip = run.audio("s").values[1]
    assert (clip.sample_rate, clip.numpy().tolist()) == (8000, [[0.5]] * 5)
    assert run.text("t").values == ["λ"]


def test_old_encodings_read_as_in_tensorboard(writer):
    writer.scalar("x", 1)
    writer.histogram("h", [1, 2, 2, 5])
    writer.image("i", np.ones((2, 3, 4, 3)))
    writer.audio("s", [0.5], 8000)
    writer.flush()
    assert len(assert_same_as_tensorboard(writer.logdir)) == 4


def test_scalar_tensors_of_any_type_are_read_and_metadata_need_come_only_once(tmp_path):
    numbers = [np.float64(0.1), np.int64(3), np.float16(0.5), np.float32([2]), np.True_]
    events = [Event(summary={"value": [{"tag": "x"}]}) for _ in numbers]
    for event, number in zip(events, numbers, strict=True):
        event.summary.value[0].tensor.ParseFromString(
            tf.make_tensor_proto(number).SerializeToString()
        )
    events[0].summary.value[0].metadata.plugin_data.plugin_name = "scalars"
    write_foreign(tmp_path / "tfevents", events)
    assert read_run(tmp_path).scalars("x").values.tolist() == [0.1, 3, 0.5, 2, 1]


POINTS = st.tuples(
    st.integers(-(2**63), 2**63 - 1) | st.integers(0, 200),
    st.sampled_from(["a", "b", "λ", "longer"]),
    st.floats(width=32, allow_nan=False),
)


@given(st.lists(POINTS, min_size=1, max_size=20))
@examples(50)
def test_scalars_decoded_in_bulk_are_those_that_protobuf_wrote(points):
    points *= 20
    with tempfile.TemporaryDirectory() as logdir:
        write_foreign(Path(logdir, "tfevents"), [point(*each) for each in points])
        expected = {tag: [(s, v) for s, t, v in points if t == tag] for _, tag, _ in points}
        assert curves(logdir) == expected


def test_a_later_foreign_file_replaces_the_points_that_it_repeats_and_no_others(tmp_path):
    write_foreign(tmp_path / "tfevents.1", [*map(point, [0, 1, 1, 0, 2, 3]), point(2, "other")])
    write_foreign(tmp_path / "tfevents.2", [point(2, value=1)])
    write_foreign(tmp_path / "tfevents.3", [point(2, value=2)])
    with pytest.warns(UserWarning, match="^2 points .* left out.*--raw"):
        shown = curves(tmp_path)
    assert shown == {"x": [(0, 0), (1, 0), (1, 0), (0, 0), (3, 0), (2, 2)], "other": [(2, 0)]}
    assert steps(tmp_path, raw=True) == [0, 1, 1, 0, 2, 3, 2, 2]


@pytest.mark.filterwarnings("error")
def test_jobs_that_write_their_steps_out_of_order_are_no_restart(tmp_path):
    for job, step in enumerate([100, 300, 400, 200]):
        write_foreign(tmp_path / f"tfevents.{job}", [point(step, time=job)])
    assert steps(tmp_path) == [100, 300, 400, 200]


def test_a_foreign_start_hides_all_tags_from_its_step_on(tmp_path):
    write_foreign(tmp_path / "tfevents.1", [point(0), start(0), point(5), point(7, "other")])
    write_foreign(tmp_path / "tfevents.2", [start(6), point(8), point(9), start(9)])
    with pytest.warns(UserWarning, match="^2 points"):
        assert curves(tmp_path) == {"x": [(0, 0), (5, 0), (8, 0)]}


@pytest.mark.filterwarnings("error")
def test_foreign_writers_that_overlap_in_time_are_no_restart(tmp_path):
    writers = [tf.summary.create_file_writer(str(tmp_path), filename_suffix=s) for s in "ab"]
    for step in range(100):
        with writers[step % 2].as_default():
            tf.summary.scalar("x", step, step)
    for writer in writers:
        writer.close()
    assert steps(tmp_path) == list(range(100))


def test_a_restart_replaces_the_points_of_all_the_writers_before_it(tmp_path):
    write_foreign(tmp_path / "tfevents.1", [point(s, time=s) for s in (0, 2, 4)])
    write_foreign(tmp_path / "tfevents.2", [start(0), *(point(s, time=s) for s in (1, 3, 5))])
    write_foreign(tmp_path / "tfevents.3", [point(s, time=9) for s in (3, 4, 5)])
    with pytest.warns(UserWarning, match="^3 points"):
        assert steps(tmp_path) == [0, 1, 2, 3, 4, 5]


@pytest.mark.filterwarnings("error::summaries.DamageWarning")
def test_a_torn_or_zeroed_tail_is_normal(tmp_path):
    path = tmp_path / "tfevents"
    last = write_foreign(path, map(point, range(3)))[-1]
    data = path.read_bytes()
    for torn in [*(data[:end] for end in range(last, len(data))), data[:last] + bytes(4096)]:
        path.write_bytes(torn)
        assert steps(tmp_path) == [0, 1]


def test_any_flipped_byte_is_reported_and_costs_only_its_record(tmp_path):
    path = tmp_path / "tfevents"
    starts = write_foreign(path, map(point, range(4)))
    data = path.read_bytes()
    for at in range(len(data)):
        path.write_bytes(data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :])
        hit = np.searchsorted(starts, at, "right") - 1
        with pytest.warns(DamageWarning, match=f"{path} is damaged at byte {starts[hit]};"):
            assert steps(tmp_path) == [step for step in range(4) if step != hit]


def test_records_written_on_behind_a_torn_one_are_found(tmp_path):
    path = tmp_path / "tfevents"
    starts = write_foreign(path, map(point, range(5)))
    data = path.read_bytes()
    path.write_bytes(data[: starts[1] + 15] + data[starts[2] :])
    with pytest.warns(DamageWarning):
        assert [event.step for event in read_events(path)] == [0, 2, 3, 4]


def peak_memory(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_length_beyond_the_file_allocates_nothing(tmp_path):
    length = struct.pack("<Q", 2**31)
    (tmp_path / "tfevents").write_bytes(
        length + struct.pack("<I", masked_crc32c(length)) + b"x" * 9
    )
    result, peak = peak_memory(lambda: curves(tmp_path))
    assert (result, peak < 1e6) == ({}, True)


def test_a_tensor_is_filled_with_its_last_value_but_not_to_any_size(tmp_path):
    def value(tag, size):
        shape = {"dim": [{"size": size}]}
        return {"tag": tag, "tensor": {"dtype": 1, "tensor_shape": shape, "float_val": [1, 2]}}

    values = [value("small", 4), value("huge", 2**40)]
    write_foreign(tmp_path / "tfevents", [Event(summary={"value": values})])
    assert read_run(tmp_path).tensors("small").values[0].tolist() == [1, 2, 2, 2]
    with pytest.raises(ValueError, match="claims"):
        read_run(tmp_path).tensors("huge")


def test_scalars_among_images_need_memory_for_the_scalars_only(writer):
    noise = np.random.default_rng(0).integers(0, 256, (1050, 1050), np.uint8)
    for step in range(30):
        writer.scalar("x", 0, step=step)
        writer.image("i", noise, step=step)
    writer.flush()
    result, peak = peak_memory(lambda: steps(writer.logdir))
    assert result == list(range(30))
    assert peak < files(writer.logdir)[0].stat().st_size / 4
    assert (read_run(writer.logdir).images("i").values[-1].numpy()[..., 0] == noise).all()


def test_following_sees_growth_a_completed_record_and_a_restart(writer, tmp_path):
    following = read_run(tmp_path).follow(interval=0, timeout=0)
    assert next(following).tags == {}
    writer.scalar("x", 0, step=1)
    state = writer.state_dict()
    writer.scalar("x", 0, step=2)
    writer.flush()
    (path,) = files(tmp_path)
    data = path.read_bytes()
    path.write_bytes(data[:-5])
    assert next(following).scalars("x").steps.tolist() == [1]
    path.write_bytes(data)
    assert next(following).scalars("x").steps.tolist() == [1, 2]
    writer.load_state_dict(state)
    writer.scalar("x", 0, step=3)
    writer.flush()
    assert next(following).scalars("x").steps.tolist() == [1, 3]
    assert list(following) == []


def test_runs_are_found_at_any_depth_and_make_one_frame(tmp_path):
    pytest.importorskip("pandas")
    for step, name in enumerate([".", "a[1]/train", "b"]):
        with SummaryWriter(tmp_path / name) as writer:
            writer.scalar("x", 0.5, step=step)
            writer.text("t", "no scalar")
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    frame = to_frame(read_runs(tmp_path))
    assert list(frame) == ["run", "tag", "step", "wall_time", "value"]
    rows = [[".", "x", 0, 0.5], ["a[1]/train", "x", 1, 0.5], ["b", "x", 2, 0.5]]
    assert frame.drop(columns="wall_time").to_numpy().tolist() == rows
    assert to_frame({}).shape == (0, 5)


def test_mistakes_say_what_there_is(tmp_path):
    with SummaryWriter(tmp_path / "train") as writer:
        writer.scalar("loss", 1)
    with pytest.raises(FileNotFoundError, match="nowhere"):
        read_run(tmp_path / "nowhere")
    with pytest.raises(KeyError, match="train"):
        read_run(tmp_path).scalars("loss")
    with pytest.raises(KeyError, match="loss"):
        read_run(tmp_path / "train").scalars("los")
    with pytest.raises(KeyError, match="kind is scalar"):
        read_run(tmp_path / "train").images("loss")


@pytest.mark.parametrize("fields", ['"format": 2', '"format": 99, "stream": "a"'])
def test_a_newer_format_is_refused(tmp_path, fields):
    header = Event(source_metadata={"writer": f"stepkeeper {{{fields}}}"})
    write_foreign(tmp_path / "tfevents", [header])
    with pytest.raises(ValueError, match="upgrade"):
        read_run(tmp_path)


def test_a_header_may_lack_optional_fields_and_have_unknown_ones(tmp_path):
    fields = '{"format": 1, "suffix": "", "stream": "a", "offset": 0, "later": true}'
    header = Event(source_metadata={"writer": f"stepkeeper {fields}"})
    write_foreign(tmp_path / "tfevents", [header, point(3)])
    assert steps(tmp_path) == [3]
