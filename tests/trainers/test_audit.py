"""The Trainer says so when a resume cannot be exact."""

import io

import keras
import numpy as np
import pytest
import tensorflow as tf

from summaries import SummaryWriter
from tests.support.toy import ROWS, toy
from trainers import ResumeWarning, Trainer, TrainingError, set_seed
from trainers.checks import machine
from trainers.testing import assert_resumable, curve_differences

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
every_mode = pytest.mark.parametrize("mode", ["eager", "graph", "xla"])


@every_mode
def test_a_changed_variable_outside_the_state_is_named(mode, tmp_path):
    kept, lost = tf.Variable(0.0, name="kept"), tf.Variable([0.0, 0.0], name="lost")

    def train_step():
        kept.assign_add(1.0)
        lost.assign_add([1.0, 1.0])

    with pytest.raises(TrainingError, match=r"changes lost \(2,\), which the state lacks"):
        Trainer(train_step, None, {"kept": kept}, logdir=tmp_path, mode=mode).train(steps=3)
    assert not list(tmp_path.glob("checkpoints/*/"))


def test_a_change_in_a_rare_branch_of_a_nested_function_is_found():
    average = tf.Variable(0.0, name="average")

    @tf.function
    def update(step):
        for _ in tf.range(2):
            if step % 1000 == 0:
                average.assign_add(1.0)

    trainer = Trainer(lambda: update(trainer.step_tensor), None, {})
    with pytest.raises(TrainingError, match="average"):
        trainer.train(steps=1)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_forgotten_optimizer_is_found(mode):
    w, optimizer = keras.Variable(1.0), keras.optimizers.Adam(name="forgotten")

    with pytest.raises(TrainingError, match="forgotten/iteration"):
        Trainer(lambda: optimizer.apply([w * 1], [w]), None, {"w": w}, mode=mode).train(steps=1)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_frozen_network_may_stay_outside_the_state(mode):
    layers = keras.layers
    teacher = keras.Sequential([layers.LSTM(2), layers.BatchNormalization(), layers.Dropout(0.5)])
    teacher.build((None, 3, 1))
    x = tf.Variable(ROWS[:, :, None])

    def train_step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(teacher(x, training=False) ** 2)
        x.assign_sub(tape.gradient(loss, x))

    Trainer(train_step, None, {"x": x}, mode=mode).train(steps=2)

    assert (x.numpy() != ROWS[:, :, None]).any()


def test_an_object_with_a_state_dict_answers_for_its_variables():
    class Counter:
        def __init__(self):
            self.parts = {"count": tf.Variable(0)}

        def state_dict(self):
            return {"count": int(self.parts["count"])}

        def load_state_dict(self, state):
            self.parts["count"].assign(state["count"])

    counter = Counter()
    trainer = Trainer(lambda: {"n": counter.parts["count"].assign_add(1)}, None, {"c": counter})

    assert trainer.train(steps=3).train == {"n": 2}


def test_a_draw_that_a_trace_fixes_is_the_same_after_a_restart(tmp_path):
    def train(steps):
        np.random.seed(steps)
        with pytest.warns(UserWarning, match="Draw with tf.random"):
            return Trainer(lambda: {"x": np.random.rand()}, None, {}, logdir=tmp_path).train(steps)

    assert train(1).train == train(2).train


def test_another_library_version_is_reported(tmp_path, monkeypatch):
    toy(tmp_path).train(steps=2)
    monkeypatch.setattr(keras, "__version__", "99")

    with pytest.warns(ResumeWarning, match='keras was "3.* and is now "99"'):
        toy(tmp_path).train(steps=3)


@pytest.mark.parametrize(
    ("changes", "message"), [("w", "w differs"), ("result", "train/count differs from step 6")]
)
def test_assert_resumable_names_the_first_difference(changes, message):
    def make(logdir):
        set_seed(0)
        w, calls = tf.Variable(0.0), io.BytesIO()  # Nobody can save what is in a file.

        def train_step():
            calls.write(b".")
            w.assign_add(calls.tell() if changes == "w" else 1)
            return {"count": calls.tell()}

        options = {"log_every": 2, "mode": "eager", "allow_changes": True}
        return Trainer(train_step, None, {"w": w}, logdir=logdir, **options)

    with pytest.raises(AssertionError, match=message):
        assert_resumable(make, steps=8, stops=[4])


def test_a_graph_that_is_traced_again_is_no_difference_of_curves(tmp_path):
    for name in ("first", "second", "none"):
        with SummaryWriter(tmp_path / name) as writer:
            writer.scalar("loss", 1.0)
            if name != "none":
                inner = tf.function(lambda x: x + 1)
                writer.graph(lambda x, inner=inner: inner(x), tf.zeros(2))

    assert not list(curve_differences(tmp_path / "first", tmp_path / "second"))
    assert list(curve_differences(tmp_path / "first", tmp_path / "none"))


def test_the_audit_does_not_depend_on_what_its_caller_is_named():
    def build():
        Trainer(lambda: {"x": np.random.rand()}, None, {}).train(steps=1)

    with pytest.warns(UserWarning, match="only while it is traced"):
        build()


def test_xla_may_go_with_the_gpu_that_it_came_with(tmp_path, monkeypatch):
    here = machine.environment
    with monkeypatch.context() as patch:
        patch.setattr(machine, "environment", lambda replicas: here(replicas) | {"gpus": ["A100"]})
        toy(tmp_path, mode="xla").train(steps=2)

    with pytest.warns(ResumeWarning, match="gpus"):
        assert toy(tmp_path, mode="graph").train(steps=3).step == 3
