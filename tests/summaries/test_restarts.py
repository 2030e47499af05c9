"""After `load_state_dict`, the next write hides exactly what was logged since the state."""

import json
import shutil
import signal
import tempfile

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from summaries import DamageWarning, SummaryWriter, copy_run, read_events, read_run, sinks
from tests.summaries.helpers import both_readers, examples, files, migrated, steps


def log(writer, span, value=0.0):
    for step in span:
        writer.scalar("x", value, step=step)


def resume(logdir, state, **options):
    writer = SummaryWriter(logdir, **options)
    writer.load_state_dict(json.loads(json.dumps(state)))
    return writer


def overrun(logdir):
    """Logs steps 0 to 5, and returns the state from after step 2."""
    with SummaryWriter(logdir) as writer:
        log(writer, range(3))
        state = writer.state_dict()
        log(writer, range(3, 6))
    return state


def starts(logdir):
    events = [event for path in files(logdir) for event in read_events(path)]
    return [event.step for event in events if event.HasField("session_log")]


ACTIONS = st.one_of(
    st.tuples(st.just("log"), st.sampled_from("xyz"), st.integers(-2, 6)),
    st.tuples(st.just("log"), st.just("x"), st.integers(0, 3)),
    st.tuples(st.sampled_from(["save", "flush"])),
    st.tuples(st.sampled_from(["load", "restart"]), st.integers(0, 9)),
)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("protocol", ["file", "memory"])
@given(st.lists(ACTIONS, min_size=8, max_size=30), st.sampled_from([1, 400, 10**6]))
@examples(50)
def test_any_history_of_saves_loads_and_restarts_shows_what_a_list_would(
    protocol, actions, segment_bytes
):
    def as_curves(points):
        return {tag: [(s, v) for t, s, v in points if t == tag] for tag, _, _ in points}

    with tempfile.TemporaryDirectory() as root, pytest.MonkeyPatch.context() as patch:
        patch.setattr(sinks, "SEGMENT_BYTES", segment_bytes)
        logdir = f"{protocol}://{root}/run"
        writer = resume(logdir, {})
        saves, history, visible = [({}, [])], [], []
        for value, (action, *args) in enumerate([*actions, ("log", "x", 4)]):
            if action == "log":
                writer.scalar(args[0], value, step=args[1])
                visible = history = [*history, (*args, value)]
            elif action == "save":
                saves.append((writer.state_dict(), history))
            elif action == "flush":
                writer.flush()
            else:
                state, history = saves[-1 - args[0] % len(saves)]
                if action == "restart":
                    writer.close()
                    writer = resume(logdir, {})
                writer.load_state_dict(state)
        writer.close()
        assert both_readers(logdir) == as_curves(visible)

        state, history = saves[-1]
        if history:
            copy_run(logdir, f"{root}/copy", state)
            assert both_readers(f"{root}/copy") == as_curves(history)
            with resume(f"{root}/copy", state) as writer:
                writer.scalar("x", -1, step=0)
            assert both_readers(f"{root}/copy") == as_curves([*history, ("x", 0, -1)])


def test_old_files_never_change_and_raw_keeps_everything(tmp_path):
    state = overrun(tmp_path)
    (first,) = files(tmp_path)
    before = first.read_bytes()
    with resume(tmp_path, state) as writer:
        log(writer, [3], 1)
    assert first.read_bytes() == before
    assert both_readers(tmp_path) == {"x": [(0, 0), (1, 0), (2, 0), (3, 1)]}
    assert steps(tmp_path, raw=True) == [0, 1, 2, 3, 4, 5, 3]


def test_only_a_write_hides_anything(tmp_path):
    state = overrun(tmp_path)
    before = sorted(tmp_path.iterdir())
    with resume(tmp_path, state) as writer:
        writer.flush()
        writer.sync()
        assert writer.state_dict() == state
    writer.sync()
    assert sorted(tmp_path.iterdir()) == before
    assert steps(tmp_path) == [0, 1, 2, 3, 4, 5]


def test_a_provisional_point_stays_until_logging_goes_on(writer):
    log(writer, [0])
    state = writer.state_dict()
    log(writer, [7])
    writer.load_state_dict(state)
    writer.sync()
    assert steps(writer.logdir) == [0, 7]
    log(writer, [10])
    writer.flush()
    assert both_readers(writer.logdir) == {"x": [(0, 0), (10, 0)]}


def test_no_marker_is_written_where_there_is_nothing_to_hide(tmp_path):
    with resume(tmp_path, {}) as writer:
        log(writer, [0])
        writer.load_state_dict(writer.state_dict())
        log(writer, [1])
        state = writer.state_dict()
    assert len(files(tmp_path)) == 1
    with resume(tmp_path, state) as writer:
        log(writer, [2])
    assert (starts(tmp_path), steps(tmp_path)) == ([], [0, 1, 2])


def test_an_empty_state_hides_earlier_processes_but_no_other_writer(tmp_path):
    overrun(tmp_path)
    with SummaryWriter(tmp_path, filename_suffix=".eval") as other:
        other.scalar("other", 1, step=4)
    foreign = tf.summary.create_file_writer(str(tmp_path))
    with foreign.as_default():
        tf.summary.scalar("foreign", 2, step=5)
    foreign.close()
    with SummaryWriter(tmp_path) as writer:
        writer.scalar("early", 3, step=1)
        writer.global_step = 9
        writer.load_state_dict({})
        writer.scalar("x", 4)
    expected = {"other": [(4, 1)], "foreign": [(5, 2)], "early": [(1, 3)], "x": [(0, 4)]}
    assert both_readers(tmp_path) == expected


def test_a_writer_that_loads_nothing_adds_to_what_is_there(tmp_path):
    overrun(tmp_path)
    with SummaryWriter(tmp_path) as writer:
        state = writer.state_dict()
        log(writer, [1, 6])
    with resume(tmp_path, state) as writer:
        log(writer, [7])
    assert [step for step, _ in both_readers(tmp_path)["x"]] == [0, 1, 2, 3, 4, 5, 7]


def test_a_copied_folder_resumes_by_itself(tmp_path):
    state = overrun(tmp_path / "old")
    shutil.copytree(tmp_path / "old", tmp_path / "new[1]")
    with resume(tmp_path / "new[1]", state) as writer:
        log(writer, [3])
    assert (steps(tmp_path / "new[1]"), len(steps(tmp_path / "old"))) == ([0, 1, 2, 3], 6)


@pytest.mark.parametrize("name", ["events.out.tfevents.9999999999.zzz", "~tfevents"])
def test_new_files_sort_last_whatever_is_there(tmp_path, name):
    (tmp_path / name).touch()
    for step in range(12):
        with SummaryWriter(tmp_path) as writer:
            log(writer, [step])
    assert files(tmp_path)[0].name == name
    assert both_readers(tmp_path) == {"x": [(step, 0) for step in range(12)]}


def test_a_kill_during_the_rewind_changes_nothing(tmp_path, python):
    state = overrun(tmp_path)
    code = f"""
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)  # the marker is being committed
        writer = SummaryWriter(logdir, max_queue=0)
        writer.load_state_dict({state})
        writer.scalar("x", 1, step=3)
    """
    python(code, status=-signal.SIGKILL)
    assert len(both_readers(tmp_path)["x"]) == 6
    with resume(tmp_path, state) as writer:
        log(writer, [3], 2)
    assert both_readers(tmp_path) == {"x": [(0, 0), (1, 0), (2, 0), (3, 2)]}


def test_the_projector_forgets_abandoned_embeddings(writer, tmp_path):
    config = tmp_path / "projector_config.pbtxt"
    config.write_text('embeddings { tensor_name: "foreign" }')
    writer.embedding("kept", np.eye(2))
    state = writer.state_dict()
    writer.embedding("abandoned", np.eye(2))
    writer.load_state_dict(state)
    writer.embedding("new", np.eye(2))
    listed = [name in config.read_text() for name in ("foreign", "kept", "abandoned", "new")]
    assert listed == [True, True, False, True]
    assert read_run(tmp_path).tags == {"kept": "embedding", "new": "embedding"}


def test_a_foreign_state_is_refused_and_changes_nothing(writer):
    writer.global_step = 3
    with pytest.raises(ValueError, match="state_dict"):
        writer.load_state_dict({"step": 1})
    assert writer.global_step == 3


def test_a_point_logged_by_epoch_does_not_make_a_restart_copy_the_log(tmp_path):
    with resume(tmp_path, {}) as writer:
        log(writer, range(1000))
        writer.scalar("by epoch", 0, step=1)
        state = writer.state_dict()
    for value in range(3):
        with resume(tmp_path, state) as writer:
            log(writer, [1000], value)
            writer.scalar("by epoch", value, step=2)
    first, *later = (path.stat().st_size for path in files(tmp_path))
    assert max(later) < 1000 < first / 30
    stored = both_readers(tmp_path)
    assert stored == {
        "x": [*((s, 0) for s in range(1000)), (1000, 2)],
        "by epoch": [(1, 0), (2, 2)],
    }


def test_only_the_forgotten_value_of_an_event_is_repeated(writer):
    writer.image("i", np.zeros((2, 1, 1, 1)), max_images=2, step=5)
    state = writer.state_dict()
    writer.image("i", np.ones((1, 1, 1, 1)), step=5)
    writer.load_state_dict(state)
    log(writer, [6])
    writer.flush()
    reader = migrated(writer.logdir)
    assert [[event.step for event in reader.Tensors(tag)] for tag in ("i/0", "i/1")] == [[5], [5]]


@pytest.mark.parametrize(("kept", "left"), [(0.5, [0]), (0.01, []), (None, [])])
def test_events_that_the_state_counts_on_and_that_are_gone_are_reported(tmp_path, kept, left):
    with resume(tmp_path, {}) as writer:
        log(writer, range(8))
        state = writer.state_dict()
    (path,) = files(tmp_path)
    data = path.read_bytes()
    path.unlink()
    if kept:
        path.write_bytes(data[: int(kept * len(data))])
    with pytest.warns(DamageWarning, match="have a gap"), resume(tmp_path, state) as writer:
        log(writer, [8])
    assert steps(tmp_path) == [*left, 8]


@pytest.mark.parametrize("lose", [shutil.rmtree, lambda path: path.rename(path.with_name("bin"))])
def test_logging_goes_on_when_the_folder_is_deleted(tmp_path, lose):
    logdir = tmp_path / "train"
    with resume(logdir, {}, max_queue=0) as writer:
        log(writer, [0, 1])
        lose(logdir)
        with pytest.warns(DamageWarning, match="was deleted or moved"):
            log(writer, [2, 3])
        state = writer.state_dict()
        log(writer, [4])
    with pytest.warns(DamageWarning, match="have a gap"), resume(logdir, state) as writer:
        log(writer, [4], 1)
    assert both_readers(logdir) == {"x": [(2, 0), (3, 0), (4, 1)]}


def test_tensorboard_has_no_complaint_about_the_header_of_a_late_restart(tmp_path, caplog):
    state = {}
    for step in range(9):
        with resume(tmp_path, state, filename_suffix=".long" * 20) as writer:
            log(writer, [step])
            state = writer.state_dict()
    assert migrated(tmp_path).GetSourceWriter() == 'stepkeeper {"format": 2}'
    assert caplog.messages == []


def test_a_copy_has_the_embeddings_and_what_the_writer_found_there(tmp_path):
    parent, child = tmp_path / "parent", tmp_path / "child"
    overrun(parent)
    with SummaryWriter(parent) as writer:
        writer.embedding("kept", np.eye(2), ["a", "b"])
        state = writer.state_dict()
        writer.embedding("later", np.eye(3))
    copy_run(parent, child, state)
    assert read_run(child).tags == {"kept": "embedding", "x": "scalar"}
    assert len(list(child.glob("embeddings/*"))) == 2
    assert (child / "projector_config.pbtxt").read_text().count("tensor_name") == 1
