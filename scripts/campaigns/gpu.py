"""Checks what only a GPU can show, each thing in a process of its own, and prints a table."""

import argparse
import concurrent.futures
import contextlib
import io
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable

from trainers import models
from trainers.cli.setup import describe_device, start_tensorflow

MODES = ("graph", "xla")
RESUMED = ("mnist", "ptb", "linear")  # Convolutions with dropout, cuDNN's LSTM, and neither.
MEMORY_MIB = 2048


def name_device(device: str) -> str:
    start_tensorflow(device)
    return describe_device()


def pin_to_cpu(device: str) -> str:
    start_tensorflow("cpu")
    trainer = models.make_trainer("linear", models.load("linear").Config(), quiet=True)
    trainer.train(steps=3)
    places = {weight.value.device for weight in trainer.state["model"].weights}
    assert all("CPU" in place for place in places), places
    assert describe_device() == "the CPU", "a GPU is still visible"
    return "ok"


def train(device: str, name: str, mode: str) -> str:
    """A model may refuse a mode, if it does so at once and names the flag to change."""
    start_tensorflow(device)
    with tempfile.TemporaryDirectory() as logdir:
        config = models.load(name).Config()
        try:
            trainer = models.make_trainer(name, config, logdir=logdir, mode=mode, quiet=True)
        except ValueError as error:
            if "--mode" in str(error):
                return f"refused: {error}"
            raise
        assert trainer.train(steps=3).step == 3
    return "ok"


def resume(device: str, name: str, mode: str) -> str:
    start_tensorflow(device)
    from trainers.testing import assert_resumable

    config, options = models.load(name).Config(), {"mode": mode, "quiet": True, "log_every": 2}
    assert_resumable(
        lambda logdir: models.make_trainer(name, config, logdir=logdir, **options),
        steps=6,
        stops=[3],
    )
    return "ok"


def save_when_nearly_full(device: str) -> str:
    """Variables fill four fifths of the memory, and all change while the save is being written."""
    start_tensorflow(device)
    import tensorflow as tf

    from checkpointing import CheckpointManager

    count = 4
    for gpu in tf.config.get_visible_devices("GPU"):
        limit = tf.config.LogicalDeviceConfiguration(memory_limit=MEMORY_MIB)
        tf.config.set_logical_device_configuration(gpu, [limit])
        count = int(0.8 * MEMORY_MIB / 32)
    state = {"blocks": [tf.Variable(tf.fill([8 << 20], float(i))) for i in range(count)]}
    with tempfile.TemporaryDirectory() as folder, CheckpointManager(folder, state) as manager:
        manager.save(1)
        for block in state["blocks"]:
            block.assign_add(tf.ones_like(block))
        assert manager.restore() == 1
    for index, block in enumerate(state["blocks"]):
        assert tf.reduce_min(block) == tf.reduce_max(block) == index, f"block {index} has changed"
    return f"ok, with {32 * count:,} MiB"


def attempt(check: Callable[..., str], *args: str) -> str:
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            return check(*args)
    except Exception as error:
        return f"FAILED: {type(error).__name__}: {' '.join(str(error).split())[-300:]}"


def in_a_new_process(check: Callable[..., str], *args: str) -> str:
    """TensorFlow's devices can be set only once in a process."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tensorflow", "keras"])
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        try:
            return pool.submit(attempt, check, *args).result()
        except concurrent.futures.BrokenExecutor:
            return "FAILED: the process died"


def main() -> int:
    parser = argparse.ArgumentParser("scripts/check-gpu", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="run the same checks without a GPU")
    parser.add_argument("--models", nargs="+", choices=models.MODELS, default=[*models.MODELS])
    flags = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    device = "cpu" if flags.cpu else "gpu"
    if (found := in_a_new_process(name_device, device)).startswith("FAILED"):
        sys.exit(f"{found}\nInstall tensorflow[and-cuda], or pass --cpu to try the checks alone.")

    checks: dict[str, tuple] = {"`--device cpu` keeps off the GPU": (pin_to_cpu,)}
    for name in flags.models:
        for mode in MODES:
            checks[f"`{name}` trains in {mode} mode"] = train, name, mode
            if name in RESUMED:
                checks[f"`{name}` resumes exactly in {mode} mode"] = resume, name, mode
    checks["A save with the memory nearly full"] = (save_when_nearly_full,)

    print(f"| On {found} | Result | Seconds |\n|---|---|--:|")
    failures = 0
    for title, (check, *args) in checks.items():
        started = time.monotonic()
        result = in_a_new_process(check, device, *args).replace("|", r"\|")
        failures += result.startswith("FAILED")
        print(f"| {title} | {result} | {time.monotonic() - started:.0f} |", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
