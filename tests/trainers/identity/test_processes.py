"""What only a new process shows: a script without a seed, other hashes, and the attempts."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.jobs import ROOT, stepkeeper

pytestmark = pytest.mark.long

UNSEEDED = """
import os, signal, sys
import keras, numpy as np, tensorflow as tf
from trainers import fit
# restore

rows = np.random.default_rng(0).normal(size=(40, 4, 4, 1)).astype("float32")
order = np.random.permutation(40) if "--split" in sys.argv else np.arange(40)
flip, words = keras.layers.RandomFlip(), {"a", "b", "c"}
data = tf.data.Dataset.from_tensor_slices((rows[order[:32]], rows[order[:32], 0, 0])).shuffle(32)
data = data.map(lambda x, y: (flip(x) + tf.random.normal([]), y * len(words))).batch(8)
model = keras.Sequential([keras.Input([4, 4, 1]), keras.layers.Flatten(), keras.layers.Dense(1)])
model.compile("sgd", "mse")

def kill(batch, logs):
    if "--kill" in sys.argv and model.optimizer.iterations == 11:
        while not os.path.exists("run/checkpoints/step-8"):
            pass
        os.kill(os.getpid(), signal.SIGKILL)

callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=kill)]
fit(model, data, epochs=4, callbacks=callbacks, logdir="run", verbose=2, shuffle=False)
"""


def run(folder, script, *arguments, hashes="1"):
    (folder / "train.py").write_text(script)
    environment = os.environ | {"PYTHONHASHSEED": hashes, "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "train.py", *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_a_script_without_a_seed_resumes_exactly_and_its_attempts_are_shown(tmp_path):
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    (tmp_path / "train.py").write_text("")
    for command in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        subprocess.run([*git, *command], cwd=tmp_path, check=True, capture_output=True)
    secrets = ["--api-key", "hunter2", "--data=sftp://me:hunter2@host/x", "hf_token=hunter2"]

    first = run(tmp_path, UNSEEDED, "--kill", *secrets)
    second = run(tmp_path, UNSEEDED, hashes="2")

    assert "This script has no seed" in first.stderr
    assert "steps 9 to 11 repeated exactly" in second.stderr, second.stderr
    assert "Warning" not in second.stderr
    assert "no seed" not in second.stderr
    shown = stepkeeper("show", tmp_path / "run").stdout
    assert re.search(r"Exact.*1: .*killed.*0 to 8 or later.*2: .*finished.*8 to 16", shown, re.S)
    assert re.search(r"commit: +[0-9a-f]{12} with uncommitted changes", shown)
    assert re.search(r"sources: +train.py [0-9a-f]{12}", shown)
    assert "train.py --kill --api-key '***'" in shown
    stored = b"".join(x.read_bytes() for x in (tmp_path / "run").rglob("*") if x.is_file())
    assert b"hunter2" not in stored
    assert b"RandomFlip()" not in stored


def test_a_split_without_a_seed_is_refused_with_the_line_that_brings_it_back(tmp_path):
    run(tmp_path, UNSEEDED, "--split", "--kill")

    refused = run(tmp_path, UNSEEDED, "--split").stderr
    resumed = run(
        tmp_path, UNSEEDED.replace("# restore", refused.splitlines()[-1].strip()), "--split"
    )

    assert "ChangedError" in refused
    assert "steps 9 to 11 repeated exactly" in resumed.stderr, resumed.stderr
