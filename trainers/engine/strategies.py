"""Runs steps under `tf.distribute` strategies.

Every process gets the same global batches, and a replica takes its rows inside the step. So the
data position, its fingerprint and the loop are those of a single device, for any replica count.
"""

import contextlib
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from checkpointing.internal import Inventory
from trainers import tf_internals
from trainers.engine.placement import Placement
from trainers.engine.replicas import first_row, shard, sharing
from trainers.engine.step import as_tensors
from trainers.engine.watchdog import Watchdog
from trainers.errors import TrainingError
from trainers.graphs import components

_STEPS_IN_FLIGHT = 64


def place(strategy: tf.distribute.Strategy | None, mode: str, peer_timeout: float) -> Placement:
    """The placement for a user's `strategy` argument."""
    if strategy is None:
        return Placement()
    if not isinstance(strategy, tf.distribute.Strategy):
        raise TypeError(f"strategy is a {type(strategy).__name__}; give a tf.distribute.Strategy.")
    remote = isinstance(strategy, tf.distribute.ParameterServerStrategy)
    if mode == "xla" or (remote and mode == "eager"):
        raise ValueError(f'{type(strategy).__name__} cannot run in mode {mode!r}; use "graph".')
    cluster = strategy.cluster_resolver or tf.distribute.cluster_resolver.TFConfigClusterResolver()
    if cluster.task_type == "evaluator":
        return EvaluatorTask(strategy)
    if remote:
        return ParameterServers(strategy, peer_timeout)
    local = len(strategy.extended.worker_devices)
    return Workers(strategy) if strategy.num_replicas_in_sync > local else Replicas(strategy)


class Replicas(Placement):
    """Synchronous replicas in this process."""

    strategy: tf.distribute.Strategy

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self.strategy = strategy
        self.replicas = strategy.num_replicas_in_sync

    def scope(self) -> contextlib.AbstractContextManager:
        return self.strategy.scope()

    def for_training(self, step: Callable) -> Callable:
        step = _plain(step)

        def on_replica(batch: Any) -> dict[str, tf.Tensor]:
            if batch is None:
                rows, share = None, tf.constant(1 / self.replicas, tf.float64)
            else:
                rows, share = shard(batch, allow_empty=False)
            with sharing(share, self.replicas):
                results = as_tensors(step(rows), "train_step")
            return {key: tf.math.multiply_no_nan(value, share) for key, value in results.items()}

        return self._reduced(on_replica)

    def summed(self, function: Callable) -> Callable:
        return self._reduced(lambda batch: function(shard(batch, allow_empty=True)[0]))

    def _reduced(self, on_replica: Callable) -> Callable:
        def run(batch: Any) -> Any:
            with self.strategy.scope():  # Optimizers make their slots in the first step.
                results = self.strategy.run(on_replica, args=(batch,))
            return tf.nest.map_structure(lambda x: self.strategy.reduce("SUM", x, None), results)

        return run


class EvaluatorTask(Replicas):
    """The "evaluator" of a cluster. TensorFlow calls it a chief, but it is no part of the run."""

    is_chief = False

    def running(self) -> contextlib.AbstractContextManager:
        raise TrainingError(
            'TF_CONFIG makes this process the "evaluator", which must not train. Have it run '
            "`stepkeeper evaluate RUN --follow`, which evaluates each new checkpoint."
        )


class Workers(Replicas):
    """Synchronous replicas in several processes."""

    has_peers = True

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        super().__init__(strategy)
        self.is_chief = bool(strategy.extended.should_checkpoint)
        self._gather = tf.function(lambda rows: strategy.gather(rows, axis=0), autograph=False)
        ids = strategy.run(lambda: tf.distribute.get_replica_context().replica_id_in_sync_group)
        self._ids = [int(i) for i in strategy.experimental_local_results(ids)]
        self.own_rows, self.rank = self._own_rows, min(self._ids) // len(self._ids)

    def _own_rows(self, size: int) -> slice:
        low, high = min(self._ids), max(self._ids)
        start, second, stop = (first_row(i, self.replicas, size) for i in (low, low + 1, high + 1))
        return slice(min(start, second - 1), stop)  # A replica without rows borrows one.

    def running(self) -> contextlib.AbstractContextManager:
        return _explaining_lost_peers()

    def highest(self, *values: int) -> tuple[int, ...]:
        rows = self._all_rows([np.array(values, np.int64)] * len(self._ids))
        return tuple(rows.max(axis=0).tolist())

    def exchange(self, value: Any) -> list[Any]:
        content = pickle.dumps(value)  # Peers trust each other: each runs any graph it is sent.
        # Each other size is another trace.
        size = 8 << (self.highest(len(content))[0] // 8).bit_length()
        rows = self._all_rows([np.frombuffer(content.ljust(size), np.int64)] * len(self._ids))
        return [pickle.loads(row.tobytes()) for row in rows[:: len(self._ids)]]

    def gather_copies(self, state: Mapping[str, Any], written: list) -> dict[str, Any]:
        if not (variables := _updated_apart(state, written)):
            return {}
        # As bytes, so that one collective serves every dtype.
        local = [[np.asarray(c).tobytes() for c in components(v)] for v in variables.values()]
        ends = list(itertools.accumulate(len(copies[0]) for copies in local))
        padding = bytes(-ends[-1] % 8)
        rows = [
            np.frombuffer(b"".join([*row, padding]), np.int64) for row in zip(*local, strict=True)
        ]
        parts = np.split(self._all_rows(rows).view(np.uint8), ends, axis=1)
        return {
            key: part.copy()
            for key, part in zip(variables, parts, strict=False)
            if (part != part[0]).any()
        }

    def assign_copies(self, variables: dict[str, tf.Variable], copies: dict[str, Any]) -> None:
        for key, rows in copies.items():
            if len(rows) == self.replicas:
                for copy, index in zip(components(variables[key]), self._ids, strict=True):
                    value = np.frombuffer(rows[index].tobytes(), copy.dtype.as_numpy_dtype)
                    copy.assign(value.reshape(copy.shape))

    def _all_rows(self, local_rows: list[np.ndarray]) -> np.ndarray:
        """One row from each replica of every worker, given those of the local replicas."""
        rows = iter(local_rows)
        spread = self.strategy.experimental_distribute_values_from_function(
            lambda context: tf.constant(next(rows)[None])
        )
        return self._gather(spread).numpy()


class ParameterServers(Placement):
    """Variables on parameter servers, and each step on whichever worker is free."""

    strategy: tf.distribute.Strategy
    is_remote = True

    def __init__(self, strategy: tf.distribute.Strategy, peer_timeout: float) -> None:
        self.strategy = strategy
        self._coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
        cluster = tf_internals.cluster_spec(strategy)
        tasks = {
            f"{job} {index}": cluster.task_address(job, index)
            for job in ("ps", "worker")
            for index in cluster.task_indices(job)
        }
        self._watchdog = Watchdog(tasks, peer_timeout)

    def scope(self) -> contextlib.AbstractContextManager:
        return self.strategy.scope()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with _explaining_lost_peers(), self._watchdog.watching():
            yield

    def for_training(self, step: Callable) -> Callable:
        return self.summed(_plain(step))

    def summed(self, function: Callable) -> Callable:
        def run(batch: Any) -> Any:
            return self.strategy.run(function, args=(batch,))

        return run

    def map(self, function: Callable, batches: Iterable) -> Iterator:
        batches = iter(batches)
        while pending := [
            self._coordinator.schedule(function, args=(batch,))
            for batch in itertools.islice(batches, _STEPS_IN_FLIGHT)
        ]:
            self._coordinator.join()
            self._watchdog.note_progress()
            yield from self._coordinator.fetch(pending)


@contextlib.contextmanager
def _explaining_lost_peers() -> Iterator[None]:
    try:
        yield
    except (tf.errors.UnavailableError, tf.errors.DeadlineExceededError) as error:
        raise TrainingError(
            "Another process of this job has died or does not answer. Start all of them again, "
            "and the run resumes from its latest checkpoint."
        ) from error


def _updated_apart(state: Mapping[str, Any], written: list) -> dict[str, tf.Variable]:
    """The variables that each replica updates by itself, such as batch statistics."""
    optimizers = [x for x in tf.nest.flatten(state) if isinstance(x, keras.Optimizer)]
    in_step = {id(variable.value) for x in optimizers for variable in x.variables}
    changed = {id(components(variable)[0]) for variable in written}
    return {
        key: variable
        for key, variable in Inventory(state).variables.items()
        if isinstance(variable, tf.distribute.DistributedValues)
        and id(components(variable)[0]) in changed
        and not (variable.trainable or id(variable) in in_step)
    }


def _plain(step: Callable) -> Callable:
    """The step without its `tf.function`, inside which replicas cannot synchronize."""
    return getattr(step, "python_function", step)
