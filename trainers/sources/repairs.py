"""Works around what tf.data does to a run: repeated noise, stale locks and a thread that hangs."""

import gc
import os
from pathlib import Path
from typing import Any

import filelock
import tensorflow as tf

from trainers.errors import TrainingError
from trainers.seeding import derive_seed
from trainers.sources import tf_internals
from trainers.sources.pipeline import Pipeline, is_random, nodes_of

LEASE_SECONDS = 15
"""Without `flock`, a cache's writer counts as dead once it has given no sign for this long."""


def with_own_noise(dataset: tf.data.Dataset, epoch: int) -> tf.data.Dataset:
    """A copy of the dataset in which the `tf.random` ops have that epoch's seeds."""
    graph = tf_internals.as_graph(dataset)
    names = {f.signature.name: f"{f.signature.name}_epoch{epoch}" for f in graph.library.function}
    for function in graph.library.function:
        function.signature.name = names[function.signature.name]
    for node in nodes_of(graph):
        node.op = names.get(node.op, node.op)
        if is_random(node):
            node.attr["seed2"].i = derive_seed(node.attr["seed2"].i, "epoch", epoch)
        for value in node.attr.values():
            for called in [value.func] if value.HasField("func") else value.list.func:
                called.name = names.get(called.name, called.name)
    return tf_internals.from_graph(graph, dataset.element_spec)


def without_autotuning(dataset: tf.data.Dataset, pipeline: Pipeline) -> tf.data.Dataset:
    """Turns tf.data's tuning thread off, unless the user has set that option.

    On a busy machine the thread misses its cancellation, and dropping an iterator then blocks for
    up to a minute. Without it, `AUTOTUNE` means one call for each core and a growing buffer.
    """
    options = tf.data.Options()
    options.experimental_warm_start = False  # Nothing may be read before a position is restored.
    if pipeline.variables or pipeline.runs_python:  # Fused, a map would draw on its own thread.
        options.experimental_optimization.map_and_batch_fusion = False
    if dataset.options().autotune.enabled is None:
        options.autotune.enabled = False
        # Tuning would have added a prefetch too. It must not race with others for a variable.
        if not pipeline.reads_variables:
            dataset = dataset.prefetch(tf.data.AUTOTUNE)
    return dataset.with_options(options)


def claim_cache_files(pipeline: Pipeline) -> list[filelock.BaseFileLock]:
    """Clears away what a killed run left of a `cache("file")` that it was still writing.

    TensorFlow's lock is a plain file, which outlives its process. Returns locks that do not, and
    that keep other runs from clearing away this one's files for as long as they are referred to.
    """
    locks: list[filelock.BaseFileLock] = []
    for stage in pipeline.stages:
        name = os.fsdecode(tf_internals.argument(stage.dataset, "filename") or "")
        prefix = Path(name).absolute()
        unfinished = name and prefix.parent.is_dir() and not Path(f"{prefix}.index").exists()
        if stage.name != "Cache" or not unfinished:
            continue
        lockfile = Path(f"{prefix}_0.lockfile")
        try:
            locks.append(_lock(prefix))
        except (filelock.Timeout, PermissionError):
            if not lockfile.exists():
                continue
            # TensorFlow would refuse too, but its iterator would then delete the other job's files.
            raise TrainingError(
                f"Another job is writing the cache {prefix}. Wait until that job has finished "
                "its first epoch, or give each job a cache file of its own."
            ) from None
        if lockfile.exists():
            gc.collect()  # A forgotten iterator would remove the new files when it goes.
            for path in prefix.parent.iterdir():
                if path == lockfile or path.name.startswith(f"{prefix.name}_0.data-"):
                    path.unlink()
    return locks


def _lock(prefix: Path) -> filelock.BaseFileLock:
    """A lock that ends with its process or, without `flock`, soon after it."""
    shared: dict[str, Any] = {"is_singleton": True, "thread_local": False}
    try:
        lock = filelock.FileLock(f"{prefix}.writer", fallback_to_soft=False, **shared)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise
    except OSError:  # File systems have many ways to say that they have no locks.
        lease = filelock.SoftFileLease(f"{prefix}.lease", lease_duration=LEASE_SECONDS, **shared)
        lease.acquire(timeout=2 * LEASE_SECONDS)
        return lease
    return lock
