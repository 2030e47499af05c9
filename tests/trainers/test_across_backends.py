"""Scripts in processes of their own, each with one of Keras's backends."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.support.jobs import ROOT
from trainers.testing import curve_differences

pytestmark = pytest.mark.slow

SCRIPT = """
import os, signal, sys
import keras, numpy as np
from checkpointing import CheckpointManager
from trainers import fit, set_seed

task, folder = sys.argv[1:]
set_seed(0)
x = np.random.normal(size=(100, 4))
model = keras.Sequential([keras.Input((4,)), keras.layers.Dropout(0.1), keras.layers.Dense(1)])
model.compile(keras.optimizers.Adam(0.01), "mse", metrics=["mae"])

def kill(epoch, logs):
    if os.environ["KILL"] == str(epoch):
        os.kill(os.getpid(), signal.SIGKILL)

if task == "restore":
    state = {"model": model, "optimizer": model.optimizer}
    with CheckpointManager(f"{folder}/checkpoints", state, read_only=True) as manager:
        manager.restore(only=list(state))
else:
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=kill)]
    callbacks += [keras.callbacks.EarlyStopping("loss", patience=9)]
    run = {"logdir": folder, "save_every": 7, "allow_changes": bool(os.environ["ALLOW"])}
    fit(model, x, x[:, 0], 8, int(task), 0, callbacks, 0.2, **run)
np.savez(f"{folder}.npz", *model.get_weights(), *(v.numpy() for v in model.optimizer.variables))
print("tensorflow" in sys.modules, os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH"))
"""


def script(backend, task, folder, kill="", allow="", hash_seed="0"):
    pytest.importorskip(backend)
    options = {"KERAS_BACKEND": backend, "KILL": kill, "ALLOW": allow, "PYTHONHASHSEED": hash_seed}
    command = [sys.executable, "-c", SCRIPT, task, str(folder)]
    done = subprocess.run(
        command, env=os.environ | options, cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == (-signal.SIGKILL if kill else 0), done.stderr
    return done


def variables(folder):
    with np.load(f"{folder}.npz") as file:
        return list(file.values())


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_a_killed_script_resumes_and_never_imports_tensorflow(backend, tmp_path):
    script(backend, "4", tmp_path / "whole")
    script(backend, "4", tmp_path / "broken", kill="2", hash_seed="1")
    done = script(backend, "4", tmp_path / "broken", hash_seed="2")

    assert done.stdout.split() == ["False", "true"]  # If imported, it takes only what it needs.
    assert "Warning" not in done.stderr
    np.testing.assert_equal(variables(tmp_path / "broken"), variables(tmp_path / "whole"))
    assert not curve_differences(tmp_path / "broken", tmp_path / "whole")


def test_a_run_moves_from_each_backend_to_the_next(tmp_path):
    run = tmp_path / "run"
    script("tensorflow", "1", run)
    for epochs, backend in enumerate(["jax", "torch", "tensorflow"], 2):
        saved = variables(run)
        script(backend, "restore", run)
        np.testing.assert_equal(variables(run), saved)
        said = script(backend, str(epochs), run, allow="1").stderr
        assert "may not be bit-exact" in said
        assert variables(run)[2] == 10 * epochs  # The optimizer's count.


SPREAD = """
import sys, keras, numpy as np
from trainers import fit

keras.distribution.set_distribution(keras.distribution.DataParallel())
x = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")
data = {"x": x, "y": x[:, 0], "batch_size": 8, "shuffle": False, "verbose": 0}

def model():
    keras.utils.set_random_seed(0)
    layers = [keras.layers.BatchNormalization(), keras.layers.Dropout(0.2), keras.layers.Dense(1)]
    made = keras.Sequential([keras.Input([4]), *layers])
    made.compile("adam", "mse")
    return made

(theirs := model()).fit(**data, epochs=3)
for epochs in (1, 3):
    fit(ours := model(), **data, epochs=epochs, logdir=sys.argv[1])
np.testing.assert_equal(ours.get_weights(), theirs.get_weights())
print(len(ours.weights[0].value.devices()))
"""


def test_a_run_over_two_devices_of_jax_resumes_to_the_weights_of_keras(tmp_path):
    pytest.importorskip("jax")
    options = {"KERAS_BACKEND": "jax", "XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    command = [sys.executable, "-c", SPREAD, str(tmp_path)]

    done = subprocess.run(command, env=os.environ | options, capture_output=True, text=True)

    assert done.stdout.split() == ["2"], done.stderr
