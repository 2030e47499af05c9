import math
import tempfile

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from summaries import SummaryWriter, read_run, records, thin_runs
from tests.summaries.helpers import both_readers, examples, files, migrated, steps
from tests.summaries.test_reader import peak_memory, point, write_foreign

CURVES = st.lists(st.lists(st.integers(-99, 99), min_size=1, max_size=60), min_size=1, max_size=3)


@given(CURVES, st.integers(2, 20))
@examples(50)
def test_each_tag_keeps_its_ends_and_extremes_within_the_limit(curves, most):
    with tempfile.TemporaryDirectory() as root, pytest.MonkeyPatch.context() as patch:
        with SummaryWriter(f"{root}/large") as writer:
            for step in range(60):
                for tag, values in enumerate(curves):
                    if step < len(values):
                        writer.scalar(str(tag), values[step], step=step)
        patch.setattr(records, "BLOCK", 700)
        counts = thin_runs(f"{root}/large", f"{root}/small", most)
        thinned = both_readers(f"{root}/small")
    assert counts == {".": (sum(map(len, curves)), sum(map(len, thinned.values())))}
    for tag, values in enumerate(curves):
        kept, everything = thinned[str(tag)], list(enumerate(values))
        assert kept == sorted(set(kept) & set(everything))
        assert (kept[0], kept[-1]) == (everything[0], everything[-1])
        assert kept == everything if len(values) <= most else most // 2 <= len(kept) <= most
        if most >= 4:
            assert {min(values), max(values)} <= {value for _, value in kept}


def test_spikes_and_nans_stay_and_memory_does_not_grow_with_the_log(tmp_path, monkeypatch):
    spikes = {1234: 50, 20_000: -50, 41_001: math.nan, 55_555: math.inf}
    with SummaryWriter(tmp_path / "large", max_queue=10_000) as writer:
        for step in range(60_000):
            writer.scalar("x", spikes.get(step, math.sin(step)), step=step)
    before = files(tmp_path / "large")[0].read_bytes()
    monkeypatch.setattr(records, "BLOCK", 20_000)
    monkeypatch.setattr("summaries.index._SPAN", 20_000)
    _, peak = peak_memory(lambda: thin_runs(tmp_path / "large", tmp_path / "small", 50))
    assert set(spikes) < set(steps(tmp_path / "small"))
    assert peak < len(before) / 4
    assert [path.read_bytes() for path in (tmp_path / "large").iterdir()] == [before]


def test_every_kind_is_thinned_and_abandoned_points_are_left_out(tmp_path):
    with SummaryWriter(tmp_path / "large" / "a" / "train") as writer:
        writer.hparams({"rate": 1})
        for step in range(12):
            if step == 10:
                state = writer.state_dict()
            writer.global_step = step
            writer.histogram("histogram", [step])
            writer.image("image", np.zeros((2, 1, 1, 1)))
            writer.text("text", str(step))
            writer.embedding("embedding", [[step, 1]])
        writer.load_state_dict(state)
        writer.scalar("x", 0)
    thin_runs(tmp_path / "large", tmp_path / "small", 4)
    small = tmp_path / "small" / "a" / "train"
    reader = migrated(small)
    for tag in ("histogram", "image/0", "image/1", "text", "embedding"):
        assert [event.step for event in reader.Tensors(tag)] == [0, 1, 5, 9]
    assert read_run(small).hparams == {"rate": 1}
    assert len(list(small.glob("embeddings/*"))) == 4


def test_other_libraries_logs_are_thinned_as_they_are_read(tmp_path):
    (tmp_path / "large").mkdir()
    first = point(0)
    first.summary.value[0].tensor.ParseFromString(tf.make_tensor_proto(1.0).SerializeToString())
    bare = type(first).FromString(first.SerializeToString())
    first.summary.value[0].metadata.plugin_data.plugin_name = "scalars"
    write_foreign(tmp_path / "large" / "tfevents.1", [first, point(1)])
    write_foreign(tmp_path / "large" / "tfevents.2", [bare, point(1, value=2)])
    with pytest.warns(UserWarning, match="^2 points"):
        thin_runs(tmp_path / "large", tmp_path / "small")
    assert both_readers(tmp_path / "small") == {"x": [(0, 1), (1, 2)]}
    assert thin_runs(tmp_path / "large", tmp_path / "raw", raw=True) == {".": (4, 4)}


def test_the_output_is_new_and_outside_the_original(writer, tmp_path):
    writer.scalar("x", 0)
    writer.flush()
    for output in (tmp_path, tmp_path / "small"):
        with pytest.raises(ValueError, match="inside"):
            thin_runs(tmp_path, output)
    (tmp_path / "empty").mkdir()
    with pytest.raises(FileExistsError, match="new output"):
        thin_runs(tmp_path / "empty", tmp_path)
    with pytest.raises(ValueError, match="2 or more"):
        thin_runs(tmp_path, "memory://small", 1)
