"""The files that callbacks write belong to the run."""

import json
import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.callbacks import Callback, ModelCheckpoint, TensorBoard

from summaries import read_run
from tests.trainers.fitting.problems import (
    BACKEND,
    VALIDATION,
    Crash,
    CrashAt,
    X,
    Y,
    assert_same,
    classifier,
    our_fit,
)


@pytest.fixture
def move_to(tmp_path, monkeypatch):
    def move(name):
        (tmp_path / name).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / name)

    return move


def best(name="best.weights.h5", **options):
    weights_only = str(name).endswith(".h5")
    return ModelCheckpoint(
        name, "loss", save_best_only=True, save_weights_only=weights_only, **options
    )


def loaded(path):
    (model := classifier()).load_weights(path)
    return model.get_weights()[0].tolist()


def test_each_fold_finds_its_own_best_file(move_to):
    def script(*more):
        for fold in range(3):
            rows, callbacks = np.arange(44) % 3 != fold, [best(), *more * (fold == 2)]
            our_fit(
                classifier(), x=X[rows], y=Y[rows], epochs=3, logdir=f"{fold}", callbacks=callbacks
            )
            yield loaded("best.weights.h5")

    move_to("whole")
    whole = list(script())
    move_to("broken")
    with pytest.raises(Crash):
        list(script(CrashAt("on_epoch_end", 2)))

    assert list(script()) == list(script()) == whole


@pytest.mark.parametrize(
    "name", ["best.keras", "models/{epoch}.weights.h5", "FOLDER/best.weights.h5"]
)
@pytest.mark.parametrize("harm", ["new machine", "power cut"])
@pytest.mark.long
def test_a_lost_file_is_written_again(name, harm, move_to, tmp_path):
    def script(*more):
        saver = best(name.replace("FOLDER", os.getcwd()), mode="max")  # The first epoch's stays.
        our_fit(classifier(), x=X, y=Y, epochs=4, logdir=tmp_path / "run", callbacks=[saver, *more])

    path = name.format(epoch=1).removeprefix("FOLDER/")
    move_to("first")
    with pytest.raises(Crash):
        script(CrashAt("on_epoch_end", 3))
    weights = loaded(path)
    move_to("second") if harm == "new machine" else os.truncate(path, 0)

    script()

    assert loaded(path) == weights


@pytest.mark.parametrize("save_every", [1, 5, 1000])
def test_a_callback_finds_no_file_from_the_future(save_every, move_to):
    class Blend(Callback):
        def on_epoch_end(self, epoch, logs=None):
            if os.path.exists("own.weights.h5"):
                now = self.model.get_weights()
                self.model.load_weights("own.weights.h5")
                self.model.set_weights(
                    [(a + b) / 2 for a, b in zip(now, self.model.get_weights(), strict=True)]
                )
            if epoch > 2:
                self.model.save_weights("own.weights.h5")

    def script(*more):
        arguments = {"epochs": 6, "save_every": save_every, "logdir": "run"}
        return our_fit(classifier(), x=X, y=Y, callbacks=[Blend(), *more], **arguments)

    move_to("whole")
    whole = script()
    move_to("broken")
    with pytest.raises(Crash):
        script(CrashAt("on_epoch_end", 5))

    assert_same(script(), whole)


def test_a_run_from_elsewhere_removes_no_file_that_the_script_does_not_name(move_to, tmp_path):
    move_to("project")
    (victim := tmp_path / "other.keras").write_text("precious")
    os.mkdir("run")
    (tmp_path / "project/run/new_files.json").write_text(
        json.dumps([str(victim), "../other.keras"])
    )

    our_fit(classifier(), x=X, y=Y, logdir="run", callbacks=[best()])

    assert victim.read_text() == "precious"


@pytest.mark.parametrize("save_every", [4, 1000])
@pytest.mark.long
def test_the_curves_of_the_tensorboard_callback_show_each_step_once(save_every, move_to):
    class Logging(keras.Layer):
        def call(self, x, training=False):
            if training and BACKEND == "tensorflow":
                tf.summary.scalar("inside", tf.reduce_sum(x))
            return x

    class Norm(Callback):
        norm = None

        def on_epoch_end(self, epoch, logs=None):
            self.norm = keras.ops.norm(self.model.weights[0])

    def script(*more):
        callbacks = [
            TensorBoard("board", update_freq=2, write_steps_per_second=True),
            Norm(),
            *more,
        ]
        arguments = {"epochs": 3, "batch_size": 8, "save_every": save_every, "logdir": "run"}
        keras.utils.clear_session()  # The tag has the model's generated name.
        our_fit(
            classifier("sgd", Logging),
            x=X,
            y=Y,
            validation_data=VALIDATION,
            callbacks=callbacks,
            **arguments,
        )
        runs = {part: read_run(f"board/{part}") for part in ("train", "validation")}
        return {
            f"{part}/{tag.rpartition('/')[2]}": (
                run.scalars(tag).steps.tolist(),
                run.scalars(tag).values.tolist(),
            )
            for part, run in runs.items()
            for tag, kind in run.tags.items()
            if kind == "scalar" and "per_second" not in tag
        }

    move_to("whole")
    whole = script()
    move_to("broken")
    with pytest.raises(Crash):
        script(CrashAt("on_train_batch_end", 15))

    assert script() == whole
    assert BACKEND != "tensorflow" or whole["train/inside"][0] == [*range(2, 19, 2)]
    assert whole["validation/epoch_loss"][0] == [0, 1, 2]
