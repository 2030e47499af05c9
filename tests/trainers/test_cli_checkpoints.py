"""`stepkeeper checkpoints`."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from checkpointing import CheckpointManager, Keep
from tests.checkpointing.helpers import Box, data_file, flip
from trainers.cli import main


def make_state():
    layer, optimizer = keras.layers.Dense(2), keras.optimizers.SGD(momentum=0.9)
    layer.build((None, 3))
    optimizer.build(layer.trainable_weights)
    return {"layer": layer, "optimizer": optimizer, "count": tf.Variable(0), "box": Box()}


@pytest.fixture
def run(tmp_path):
    state = make_state()
    with CheckpointManager(tmp_path / "checkpoints", state, Keep(metric="loss")) as manager:
        for step, loss in ((10, 0.5), (20, 0.25), (60, 0.75)):
            state["layer"].bias.assign([step, 1])
            state["optimizer"].momentums[1].assign([step, 0])
            state["count"].assign(step)
            state["box"].contents = {"step": step}
            manager.save(step, {"loss": loss})
    return tmp_path


@pytest.fixture
def command(capsys):
    """Returns the status and the lines of output, with single spaces."""

    def call(*args):
        status = main(["checkpoints", *map(str, args)])
        out, err = capsys.readouterr()
        return status, [" ".join(line.split()) for line in (out + err).splitlines()]

    return call


def test_list_marks_best_latest_damaged_and_set_aside(run, command):
    flip(run / "checkpoints/step-10/manifest.json")
    (run / "checkpoints/step-70.abandoned").mkdir()
    status, lines = command("list", run)
    assert (status, lines[:2]) == (0, ["step saved size loss", "10 damaged"])
    assert lines[2].endswith("kB 0.25 best")
    assert lines[3].endswith("kB 0.75 latest")
    assert lines[4] == "set aside: step-70.abandoned"
    assert command("list", run / "checkpoints") == (status, lines)


def test_show_gives_keys_shapes_and_objects(run, command):
    _, lines = command("show", run, "--step", "best")
    assert {"loss = 0.25", "layer/kernel float32 (3, 2)", 'box state_dict {"step": 20}'} < set(
        lines
    )
    for path in ("step-20", "step-20/state"):
        assert command("show", run / "checkpoints" / path)[1][1:] == lines[1:]


@pytest.mark.parametrize(
    ("name", "count", "line"),
    [
        ("tf1_mnist", 27, "dense/kernel float32 (64, 512)"),
        ("tf2_keras_weights", 29, "layer_with_weights-2/kernel float32 (1600, 32)"),
    ],
)
def test_published_checkpoints_are_listed_shown_and_verified(real_data, command, name, count, line):
    path = real_data / "checkpoints" / name
    _, lines = command("show", path)
    assert f": {count} tensors" in lines[0]
    assert line in lines
    assert command("list", path)[1][0].startswith("stock checkpoint: ")
    assert command("verify", path)[0] == 0


def test_verify_finds_a_flipped_bit_and_moves_nothing(run, command):
    assert command("verify", run)[0] == 0
    flip(data_file(run / "checkpoints", 20))
    status, lines = command("verify", run)
    assert (status, ["is sound" in line for line in lines]) == (1, [True, False, True])
    assert command("verify", run, "--step", 60)[0] == 0
    assert command("verify", run, "--step", "best")[0] == 1
    assert command("verify", run / "checkpoints/step-20", "--step", 20)[0] == 1


def test_diff_names_what_changed_and_by_how_much(run, command):
    status, lines = command("diff", run)
    assert (status, lines[3:]) == (
        1,
        [
            "box state_dict differs",
            "count 1 of 1 values differ, by up to 40",
            "layer/bias 1 of 2 values differ, by up to 40",
            "optimizer/momentums/layer/bias 1 of 2 values differ, by up to 40",
        ],
    )
    assert command("diff", run, "--steps", 20, "best")[0] == 0
    tf.train.Checkpoint(count=tf.Variable([0.0]), new=tf.Variable(1)).write(run / "stock")
    assert {
        "count int32 () against float32 (1,)",
        "layer/bias only in the first",
        "new only in the second",
    } < set(command("diff", run, run / "stock")[1])


@pytest.mark.parametrize(
    ("flags", "mean"), [([], 30), (["--last", 2], 40), (["--steps", 60, 10], 35)]
)
def test_average_means_the_weights_and_takes_the_rest_from_the_last(run, command, flags, mean):
    assert command("average", run, "--output", run / "mean", *flags)[0] == 0
    state = make_state()
    assert CheckpointManager(run / "mean", state, read_only=True).restore() == 60
    np.testing.assert_equal(state["layer"].bias.numpy(), [mean, 1])
    assert (state["count"], state["optimizer"].momentums[1][0]) == (60, 60)


def test_an_average_takes_the_settings_of_its_run_along(run, command):
    (run / "config.json").write_text("{}")
    command("average", run / "checkpoints", "--output", run / "mean")
    assert (run / "mean/config.json").read_text() == "{}"


def test_export_writes_the_chosen_weights(run, command):
    status, lines = command(
        "export", run, "--output", run / "w.npz", "--step", "best", "--only", "layer"
    )
    assert (status, lines[0].endswith(f"wrote 2 tensors to {run}/w.npz.")) == (0, True)
    assert np.load(run / "w.npz")["layer/bias"].tolist() == [20, 1]
    assert "layer/kernel float32 (3, 2)" in command("show", run / "w.npz")[1]


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["export", ".", "--output", "w.pt"], "ends in .safetensors or .npz"),
        (["export", ".", "--output", "w.npz", "--only", "optimizer"], "no weights under"),
        (["export", ".", "--output", "w.npz", "--ema"], "no moving average"),
        (["list", "nowhere"], "no checkpoint in nowhere"),
        (["verify", "no/where"], "no checkpoint in no/where"),
        (["show", "checkpoints/checkpoint"], "is a file of no known kind. Give a checkpoint's"),
        (["show", ".", "--step", 5], "10, 20, 60"),
        (["average", ".", "--output", "checkpoints"], "already holds"),
        (["average", ".", "--output", "new", "--last", 4], "needs 4 checkpoints"),
    ],
)
def test_mistakes_get_one_line(run, command, monkeypatch, args, words):
    monkeypatch.chdir(run)
    status, (line,) = command(*args)
    assert status == 1
    assert words in line
