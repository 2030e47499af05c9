"""SIGKILL, the same command again, and the real TensorBoard."""

import re
import subprocess

import pytest

from scripts.campaigns.crash import Campaign, saved_tensors
from summaries import read_runs
from tests.support.jobs import STEPKEEPER, logged_step, started, stepkeeper, wait_until
from tests.support.tensorboard import serve
from tests.support.toy import files
from trainers import cli
from trainers.testing import curve_differences

# An epoch has 750 steps, and no checkpoint falls on the end of one.
TRAIN = "train mnist --filters 2 2 --hidden 16 --batch-size 4 --learning-rate 0.005 --steps 1000"
CADENCES = "--log-every 20 --save-every 170 --evaluate-every 300"


def command(logdir):
    return [*TRAIN.split(), *CADENCES.split(), "--logdir", logdir]


@pytest.mark.long
def test_a_killed_command_resumes_to_the_same_weights_and_curves(tmp_path):
    unbroken, killed = tmp_path / "unbroken", tmp_path / "runs" / "killed"
    expected = stepkeeper(*command(unbroken))
    assert expected.returncode == 0, expected.stderr
    with started([*STEPKEEPER, *command(killed)], stderr=subprocess.DEVNULL) as process:
        wait_until(
            lambda: logged_step(killed) > 200 and any(killed.glob("checkpoints/*/manifest*"))
        )
    assert process.returncode == -9

    resumed = stepkeeper(*command(killed))

    assert re.search(r"Resumed at step \d+0, in epoch \d, after batch \d+\.", resumed.stderr)
    assert resumed.stdout == expected.stdout
    assert saved_tensors(killed) == saved_tensors(unbroken)
    assert cli.main(["checkpoints", "diff", str(unbroken), str(killed)]) == 0
    assert not list(curve_differences(unbroken, killed))

    before = files(killed)
    assert stepkeeper(*command(killed)).stdout == expected.stdout
    assert files(killed) == before

    runs = read_runs(unbroken)
    for load_fast in (True, False):
        with serve(tmp_path / "runs", load_fast=load_fast) as board:
            for side, tag in [("train", "loss"), ("eval", "accuracy")]:
                series = runs[side].scalars(tag)
                points = zip(series.steps.tolist(), series.values.tolist(), strict=True)
                board.wait_for_scalars(f"killed/{side}", tag, points)
            assert board.steps("killed/eval", "misclassified", "images") == [300, 600, 900, 1000]
            kernel = "weights/sequential/dense/kernel"
            assert board.steps("killed/train", kernel, "histograms") == list(range(20, 1001, 20))


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_kill_aimed_at_each_phase_changes_nothing(tmp_path):
    campaign = Campaign(tmp_path, seed=1)

    campaign.run(kills=6)

    assert campaign.hits.total() == 6
    assert campaign.differences == []
