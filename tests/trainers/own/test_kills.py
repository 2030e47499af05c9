"""Loops as people write them, killed at random lines."""

import random
import signal

import pytest

from checkpointing import Checkpoint
from tests.trainers.own.launcher import LOOPS, launch
from trainers.folders.diff import diff

TORCH = (LOOPS / "torch_classifier.txt").read_text()
STATEFUL = (
    "from torchdata.stateful_dataloader import StatefulDataLoader\nloader = StatefulDataLoader"
)
STREAM = """
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (Noisy()[i] for i in torch.randperm(22))

loader = torch.utils.data.DataLoader(Stream(), 4)
"""
LOADER = "loader = torch.utils.data.DataLoader(Noisy(), 4, shuffle=True)\n"
SCRIPTS = {path.stem: path.read_text() for path in sorted(LOOPS.glob("*.txt"))} | {
    "torch_workers": TORCH.replace(
        "=True)\nmodel", "=True, num_workers=2, persistent_workers=True)\nmodel"
    ),
    "torch_stateful": TORCH.replace("loader = torch.utils.data.DataLoader", STATEFUL),
    "torch_stream": TORCH.replace(LOADER, STREAM),
}
NAMES = [pytest.param(x, marks=[pytest.mark.slow] * (not x.startswith("numpy"))) for x in SCRIPTS]


def assert_same(folder, last, whole):
    assert last.status == 0, last.said
    assert "ResumeWarning" not in last.said
    assert last.result == whole.result
    difference = diff(folder / "whole/run", folder / "broken/run")
    assert (difference.variables, difference.curves, difference.unpaired) == ({}, {}, {})


@pytest.mark.parametrize("name", NAMES)
def test_a_loop_ends_alike_however_often_it_is_killed(name, tmp_path):
    script, chance = SCRIPTS[name], random.Random(name)
    whole = launch(tmp_path / "whole", script)
    assert whole.status == 0, whole.said
    assert ("tensorflow" in whole.modules) == name.startswith("tensorflow")

    said = ""
    for number in [signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGINT] * 2:
        stop = number, chance.randrange(whole.lines // 8, whole.lines // 3)
        attempt = launch(tmp_path / "broken", script, stop=stop)
        assert attempt.status in (0, -number) or "KeyboardInterrupt" in attempt.said, attempt.said
        said += attempt.said

    assert "Resumed at step" in said
    assert "repeated exactly" in said
    assert_same(tmp_path, launch(tmp_path / "broken", script), whole)
    assert_same(tmp_path, launch(tmp_path / "broken", script), whole)


@pytest.mark.parametrize("name", [x for x in NAMES if x.values[0].startswith(("numpy", "torch_c"))])
@pytest.mark.long
def test_a_loop_that_gets_one_step_at_a_time_ends_alike(name, tmp_path):
    script = SCRIPTS[name].replace(
        "RESULT = ", "RESULT = run.finished and ", name != "numpy_policy"
    )
    whole = launch(tmp_path / "whole", script)
    last_step, steps = Checkpoint.open(tmp_path / "whole/run/checkpoints").step, [0]

    while steps[-1] < last_step:
        attempt = launch(tmp_path / "broken", script, max_seconds=0, save_every=None)
        steps.append(Checkpoint.open(tmp_path / "broken/run/checkpoints").step)
        assert steps[-1] > steps[-2], attempt.said

    assert len(steps) > 6
    assert_same(tmp_path, launch(tmp_path / "broken", script), whole)


@pytest.mark.slow
def test_the_number_of_workers_changes_no_batch(tmp_path):
    whole = launch(tmp_path / "whole", TORCH)

    assert_same(tmp_path, launch(tmp_path / "broken", SCRIPTS["torch_workers"]), whole)
