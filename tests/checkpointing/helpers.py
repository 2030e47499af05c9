"""Small states, and child processes that start without importing TensorFlow anew."""

import subprocess
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import tensorflow as tf

from checkpointing import CheckpointManager, Keep
from checkpointing.internal import Inventory
from tests.support.jobs import processes


def find_variables(state):
    return Inventory(state).variables


def in_child(function, *args):
    """Returns what `function` returns in a new process, or raises what it raises."""
    with ProcessPoolExecutor(1, mp_context=processes) as pool:
        return pool.submit(function, *args).result(timeout=120)


def run(*command):
    root = Path(__file__).parents[2]
    return subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=120)


class Box:
    """An object with a state_dict."""

    def __init__(self, **contents):
        self.contents = contents

    def state_dict(self):
        return self.contents

    def load_state_dict(self, contents):
        self.contents = contents


class Log(Box):
    syncs = 0

    def sync(self):
        self.syncs += 1


class Counter(dict):
    """A state in which every value tells the step that it was saved at."""

    def __init__(self, size=64):
        super().__init__(
            w=tf.Variable(tf.fill([size], -1.0)), box=Box(step=-1, array=np.array([-1]))
        )

    def set(self, step):
        self["w"].assign(tf.fill(self["w"].shape, float(step)))
        self["box"].contents = {"step": step, "array": np.array([step])}

    @property
    def step(self):
        box = self["box"].contents
        (step,) = {*np.unique(self["w"]).tolist(), box["step"], int(box["array"][0])}
        return step


def save_steps(folder, steps, keep=None, size=64, losses=None):
    state = Counter(size)
    with CheckpointManager(folder, state, keep or Keep(last=None)) as manager:
        for step in steps:
            state.set(step)
            manager.save(step, {"loss": losses[step]} if step in (losses or {}) else None)


def restored(folder, step=None, size=64, **options):
    """Restores with a new manager, checks the values, and returns the step."""
    state = Counter(size)
    with CheckpointManager(folder, state, **options) as manager:
        restored_step = manager.restore(step)
    assert state.step == (-1 if restored_step is None else restored_step)
    return restored_step


def save(folder, state, step=0):
    with CheckpointManager(folder, state) as manager:
        manager.save(step)


def load(folder, state, **options):
    return CheckpointManager(folder, state, read_only=True).restore(**options)


def flip(path, offset=0, bit=0):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1 << bit
    path.write_bytes(data)


def data_file(folder, step):
    return next((folder / f"step-{step}").glob("state.data-*"))


def contents(folder):
    """Every file below `folder` and its bytes."""
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
