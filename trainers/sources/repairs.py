"""Works around what tf.data does to a run: chance, races, stale locks and a thread that hangs."""

import gc
import itertools
import os
import re
from pathlib import Path
from typing import Any

import filelock
import tensorflow as tf

from trainers.errors import TrainingError
from trainers.seeding import derive_seed
from trainers.sources import tf_internals
from trainers.sources.noise import seeded_map
from trainers.sources.pipeline import Pipeline, is_random, nodes_of

LEASE_SECONDS = 15
"""Without `flock`, a cache's writer counts as dead once it has given no sign for this long."""


def rebuilt(pipeline: Pipeline, seed: int, *, in_turn: bool) -> tf.data.Dataset:
    """The dataset with seeds for its shuffles and its racing draws, or itself if it needs none.

    Args:
        in_turn: Also leave out each stage's threads, so that nothing is read ahead.
    """
    dataset, seeds_maps = pipeline.dataset, pipeline.draws_by_chance
    drawing = {id(s.dataset): s for s in pipeline.stages if s.random_ops or s.variables}
    made: dict[int, tf.data.Dataset] = {}

    def remake(stage: tf.data.Dataset) -> tf.data.Dataset:
        if id(stage) not in made:
            made[id(stage)] = changed(stage)
        return made[id(stage)]

    def changed(stage: tf.data.Dataset) -> tf.data.Dataset:
        name, inputs = tf_internals.stage_name(stage), tf_internals.inputs(stage)
        is_same = all([remake(source) is source for source in inputs])  # noqa: C419 (do all)
        if in_turn and name == "Prefetch":
            return remake(inputs[0])
        draws = seeds_maps and name in ("Map", "ParallelMap") and id(stage) in drawing
        if draws and not in_turn:
            seeded = seeded_map(drawing[id(stage)], remake(inputs[0]), derive_seed(seed, len(made)))
            if seeded is not None:
                return seeded
        if (in_turn or draws) and name == "ParallelMap":
            return remake(inputs[0]).map(tf_internals.stage_callable(stage))
        if [tf_internals.argument(stage, x) for x in ("seed", "seed2")] == [0, 0]:
            return tf_internals.with_arguments(stage, remake, seed=derive_seed(seed, len(made)))
        return stage if is_same else tf_internals.with_arguments(stage, remake)

    try:
        return remake(dataset)
    except LookupError:  # The caller warns of what chance is left.
        return dataset


def with_own_noise(dataset: tf.data.Dataset, seed: int, epoch: int) -> tf.data.Dataset:
    """A copy of the dataset in which the `tf.random` ops have that epoch's seeds."""
    graph = tf_internals.as_graph(dataset)
    names = {f.signature.name: f"{f.signature.name}_epoch{epoch}" for f in graph.library.function}
    for function in graph.library.function:
        function.signature.name = names[function.signature.name]
    unseeded = itertools.count()
    for function in sorted(graph.library.function, key=_age):
        for node in filter(is_random, function.node_def):
            if not (node.attr["seed"].i or node.attr["seed2"].i):
                node.attr["seed"].i, node.attr["seed2"].i = seed, next(unseeded)
    for node in nodes_of(graph):
        node.op = names.get(node.op, node.op)
        if is_random(node):
            node.attr["seed2"].i = derive_seed(node.attr["seed2"].i, "epoch", epoch)
        for value in node.attr.values():
            for called in [value.func] if value.HasField("func") else value.list.func:
                called.name = names.get(called.name, called.name)
    return tf_internals.from_graph(graph, dataset.element_spec)


def _age(function: Any) -> list[int]:
    """TensorFlow numbers functions as it traces them, and lists them in no fixed order."""
    return [int(number) for number in re.findall(r"\d+", function.signature.name)][::-1]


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
        if not (pipeline.reads_variables or pipeline.in_turn):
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
