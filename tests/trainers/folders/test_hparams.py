"""A run's config reaches the HParams tab, and takes no row of its own in TensorBoard."""

import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

from summaries import SummaryWriter, read_run, read_runs
from tests.support.tensorboard import serve
from tests.support.toy import toy
from tests.trainers.folders.conftest import contents
from trainers import Run, fit
from trainers.cli import main
from trainers.run.folder import RunFolder

CONFIG = {"rate": 0.5}


def homes(logdir):
    return {name: run.hparams for name, run in read_runs(logdir).items() if run.hparams}


def by_trainer(logdir, evaluates, look):
    options = {} if evaluates else {"evaluate": None}
    hooks = [lambda report: look()]
    toy(logdir, config=CONFIG, mode="eager", hooks=hooks, **options).train(steps=5)


def by_fit(logdir, evaluates, look):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    x = np.ones((4, 1))
    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_: look())]
    options = {"validation_data": (x, x) if evaluates else None, "callbacks": callbacks}
    fit(model, x, x, config=CONFIG, logdir=logdir, verbose=0, **options)


def by_loop(logdir, evaluates, look):
    def evaluate():
        run.log_eval(loss=2)

    finish = evaluate if evaluates else int
    with Run(logdir, {"w": np.zeros(1)}, config=CONFIG, quiet=True) as run:
        for _ in run.epochs(1):
            run.log(loss=1)
            look()
            finish()


@pytest.mark.parametrize("train", [by_trainer, by_fit, by_loop])
@pytest.mark.parametrize("evaluates", [False, True])
def test_the_config_is_beside_the_results_from_the_start(tmp_path, train, evaluates):
    def look():
        names = "".join(path.parent.name for path in tmp_path.rglob("*.config-*"))
        assert names == home
        (tmp_path / "looked").touch()

    home = "eval" if evaluates else "train"
    train(tmp_path, evaluates, look)
    assert (tmp_path / "looked").exists()
    assert homes(tmp_path) == {home: CONFIG}
    kinds = {name: {*run.tags.values()} - {"graph"} for name, run in read_runs(tmp_path).items()}
    assert kinds == {"train": {"scalar"}, home: {"scalar"}}
    with pytest.raises(KeyError, match=r"no events of its own.*train"):
        _ = read_run(tmp_path).hparams


@pytest.mark.parametrize("load_fast", [True, False], ids=["rust", "python"])
def test_tensorboard_has_no_empty_row_and_follows_a_run_whose_config_moves(tmp_path, load_fast):
    toy(tmp_path / "edited", mode="eager", config={"rate": 9, "dropped": 1}).train(steps=5)
    toy(tmp_path / "edited", mode="eager", config=CONFIG, allow_changes=True).train(steps=10)
    loss = read_run(tmp_path / "edited/eval").scalars("loss").values[-1]
    with serve(tmp_path, load_fast=load_fast) as board:
        board.wait_for(board.hparams, {"edited/eval": (CONFIG, {"loss": loss})})
        assert board.runs() == ["edited/eval", "edited/train"]

        def show(writer, part, step):
            writer.scalar("x", step)
            writer.flush()
            board.wait_for_scalars(f"late/{part}", "x", [(i, i) for i in range(1, step + 1)])

        with Run(tmp_path / "late", {"w": np.zeros(1)}, config=CONFIG, save_every=1) as run:
            for _ in run.steps(2):
                show(run.writer, "train", run.step)
                show(run.eval_writer, "eval", run.step)
    assert homes(tmp_path / "late") == {"eval": CONFIG}


def test_a_run_that_has_logged_nothing_yet_is_listed_by_its_name(tmp_path, capsys):
    RunFolder(tmp_path / "early").record_config(CONFIG, evaluates=True)
    assert not main(["runs", str(tmp_path), "--format", "csv"])
    assert capsys.readouterr().out.splitlines()[1].startswith("early,")


def test_the_same_config_changes_nothing_and_another_spares_the_users_events(tmp_path):
    with SummaryWriter(tmp_path / "train", filename_suffix=".config-mine") as writer:
        writer.hparams({"own": 1})
    for config in ({"a": 1}, {"b": 2}, {}):
        RunFolder(tmp_path).record_config(config)
        files = {path: path.stat().st_ino for path in contents(tmp_path)}
        RunFolder(tmp_path).record_config(config)
        assert {path: path.stat().st_ino for path in contents(tmp_path)} == files
        assert homes(tmp_path) == {"train": {"own": 1} | config}


def test_hparams_of_an_attempt_that_was_killed_while_recording_them_are_replaced(
    tmp_path, monkeypatch
):
    folder = RunFolder(tmp_path)
    folder.record_config({"a": 1})
    with monkeypatch.context() as patch:
        patch.delattr(RunFolder, "write")
        with pytest.raises(AttributeError):
            folder.record_config({"b": 2})
    folder.record_config({"a": 1})
    assert homes(tmp_path) == {"train": {"a": 1}}


@pytest.mark.parametrize("version", [1, 2, 3])
def test_hparams_in_the_root_of_a_stored_run_are_replaced(tmp_path, version):
    stored = Path(__file__).parents[2] / "stored" / f"format-{version}"
    run = shutil.copytree(stored, tmp_path / "run")
    RunFolder(run).record_config({"other": 1})
    assert homes(run) == {"eval": {"other": 1}}
