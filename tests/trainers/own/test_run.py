"""A Run in this process: its logs, its saves, and what it refuses."""

import itertools
import random
import threading
import time
import weakref

import numpy as np
import pytest

from checkpointing import Checkpoint, CheckpointManager, Keep
from summaries import read_run
from trainers import NonFiniteError, Run, TrainingError, fork
from trainers.cli import main


def curve(folder, tag):
    points = read_run(folder).scalars(tag)
    return dict(zip(points.steps.tolist(), points.values.tolist(), strict=True))


def saved_steps(folder):
    return CheckpointManager(folder / "checkpoints", {}, read_only=True).steps


def test_logs_are_means_at_the_runs_step(tmp_path):
    with Run(tmp_path, {}, log_every=4) as run:
        for epoch in run.epochs(2):
            for number in run.batches([1, 2, 3]):
                run.log({"a/b": number}, step=run.step)
                run.writer.scalar("own", number)
                if number == 3:
                    run.log(rare=np.float32([epoch]))
            run.log(epoch=epoch)
            run.log_eval(score=run.step)

    assert curve(tmp_path / "train", "a/b") == {4: 1.75, 6: 2.5}
    assert curve(tmp_path / "train", "step") == {4: 2.5, 6: 5.5}
    assert curve(tmp_path / "train", "rare") == {4: 0, 6: 1}
    assert curve(tmp_path / "train", "own") == {1: 1, 2: 2, 3: 3, 4: 1, 5: 2, 6: 3}
    assert curve(tmp_path / "train", "epoch") == curve(tmp_path / "eval", "score") | {3: 0, 6: 1}
    assert saved_steps(tmp_path) == [3, 6]


def test_an_epoch_without_batches_is_one_step_and_the_best_one_is_kept(tmp_path):
    with Run(tmp_path, {}, log_every=1, keep=Keep(last=1, best=1, metric="accuracy")) as run:
        for epoch in run.epochs(5):
            run.log(loss=epoch)
            run.log_eval(accuracy=-abs(epoch - 1))

    assert curve(tmp_path / "train", "loss") == {1: 0, 2: 1, 3: 2, 4: 3, 5: 4}
    assert saved_steps(tmp_path) == [2, 5]


@pytest.mark.parametrize("logs", [True, False])
def test_no_checkpoint_holds_a_nan(logs, tmp_path):
    w = np.ones(2)

    with pytest.raises(NonFiniteError, match="last good checkpoint is step 4"):  # noqa: PT012, SIM117
        with Run(tmp_path, {"w": w}, save_every=2) as run:
            for step in run.steps(20):
                w *= np.nan if step == 5 else 2
                run.log(loss=w[0] if logs else np.inf)

    assert saved_steps(tmp_path) == [2, 4]


def counting(folder, fails_at=None, **options):
    w, total = np.zeros(1), 0
    with Run(folder, {"w": w}, **options) as run:
        for epoch in run.epochs(4):
            for number in run.batches([1, 2, 3]):
                if run.step == fails_at:
                    raise OSError
                w += number * random.random()
                total += number
                run.log(w=w)
            if epoch == 2:
                break
    return float(w[0]), total, run.finished


def test_an_error_does_not_end_the_run_as_a_break_does(tmp_path):
    with pytest.raises(OSError):  # noqa: PT011
        counting(tmp_path / "a", fails_at=5)

    assert counting(tmp_path / "a") == counting(tmp_path / "b") == counting(tmp_path / "a", 10)
    assert saved_steps(tmp_path / "a") == [3, 6, 9]


def test_the_time_limit_leaves_the_block_at_the_saved_step(tmp_path):
    before = random.getstate()

    assert counting(tmp_path, max_seconds=0)[1:] == (1, False)
    assert saved_steps(tmp_path) == [1]
    assert random.getstate() == before


def test_the_same_objects_may_go_into_another_block(tmp_path):
    w, total, blocks = np.zeros(1), 0, 0
    for epochs in (2, 4):
        finished = False
        while not finished:
            with Run(tmp_path, {"w": w}, max_seconds=0) as run:
                for _ in run.epochs(epochs):
                    for number in run.batches([1, 2, 3]):
                        w += number
                        total += number
            finished, blocks = run.finished, blocks + 1
        w *= 10

    assert (w[0], total, blocks) == (1320, 24, 12)


def test_the_tools_take_the_folder(tmp_path, capsys):
    whole = counting(tmp_path / "a", save_every=1, keep=Keep(last=None), config={"rate": 1})
    fork(tmp_path / "a", tmp_path / "b", 4)
    assert counting(tmp_path / "b", config={"rate": 1}) == whole
    assert not main(["diff", str(tmp_path / "a"), str(tmp_path / "b")])
    assert not main(["rewind", str(tmp_path / "a"), "--step", "5"])
    assert counting(tmp_path / "a", config={"rate": 1}) == whole

    assert not main(["show", str(tmp_path / "a")])
    assert not main(["runs", str(tmp_path)])
    printed = capsys.readouterr().out
    assert "steps:    5 to 9, for epochs=4" in printed
    assert "a@4" in printed


@pytest.mark.parametrize("options", [{"max_seconds": 0}, {"save_every": 1}])
def test_a_loop_that_does_not_repeat_is_stopped(options, tmp_path):
    def train(fails_at, **more):
        with Run(tmp_path, {}, log_every=1, **more) as run:
            for step in run.steps(9):
                if step == fails_at:
                    raise OSError
                run.log(loss=time.perf_counter())

    train(None, max_seconds=0)
    with pytest.raises(TrainingError, match="did not repeat"):
        train(None, **options)
    assert saved_steps(tmp_path) == [1]


def test_what_cannot_come_back_is_refused_in_the_first_step(tmp_path):
    numbers, lock = itertools.count(), None
    with pytest.raises(TrainingError, match=r"iterator of its own \(numbers\)"):  # noqa: PT012, SIM117
        with Run(tmp_path / "a", {}) as run:
            for _ in run.steps(9):
                run.log(number=next(numbers))
    assert next(numbers) == 1

    with pytest.raises(TrainingError, match="The loop changes lock"):  # noqa: PT012, SIM117
        with Run(tmp_path / "b", {}) as run:
            for _ in run.steps(9):
                lock = None if lock else threading.Lock()


def misuse_outside(run):
    Run(None, {}).batches([1])


def misuse_nested(run):
    for _ in run.epochs(2):
        for _ in run.steps(2):
            pass


def misuse_validation(run):
    for _ in run.batches([1], steps=2):
        for _ in run.batches([1]):
            pass


def misuse_range(run):
    for _ in range(2):
        for _ in run.batches([1]):
            pass


def misuse_zip(run):
    for _ in zip(run.epochs(2), "ab", strict=True):
        pass


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (misuse_outside, "only inside the block"),
        (misuse_nested, "inside another loop"),
        (misuse_validation, "as for validation"),
        (misuse_range, "total for the whole run"),
        (misuse_zip, "for statement"),
        (lambda run: run.log(1.0), "give them names"),
        (lambda run: run.log(loss=np.ones(3)), r"'loss' is of shape \(3,\)"),
        (lambda run: run.epochs(-1), "whole number"),
    ],
)
@pytest.mark.parametrize("has_folder", [True, False])
def test_misuse_is_explained(misuse, message, has_folder, tmp_path):
    errors = TrainingError, TypeError, ValueError
    with pytest.raises(errors, match=message), Run(tmp_path if has_folder else None, {}) as run:
        misuse(run)


@pytest.mark.slow
def test_a_resume_reads_no_finished_row_and_a_log_keeps_no_graph(tmp_path):
    torch = pytest.importorskip("torch")

    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 12

        def __getitem__(self, index):
            with (tmp_path / "read").open("a") as file:
                print(index, file=file)
            return index

    def train(fails_at):
        (tmp_path / "read").write_text("")
        w, loader = torch.ones(1, requires_grad=True), torch.utils.data.DataLoader(Rows(), 2, True)
        with Run(tmp_path / "run", {"w": w}, save_every=1) as run:
            for rows in run.batches(loader):
                if run.step == fails_at:
                    raise OSError
                run.log(loss=(loss := (w * rows).sum()))
                reference, loss = weakref.ref(loss), None
                assert reference() is None

    with pytest.raises(OSError):  # noqa: PT011
        train(fails_at=5)
    first = (tmp_path / "read").read_text().split()
    train(None)

    assert sorted(map(int, first[:8] + (tmp_path / "read").read_text().split())) == [*range(12)]
    assert Checkpoint.open(tmp_path / "run/checkpoints").step == 6
