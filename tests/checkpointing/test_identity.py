"""A restore keeps apart what was apart, and together what was one object."""

import dataclasses
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest

from checkpointing import CheckpointError, CheckpointManager
from checkpointing.internal import Snapshot


def resumed(folder, make, change):
    """A new state, into which one that `change` had changed was restored."""
    with CheckpointManager(folder, state := {"a": make()}) as manager:
        change(state["a"])
        manager.save(1)
    with CheckpointManager(folder, state := {"a": make()}) as manager:
        manager.restore()
    return state["a"]


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_rows_of_the_data_that_a_field_started_as_are_not_overwritten(tmp_path, library):
    data = pytest.importorskip(library).arange(4)

    def move(a):
        a.centres = a.centres + 10

    for _ in range(2):  # A resumed run must hand on what it was told.
        with CheckpointManager(tmp_path, {"a": (a := SimpleNamespace(centres=data[:2]))}) as saver:
            step = (saver.restore() or 0) + 1
            move(a)
            saver.save(step)
    a = SimpleNamespace(centres=data[:2])
    CheckpointManager(tmp_path, {"a": a}, read_only=True).restore()
    assert (data.tolist(), a.centres.tolist()) == ([0, 1, 2, 3], [20, 21])


@dataclasses.dataclass(frozen=True)
class Phase:
    rate: float


@pytest.mark.parametrize("kind", [Phase, lambda x: {"rate": [x]}, lambda x: [x], np.array])
def test_a_constant_that_a_field_started_as_is_not_overwritten(tmp_path, kind):
    phases = [kind(1.0), kind(2.0)]
    a = resumed(
        tmp_path, lambda: SimpleNamespace(p=phases[0]), lambda a: setattr(a, "p", phases[1])
    )
    assert (a.p, phases) == (kind(2.0), [kind(1.0), kind(2.0)])


def test_an_array_that_the_loop_has_let_go_of_is_filled_in_place(tmp_path):
    with CheckpointManager(tmp_path, {"a": (a := SimpleNamespace(w=np.zeros(1)))}) as manager:
        a.w = a.w + 1
        manager.save(1)
    w = np.zeros(1)
    CheckpointManager(tmp_path, {"a": SimpleNamespace(w=w)}, read_only=True).restore()
    assert w.tolist() == [1]


@pytest.mark.parametrize("kind", [list, deque])
def test_the_current_episode_stays_the_last_of_all(tmp_path, kind):
    def begin(a):
        a.current = [1]
        a.episodes.append(a.current)

    a = resumed(tmp_path, lambda: SimpleNamespace(episodes=kind(), current=[]), begin)
    a.current.append(2)
    assert list(a.episodes) == [[1, 2]]


def test_a_cursor_moves_and_the_arrays_stay_where_they_are(tmp_path):
    made = []

    def make():
        made[:] = np.zeros(1), np.zeros(1)
        return SimpleNamespace(current=made[0], tables=list(made))

    def move(a):
        a.current = a.tables[1]
        a.current += 5

    a = resumed(tmp_path, make, move)
    assert a.current is a.tables[1] is made[1]
    assert a.tables[0] is made[0]
    assert np.concatenate(made).tolist() == [0, 5]


def test_one_of_two_records_that_share_an_array_is_restored_in_place(tmp_path):
    w = np.ones(1)
    with CheckpointManager(tmp_path, {n: SimpleNamespace(w=w) for n in "ab"}) as manager:
        manager.save(1)
    w[:] = 0
    CheckpointManager(tmp_path, {"b": SimpleNamespace(w=w)}, read_only=True).restore(only="b")
    assert w.tolist() == [1]


def test_a_snapshot_does_not_overwrite_what_a_field_was_given_since():
    data = np.arange(4)
    a = SimpleNamespace(batch=data[:2], episodes=[current := [1]], current=current)
    before = Snapshot({"a": a})
    a.batch, a.current = data[2:], []
    before.restore()
    assert (data.tolist(), a.batch.tolist()) == ([0, 1, 2, 3], [0, 1])
    assert a.current is a.episodes[0]


def test_a_generator_spawns_no_child_twice(tmp_path):
    a = resumed(tmp_path, lambda: np.random.default_rng(0), lambda rng: rng.spawn(2))
    assert a.spawn(1)[0].random() == np.random.default_rng(0).spawn(3)[2].random()


def test_a_transposed_array_sums_to_the_same_bits(tmp_path):
    w = np.random.default_rng(0).random((50, 200)).T
    a = resumed(tmp_path, lambda: SimpleNamespace(w=None), lambda a: setattr(a, "w", w))
    assert a.w.sum(0).tolist() == w.sum(0).tolist()


def test_attributes_of_a_container_are_not_lost_in_silence(tmp_path):
    class Replay(deque):
        pass

    (replay := Replay()).beta = 0.4
    with pytest.raises(CheckpointError, match=r"a Replay with 'beta' beside.*add state_dict"):
        CheckpointManager(tmp_path, {"replay": replay})


def test_jax_arrays_that_took_the_place_of_numpy_ones_are_refused_at_the_save(tmp_path):
    jax = pytest.importorskip("jax")
    with CheckpointManager(tmp_path, state := {"w": np.zeros(1, "float32")}) as manager:
        state["w"] = jax.numpy.ones(1)
        with pytest.raises(CheckpointError, match=r"Cannot save 'w'.*of its kind"):
            manager.save(1)
