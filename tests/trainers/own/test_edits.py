"""What a Run makes of an edited script."""

import signal

import pytest

from checkpointing import Checkpoint
from tests.trainers.own.launcher import LOOPS, launch

SCRIPTS = {path.stem: path.read_text() for path in LOOPS.glob("*.txt")}


def cases(table):
    marks = {name: [pytest.mark.slow] * name.startswith(("torch", "jax")) for name in table}
    marks |= {name: [pytest.mark.long] for name in table if name.startswith("tensorflow")}
    return [pytest.param(name, rows, marks=marks[name], id=name) for name, rows in table.items()]


def edited(name, *pairs):
    script = SCRIPTS[name]
    for old, new in zip(pairs[::2], pairs[1::2], strict=True):
        assert old in script, old
        script = script.replace(old, new)
    return script


def files(folder):
    paths = [*folder.glob("run/checkpoints/step-*/*"), *folder.glob("run/*/events*")]
    return {path: path.read_bytes() for path in paths}


CHANGES = {
    "numpy_bandit": [
        ("0.1 * (reward", "0.2 * (reward", "the loop has changed"),
        ("= 1.0, coll", "= 0.5, coll", "epsilon was 1.0, and is now 0.5"),
        ("[0, 1, 2]", "[2, 1, 0]", "arms"),
    ],
    "numpy_policy": [("x.sum(1)", "x.max(1)", "rollout has changed")],
    "torch_classifier": [
        ("CrossEntropyLoss()", "CrossEntropyLoss(label_smoothing=0.1)", "label_smoothing was 0.0"),
        ("nn.ReLU()", "nn.Tanh()", "model: 2 was ReLU, and is now Tanh"),
        ("Dropout(0.2)", "Dropout(0.3)", "p was 0.2, and is now 0.3"),
        ("lr=0.01", "lr=0.02", "optimizer/lr was 0.01 and is now 0.02, and no step remains"),
        ("lr=0.01", "lr=0.01, weight_decay=0.1", "weight_decay was 0 and is now 0.1"),
        ("gamma=0.5", "gamma=0.9", "gamma was 0.5"),
        ("0.1 * (torch", "0.2 * (torch", "data (loader)"),
        ("Noisy(), 4", "Noisy(), 5", "batch_size was 4, and is now 5"),
        ("manual_seed(0)", "manual_seed(1)", "seed was 0 and is now 1"),
        ("criterion = ", "nn.init.zeros_(model[0].weight)\ncriterion = ", "starting weights"),
        ("if i % 2:", "if i % 3:", "train has changed"),
    ],
    "torch_agent": [("CartPole-v1", "CartPole-v0", "env"), ("0.98**", "0.9**", "choose")],
    "jax_network": [
        ("adam(0.01)", "adam(0.02)", "was -0.01, and is now -0.02"),
        ("** 2", "** 4", "update has changed"),
        ("key(0)", "key(1)", "key"),
    ],
    "tensorflow_tutorial": [
        ('6, "relu"', '6, "tanh"', "activation was relu, and is now tanh"),
        ("from_logits=True", "from_logits=False", "from_logits"),
        ("[4], 0, 0.1", "[4], 0, 0.3", "data (train_set)"),
    ],
}


@pytest.mark.parametrize(("name", "rows"), cases(CHANGES))
def test_an_edit_is_refused_before_anything_is_touched(name, rows, tmp_path):
    assert launch(tmp_path, SCRIPTS[name]).status == 0
    before = files(tmp_path)

    for old, new, phrase in rows:
        said = launch(tmp_path, edited(name, old, new)).said
        assert phrase in said.partition("ChangedError: ")[2], said

    assert files(tmp_path) == before


NO_CHANGES = {
    "numpy_bandit": ["epsilon", "chance", "rewards", "gains", "0.95", "0.95  # Slowly."],
    "numpy_stages": [
        "seen =",
        "n =",
        "seen +",
        "n +",
        "seen >",
        "n >",
        "=seen",
        "=n",
        " seen,",
        " n,",
    ],
    "torch_classifier": [
        *("total", "running", "losses", "curve", "average", "mean"),
        *("        model.eval()", "        print(epoch)\n        model.eval()"),
        *("RESULT", "torch.save(model.state_dict(), 'last.pt')\nRESULT"),
    ],
}


@pytest.mark.parametrize(("name", "pairs"), cases(NO_CHANGES))
def test_names_comments_and_code_below_the_block_are_no_change(name, pairs, tmp_path):
    whole = launch(tmp_path / "whole", SCRIPTS[name])
    launch(tmp_path / "broken", SCRIPTS[name], stop=(signal.SIGTERM, whole.lines // 2))

    resumed = launch(tmp_path / "broken", edited(name, *pairs))

    assert "Resumed" in resumed.said
    assert getattr(resumed, "result", resumed.said) == whole.result


TARGETS = {
    "numpy_bandit": ("steps(30)", "steps(13)"),
    "torch_classifier": ("epochs(3)", "epochs(2)"),
    "tensorflow_tutorial": ("epochs(3)", "epochs(1)"),
}


@pytest.mark.parametrize(("name", "pair"), cases(TARGETS))
def test_a_higher_target_goes_on_and_a_lower_one_never_gets_the_longer_run(name, pair, tmp_path):
    whole, short = launch(tmp_path / "whole", SCRIPTS[name]), launch(tmp_path, edited(name, *pair))

    assert launch(tmp_path, SCRIPTS[name]).result == whole.result
    again = launch(tmp_path, edited(name, *pair))
    assert "stepkeeper rewind" in again.said or again.result == short.result


RATES = {"torch_classifier": ("lr=0.01", "lr=0.0"), "tensorflow_tutorial": ("m(0.01)", "m(0.0)")}


@pytest.mark.parametrize(("name", "pair"), cases(RATES))
def test_a_new_rate_applies_to_the_steps_that_remain(name, pair, tmp_path):
    launch(tmp_path, edited(name, "epochs(3)", "epochs(2)"))
    before = Checkpoint.open(tmp_path / "run/checkpoints")
    key = next(
        key
        for key in before.specs
        if key.startswith("model") and ("kernel" in key or "0.weight" in key)
    )
    weight = before.read([key])[key]

    assert "new values, which are used" in launch(tmp_path, edited(name, *pair)).said
    after = Checkpoint.open(tmp_path / "run/checkpoints")
    assert after.step > before.step
    assert (after.read([key])[key] == weight).all()


def test_an_allowed_change_needs_the_flag_only_once(tmp_path):
    launch(tmp_path, edited("numpy_bandit", "steps(30)", "steps(10)"))
    script = edited("numpy_bandit", "0.95", "0.5")

    assert (
        "Continuing with changes"
        in launch(tmp_path, script, allow_changes=True, max_seconds=0).said
    )
    assert launch(tmp_path, script).result[1] == pytest.approx(0.95**10 * 0.5**20)


def test_each_version_gets_a_folder_by_its_id(tmp_path):
    script = edited("numpy_bandit", '"run"', '"runs/{id}"')
    versions = [script.replace("s(30)", "s(9)"), script, script.replace("0.95", "0.9"), script]

    said = [launch(tmp_path, version).said for version in versions]

    assert ["Resumed" in each for each in said] == [False, True, False, True], said
    assert len([*tmp_path.glob("runs/*")]) == 2


def test_a_loop_without_a_seed_resumes_in_the_same_process(tmp_path):
    script = """
import numpy as np
from trainers import Run
def train(steps):
    weights = np.ones(3)
    with Run("run", {"weights": weights}) as run:
        for step in run.steps(steps):
            weights += np.random.rand()
train(2)
train(4)
"""
    attempt = launch(tmp_path, script)

    assert attempt.status == 0, attempt.said
    assert "Resumed at step 2" in attempt.said


def test_a_script_with_stages_finds_its_id_again(tmp_path):
    script = """
import numpy as np
from trainers import Run
np.random.seed(0)
weights = np.ones(3)
with Run("runs/{id}", {"weights": weights}) as run:
    for step in run.steps(2):
        weights += 1
    for step in run.steps(4):
        weights *= 2
"""
    assert [launch(tmp_path, script).status for _ in range(2)] == [0, 0]
    assert len([*tmp_path.glob("runs/*")]) == 1
