import json
import math

import pytest

from checkpointing import CheckpointManager
from summaries import SummaryWriter, read_run
from tests.support.logs import write_run
from tests.support.toy import steps_of
from tests.trainers.folders.conftest import contents, make
from trainers.cli import main
from trainers.folders.fork import fork


def stepkeeper(capsys, *args):
    status = main(list(map(str, args)))
    return status, "".join(capsys.readouterr()).splitlines()


def test_a_rewound_run_trains_again_from_there_and_nothing_is_deleted(trained, parent, capsys):
    saved = set(contents(parent / "checkpoints" / "step-15").values())
    status, said = stepkeeper(capsys, "rewind", parent, "--step", 5)
    assert (status, "10, 15" in said[1]) == (0, True)
    assert set(contents(parent / "checkpoints" / "step-15.abandoned").values()) == saved

    make(parent).train(steps=7)
    assert steps_of(parent / "train") == [3, 6, 7]
    make(parent).train(steps=15)
    assert stepkeeper(capsys, "diff", trained, parent)[0] == 0


def test_rewinding_brings_back_the_config_of_that_step(parent, capsys):
    make(parent, config={"b": 2}, allow_changes=True).train(steps=20)
    assert read_run(parent / "eval").hparams == {"b": 2}
    stepkeeper(capsys, "rewind", parent, "--step", 15)
    config = json.loads((parent / "config.json").read_text())
    assert read_run(parent / "eval").hparams == config == {"a": 1}


def test_rewinding_refuses_a_step_that_is_gone_a_live_run_and_a_typo(parent, capsys):
    cases = [(parent, 7, "5, 10, 15"), (parent, 5, "in use"), (parent / "typo", 5, "typo")]
    with CheckpointManager(parent / "checkpoints", {}) as manager:
        for folder, step, message in cases:
            status, (line,) = stepkeeper(capsys, "rewind", folder, "--step", step)
            assert (status, message in line) == (1, True)
        assert (manager.steps, (parent / "typo").exists()) == ([5, 10, 15], False)


def test_diff_names_the_setting_the_first_point_and_the_variables(parent, tmp_path, capsys):
    fork(parent, tmp_path / "child", 5)
    trainer = make(tmp_path / "child", config={"a": 2}, allow_changes=True)
    trainer.train(steps=6)
    trainer.state["w"].assign_add([1, 0])
    trainer.train(steps=12)

    status, said = stepkeeper(capsys, "diff", parent, tmp_path / "child")
    assert status == 1
    assert said[:2] == ["Settings that differ:", "  config.a: 1 against 2"]
    assert said[3] == "  in the second, after step 5: config.a was 1 and is now 2"
    assert said[4] == "The curves part at step 9:"
    assert said[5].startswith("  train/loss: ")
    assert "  eval/loss and 2 more: ends at step 15 against 12" in said
    variables = said[said.index("Variables that differ in checkpoint 10:") + 1 :]
    assert {"velocity", "w"} <= {line.split(":")[0].strip() for line in variables}


@pytest.mark.parametrize(
    ("hparams", "values", "expected"),
    [
        ({"a": 1}, [1, math.nan, 3], None),
        ({"a": 2}, [1, math.nan, 3], "  a: 1 against 2"),
        ({"a": 1}, [1, 2, 4], "  x: nan against 2"),
        ({"a": 1}, [1, math.nan], "  x: ends at step 30 against 20"),
        ({"a": 1}, [], "  x: only in the first"),
    ],
)
def test_diff_takes_any_folders_of_events(tmp_path, capsys, hparams, values, expected):
    write_run(tmp_path / "a", {"a": 1}, own={"x": [1, math.nan, 3], "time/rate": [1]})
    write_run(tmp_path / "b", hparams, own={"x": values, "time/rate": [2]})
    status, said = stepkeeper(capsys, "diff", tmp_path / "a", tmp_path / "b")
    assert status == bool(expected)
    assert [line for line in said if line.startswith(" ")] == [expected] * status


@pytest.mark.parametrize("kind", ["histogram", "image", "generic"])
def test_diff_compares_other_kinds_than_scalars(tmp_path, capsys, kind):
    for name, last in (("a", 0.0), ("b", 1.0)):
        with SummaryWriter(tmp_path / name) as writer:
            for step, value in enumerate([0.5, last]):
                getattr(writer, kind)("x", [[value]], step=step)
    assert (
        "The curves part at step 1:" in stepkeeper(capsys, "diff", *sorted(tmp_path.iterdir()))[1]
    )
