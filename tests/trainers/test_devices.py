import random
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support.jobs import ROOT
from trainers import default_device, gpu_count, image_layout, set_seed


def test_the_default_device_is_where_tensorflow_puts_an_op():
    assert gpu_count() == len(tf.config.list_logical_devices("GPU"))
    assert tf.matmul([[1.0]], [[1.0]]).device.endswith(default_device()[1:])


def test_a_gpu_is_preferred(monkeypatch):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: [kind] * 2)

    assert (gpu_count(), default_device(), image_layout()) == (2, "/GPU:0", "channels_first")


@pytest.mark.parametrize("name", ["cpu", "/CPU:0", "/job:localhost/replica:0/task:0/device:CPU:0"])
def test_the_cpu_gets_channels_last(name):
    assert image_layout(name) == "channels_last"


def test_an_unknown_device_is_refused():
    with pytest.raises(ValueError, match="'abacus' is not a device"):
        image_layout("abacus")


def test_set_seed_reaches_python_numpy_tensorflow_and_keras():
    def draws(seed):
        set_seed(seed)
        initial = keras.initializers.RandomNormal()(())
        return np.array([random.random(), np.random.rand(), tf.random.normal([]), initial])

    assert (draws(1) == draws(1)).all()
    assert (draws(1) != draws(2)).all()
    with pytest.raises(ValueError, match="whole number from 0"):
        set_seed(-1)


@pytest.mark.slow
def test_the_checks_for_a_gpu_run_through_on_a_cpu():
    command = [sys.executable, "-m", "scripts.campaigns.gpu", "--cpu", "--models", "linear"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("| ok") == 6
