"""Readers beside a run that prunes, with the pruning put before each of their reads in turn."""

import itertools

import numpy as np
import pytest

from checkpointing import Checkpoint, CheckpointManager, Keep, export, warm_start
from checkpointing.stores import open_store
from summaries import open_folder
from trainers.cli import main

KEEP = Keep(last=2, best=1, metric="loss")


def advance(run, steps):
    with CheckpointManager(run / "checkpoints", {"w": (w := np.zeros(2))}, KEEP) as manager:
        for step in steps:
            w[:] = step
            manager.save(step, {"loss": 1 / step})


@pytest.fixture(params=[[3], [3, 4]], ids=["the oldest", "all"])
def moments(request, tmp_path, monkeypatch):
    """Yields runs of steps 1 and 2. In the nth, newer steps replace them before the nth read."""
    countdown = [-1, None]

    def interrupted(read):
        def read_after_pruning(*args, **options):
            countdown[0] -= 1
            if countdown[0] == 0:
                advance(countdown[1], request.param)
            return read(*args, **options)

        return read_after_pruning

    store = open_store(tmp_path)
    for owner, names in (store, ["steps", "read_into"]), (open_folder(tmp_path), ["read", "size"]):
        for name in names:
            monkeypatch.setattr(type(owner), name, interrupted(getattr(type(owner), name)))

    def runs():
        for moment in itertools.count(1):
            advance(run := tmp_path / str(moment), [1, 2])
            countdown[:] = moment, run
            yield run
            if countdown[0] > 0:
                assert moment > 2
                return

    return runs()


@pytest.mark.parametrize(
    ("command", "status", "prints"),
    [
        ("checkpoints list {run}", 0, "best, latest"),
        ("checkpoints verify {run}", 0, "is sound"),
        ("checkpoints show {run} --step best", 0, "1 tensors"),
        ("checkpoints diff {run}", 1, "2 of 2 values differ, by up to 1"),
        ("checkpoints export {run} --output {run}/w.npz", 0, "wrote 1 tensors"),
        ("diff {run} {run}", 0, "The curves agree"),
    ],
)
@pytest.mark.long
def test_a_command_takes_a_pruned_step_for_no_error(moments, capsys, command, status, prints):
    for run in moments:
        assert main(command.format(run=run).split()) == status
        out, err = capsys.readouterr()
        assert (prints in out, "damaged" in out, err) == (True, False, "")


@pytest.mark.parametrize("flags", [[], ["--last", "2"]])
@pytest.mark.long
def test_an_average_is_of_the_steps_that_it_names(moments, capsys, flags):
    for run in moments:
        assert main(["checkpoints", "average", str(run), "--output", f"{run}/mean", *flags]) == 0
        first, last = map(
            int, capsys.readouterr().out.split("steps ")[1].split(" in")[0].split(",")
        )
        state = {"w": np.zeros(2)}
        warm_start(state, run / "mean")
        assert state["w"][0] == (first + last) / 2


@pytest.mark.parametrize("step", [None, "best"])
@pytest.mark.parametrize("reader", ["restore", "warm_start", "export", "open"])
def test_the_newest_or_best_is_chosen_again(moments, step, reader):
    for run in moments:
        state = {"w": np.zeros(2)}
        if reader == "restore":
            CheckpointManager(run, state, read_only=True).restore(step)
        elif reader == "warm_start":
            warm_start(state, run, step)
        elif reader == "export":
            export(run, run / "w.npz", step)
            state = dict(np.load(run / "w.npz"))
        else:
            state["w"][:] = Checkpoint.open(run, step).step
        assert state["w"][0] >= 2
