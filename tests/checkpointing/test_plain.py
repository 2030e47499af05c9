"""Plain Python and NumPy data is put back where it was, with its types."""

import collections
import dataclasses
import enum
import random
import sys
import tracemalloc
from collections import Counter, defaultdict, deque
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpointing import Checkpoint, CheckpointError, CheckpointManager, MismatchError
from checkpointing.format import encoding
from checkpointing.internal import Snapshot
from tests.checkpointing.helpers import Box, load, run, save


class Transition(NamedTuple):
    observation: np.ndarray
    action: int
    reward: float
    following: np.ndarray | None


@dataclasses.dataclass(frozen=True, slots=True)
class Episode:
    length: int
    name: str


class Phase(enum.IntEnum):
    EXPLORE = 0
    EXPLOIT = 1


@dataclasses.dataclass
class Agent:
    rng: np.random.Generator
    weight: tf.Variable
    epsilon: float = 1.0
    phase: Phase = Phase.EXPLORE
    best: Episode | None = None
    replay: deque = dataclasses.field(default_factory=lambda: deque(maxlen=1500))
    episodes: list = dataclasses.field(default_factory=list)
    visits: Counter = dataclasses.field(default_factory=Counter)

    def __post_init__(self):
        self.values = defaultdict(lambda: defaultdict(lambda: 0.5))
        self.totals = np.zeros(3)
        self.noise = {"scale": 1, "sources": [random.Random(0)]}

    def act(self, steps):
        for _ in range(steps):
            observation, action = self.rng.random(2, np.float32), int(self.rng.integers(3))
            following = None if action == 2 else observation + 1
            reward = self.noise["sources"][0].random()
            self.replay.append(Transition(observation, action, reward, following))
            self.visits[action, "a"] += 1
            self.values[action][len(self.episodes)] += reward
            self.totals[action] += reward
            self.epsilon *= 0.999
        self.weight.assign_add(steps)
        self.phase, self.best = Phase.EXPLOIT, Episode(steps, "é")
        self.episodes.append(self.best)
        parts = (self.replay, self.visits, self.totals, self.episodes, self.epsilon, self.phase)
        return repr((*parts, int(self.weight), [dict(row) for row in self.values.values()]))


@pytest.mark.parametrize("steps", [5, 1600])
def test_an_agent_goes_on_as_if_it_had_never_stopped(tmp_path, steps):
    first, second = (Agent(np.random.default_rng(seed), tf.Variable(0)) for seed in (1, 2))
    first.act(steps)
    save(tmp_path, {"agent": first})
    held = second.replay, second.totals, second.rng
    load(tmp_path, {"agent": second})
    assert all(
        a is b for a, b in zip(held, (second.replay, second.totals, second.rng), strict=True)
    )
    assert second.values[0]["unseen"] == first.values[0]["unseen"] == 0.5
    assert second.act(3) == first.act(3)
    assert len(Checkpoint.open(tmp_path).specs) < 30


def test_listed_arrays_and_collections_are_filled_in_place(tmp_path):
    def make():
        rows = np.zeros(2, [("x", "f4", 2), ("name", "U2")])
        disk = np.memmap(tmp_path / "map", np.int16, "w+", shape=4)
        parts = [rows, disk, np.zeros((2, 3)).T, deque(maxlen=2), Counter(), set()]
        return {"parts": parts, "groups": defaultdict(list)}

    first = make()
    rows, disk, columns, queue, counts, seen = first["parts"]
    rows[1], disk[2], columns[0, 1], counts["a"] = ((1, 2), "é"), 7, 3, 2
    queue.extend("abc"), seen.add((1, 2)), first["groups"][3].append(Path("a"))
    save(tmp_path / "run", first)
    expected = repr(first)
    second = make()
    held = list(second["parts"])
    load(tmp_path / "run", second)
    assert repr({**second, "parts": held}) == expected


@pytest.mark.parametrize(
    ("saved", "now", "words"),
    [
        (np.ones(2), np.zeros(3), r"saved as float64 \(2,\), and is now float64 \(3,\)"),
        (np.ones(2), np.zeros(2, "f4"), "now float32"),
        (deque([1], 2), deque(maxlen=3), "maxlen=2.*maxlen=3"),
        (Episode(1, ""), dataclasses.make_dataclass("Episode", ["length"])(0), "now has length"),
    ],
)
def test_data_that_does_not_fit_is_refused_and_nothing_changes(tmp_path, saved, now, words):
    save(tmp_path, {"a": SimpleNamespace(n=1, array=np.ones(1)), "x": saved})
    state = {"a": SimpleNamespace(n=0, array=np.zeros(1)), "x": now}
    before = repr(state)
    with pytest.raises(MismatchError, match=words) as raised:
        load(tmp_path, state)
    assert (raised.value.keys, repr(state)) == (["x"], before)


def test_places_that_share_an_object_at_the_start_get_their_own_values(tmp_path):
    rows = np.arange(4.0).reshape(2, 2)
    saved = SimpleNamespace(a=np.ones(2), b=np.full(2, 2.0), row=-rows[1], rows=rows, c=[[1], [2]])
    save(tmp_path, {"x": saved})
    start, rows = np.zeros(2), np.zeros((2, 2))
    fresh = SimpleNamespace(a=start, b=start, row=rows[0], rows=rows, c=[[]] * 2)
    load(tmp_path, {"x": fresh})
    assert repr(fresh) == repr(saved)


def test_a_listed_array_is_not_overwritten_through_a_field_that_starts_as_the_same_one(tmp_path):
    weights = np.ones(2)
    save(tmp_path, {"a": SimpleNamespace(best=-weights, now=weights), "weights": weights})
    weights = np.zeros(2)
    record = SimpleNamespace(best=weights, now=weights)
    load(tmp_path, {"a": record, "weights": weights})
    assert (weights.tolist(), record.best.tolist(), record.now is weights) == (
        [1, 1],
        [-1, -1],
        True,
    )


def test_a_class_that_the_program_lacks_is_never_imported(tmp_path):
    Gone = dataclasses.make_dataclass("Gone", ["x"], namespace={"__module__": "this"})
    Pair = collections.namedtuple("Pair", "a b")
    save(tmp_path, {"pairs": deque([Pair(1, 2)]), "gone": deque([Gone(1)])})
    Gone.__name__ = Pair.__name__ = "Renamed"
    state = {"pairs": deque(), "gone": deque()}
    with pytest.raises(MismatchError, match=r"Gone with the fields x.*Define or import"):
        load(tmp_path, state)
    load(tmp_path, state, only="pairs")
    assert (repr(state["pairs"][0]), "this" in sys.modules) == ("Pair(a=1, b=2)", False)


def test_the_global_generators_can_be_listed(tmp_path):
    state = {"python": random, "numpy": np.random}
    save(tmp_path, state)
    snapshot = Snapshot(state, only_random=True)
    expected = random.gauss(), np.random.normal()
    for put_back in (snapshot.restore, lambda: load(tmp_path, state)):
        put_back()
        assert (random.gauss(), np.random.normal()) == expected


def cyclic():
    contents = {"items": []}
    contents["items"].append(contents)
    return contents


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (Box(a=cyclic()), "'x': its state_dict.. contains itself at 'a/items/0'"),
        (SimpleNamespace(a=cyclic()), "'x': it contains itself"),
        (Box(a=nested(5000)), "nested too deeply"),
        (SimpleNamespace(a=[len]), "builtin_function_or_method at 'a/0'"),
        (SimpleNamespace(a=np.ma.array([1])), "masked array"),
        (np.broadcast_to(1, 3), "read-only"),
        (np.array([None]), "nothing is pickled"),
    ],
    ids=range(7),
)
def test_what_could_not_come_back_is_refused_at_once(tmp_path, value, words):
    with pytest.raises(CheckpointError, match=words):
        CheckpointManager(tmp_path, {"x": value})


@pytest.mark.parametrize(
    "grow",
    [
        lambda state: state["listed"].append(np.ones(1)),
        lambda state: setattr(state["record"], "late", defaultdict(lambda: 1)),
        lambda state: setattr(state["record"], "late", random.Random()),
    ],
)
def test_what_a_restart_would_have_no_place_for_is_refused_at_the_first_save(tmp_path, grow):
    state = {"listed": [], "record": SimpleNamespace(late=None)}
    with CheckpointManager(tmp_path, state) as manager:
        grow(state)
        with pytest.raises(CheckpointError, match=r"'(listed/0|record/late)'.*Make it earlier"):
            manager.save(1)
        manager.restore()
        manager.save(1)


def test_a_large_buffer_costs_one_copy_to_save(tmp_path):
    state = {"replay": SimpleNamespace(rows=np.ones(8 << 20, np.uint8))}
    tracemalloc.start()
    save(tmp_path, state)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 1 < peak / (8 << 20) < 1.25


leaves = st.sampled_from(
    [
        None,
        True,
        1,
        2**70,
        -0.0,
        float("nan"),
        "é",
        b"x",
        1j,
        np.int8(1),
        np.array(2.0),
        np.ones(2),
        Phase(1),
    ]
)
items = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.builds(Episode, inner, inner)
        | st.builds(Transition, inner, inner, inner, inner)
        | st.builds(deque, st.lists(inner, max_size=2), st.just(2))
        | st.dictionaries(st.sampled_from(["a", "$a", 1, True, (1,)]), inner, max_size=2)
    ),
    max_leaves=5,
)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(items, min_size=1, max_size=4))
def test_a_long_sequence_of_any_items_comes_back_as_it_was(kinds):
    record = SimpleNamespace(items=kinds * 9)
    expected = repr(record)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encoding, "LONG", 4)
        snapshot = Snapshot({"x": record})
    record.items = []
    snapshot.restore()
    assert repr(record) == expected


WITHOUT_TENSORFLOW = """
import sys, numpy as np
from checkpointing import *
from trainers.cli import main
with CheckpointManager(sys.argv[1], {"w": np.ones(2)}) as manager:
    manager.save(1), manager.save(2), manager.restore(), manager.rollback(2)
for action in ("list", "show", "verify", "diff"):
    assert main(["checkpoints", action, sys.argv[1]]) == 0
assert not {"tensorflow", "keras", "torch", "jax"} & set(sys.modules)
"""


def test_a_state_without_tensorflow_never_imports_it(tmp_path):
    result = run(sys.executable, "-c", WITHOUT_TENSORFLOW, tmp_path)
    assert result.returncode == 0, result.stderr
