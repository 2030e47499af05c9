"""Costs grow no faster than the job. These tests count bytes and calls, and never time."""

import cProfile
import json
import pstats
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy

from checkpointing import Checkpoint, MismatchError, average, export
from scripts.benchmarks import costs
from scripts.benchmarks.costs import restore, save
from summaries import read_run, records
from tests.checkpointing.helpers import Box


def calls(work):
    """How many functions `work` calls in this thread."""
    profile = cProfile.Profile()
    profile.runcall(work)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("transitions", [200, 1500])
def test_frames_that_transitions_share_are_stored_and_restored_once(tmp_path, transitions):
    assert max(costs.shared_frames(tmp_path, transitions).values()) < 1.5


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("episode", [5, 50, 1100])
def test_shared_frames_come_back_in_their_places(tmp_path, library, episode):
    full = pytest.importorskip(library).full
    frames = [full((2,), i) for i in range(1101)]
    steps = [(frames[i], frames[i + 1], frames[0]) for i in range(1100)]
    save(tmp_path, {"box": Box(all=[steps[i : i + episode] for i in range(0, 1100, episode)])})
    restore(tmp_path, {"box": (box := Box())})

    back = [step for each in box.contents["all"] for step in each]
    assert [[int(frame[0]) for frame in step] for step in back] == [
        [i, i + 1, 0] for i in range(1100)
    ]
    assert len({id(frame) for step in back for frame in step}) == 1101


def test_episodes_are_saved_by_columns(tmp_path):
    items = [(np.full(4, i), i, 1.0, np.zeros(4), False) for i in range(8000)]
    nested = deque(items[i : i + 200] for i in range(0, 8000, 200))

    # Item by item, each transition would take hundreds of calls and two arrays.
    assert calls(lambda: save(tmp_path / "nested", {"buffer": nested})) < 10 * len(items)
    assert len(Checkpoint.open(tmp_path / "nested").specs) == 5 * len(nested)
    restore(tmp_path / "nested", {"buffer": (back := deque())})
    np.testing.assert_equal(list(back), list(nested))


def test_the_current_episode_stays_the_last_of_many(tmp_path):
    episodes = deque([(np.zeros(1), i) for i in range(100)] for _ in range(30))
    save(tmp_path, {"a": SimpleNamespace(episodes=episodes, current=episodes[-1])})
    restore(tmp_path, {"a": (a := SimpleNamespace(episodes=deque(), current=[]))})
    assert a.current is a.episodes[-1]
    assert [i for _, i in a.current] == list(range(100))


def test_short_lists_outside_a_queue_are_filled_in_place_however_many(tmp_path):
    save(tmp_path, {"a": SimpleNamespace(nets=[list(net) for net in np.ones((40, 30, 2))])})
    table = np.zeros((40, 30, 2))
    restore(tmp_path, {"a": SimpleNamespace(nets=[list(net) for net in table])})
    assert table.all()


def test_restoring_the_rows_of_one_array_is_linear(tmp_path):
    def cost(count):
        saved, table = np.arange(2.0 * count).reshape(-1, 2), np.zeros((count, 2))
        save(tmp_path / str(count), {"rows": list(saved)})
        made = calls(lambda: restore(tmp_path / str(count), {"rows": list(table)}))
        np.testing.assert_equal(table, saved)
        return made

    assert cost(800) < 4.2 * cost(200)


class Refuser(Box):
    def load_state_dict(self, contents):
        self.seen = [*getattr(self, "seen", []), self.watched.tolist()]
        if contents["saved"]:
            raise ValueError("no")


def test_an_object_sees_restored_arrays_and_its_refusal_takes_them_back(tmp_path):
    saved = SimpleNamespace(w=np.ones(2), grown=np.ones(3))
    save(tmp_path, {"a": saved, "table": np.ones(2), "z": Box(saved=True)})
    a = SimpleNamespace(w=(w := np.zeros(2)), grown=(grown := np.zeros(1)))
    (refuser := Refuser(saved=False)).watched = table = np.zeros(2)

    with pytest.raises(MismatchError, match="'z' refused"):
        restore(tmp_path, {"a": a, "table": table, "z": refuser})

    assert refuser.seen[0] == [1, 1]
    assert (a.w is w, a.grown is grown) == (True, True)
    assert not np.concatenate([w, grown, table]).any()


def test_restores_exports_averages_and_warm_starts_need_little_extra_memory(tmp_path):
    extra = costs.memory(tmp_path, mebibytes=48)
    assert max(map(extra.pop, ["x restore", "x restore under Run", "x warm_start"])) < 1.25
    assert max(extra.values()) < 16 / 48


def test_streamed_files_hold_tensors_of_every_size_and_width(tmp_path):
    rng = np.random.default_rng(0)
    kinds = [(3, "f2"), ((), "f8"), (300_000, "f4"), (0, "f4"), (5, "f8"), (600_000, "f2")]
    states = [{f"w{i}": np.array(rng.random(n), t) for i, (n, t) in enumerate(kinds)} for _ in "ab"]
    for step, state in enumerate(states):
        save(tmp_path / "run", state, step)
    average(tmp_path / "run", tmp_path / "mean", [0, 1])
    means = {
        k: ((x.astype(float) + states[1][k]) / 2).astype(x.dtype) for k, x in states[0].items()
    }

    for name, load in ("w.safetensors", safetensors.numpy.load_file), ("w.npz", np.load):
        export(tmp_path / "mean", tmp_path / name)
        np.testing.assert_equal(dict(load(tmp_path / name)), means)


def test_restarting_a_log_takes_no_more_memory_for_a_longer_one(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "BLOCK", 1 << 17)
    short, long = (costs.log_restart(tmp_path / str(n), n)["MiB"] for n in (10_000, 40_000))
    assert long < 1.1 * short
    loss = read_run(tmp_path / "40000").scalars("loss")
    assert (len(loss), loss.values[-1]) == (40_001, 3)


def test_each_call_of_train_adds_the_same_to_the_manifest(tmp_path):
    costs.train_calls(tmp_path, 12)
    manifest = json.loads((tmp_path / "checkpoints/step-12/manifest.json").read_text())
    edits = manifest["objects"]["trainer/ledger"]["edits"]
    assert len(edits) == 11
    assert len(json.dumps(edits[-1])) < len(json.dumps(edits[0])) + 30  # its numbers are longer
