"""The owner's side of a store: commits checkpoints, prunes them, and sets them aside."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf

from checkpointing import catalog
from checkpointing.errors import CheckpointError, DamagedError
from checkpointing.format import bundle
from checkpointing.format.manifest import BUNDLE, NAME, Manifest
from checkpointing.keep import Keep, expired
from checkpointing.stores import Store
from checkpointing.stores.base import folder_name


class Saver:
    """Holds a store's lock from its making until `close`.

    Attributes:
        latest: the newest committed step.
    """

    def __init__(self, store: Store, keep: Keep) -> None:
        self._store, self._keep = store, keep
        self._metrics: dict[int, dict[str, float]] = {}
        store.acquire()
        try:
            steps = store.steps()
            self._foreign = not steps and bool(catalog.stock_prefixes(store))
        except BaseException:
            store.release()
            raise
        self.latest = max(steps, default=None)
        if steps:
            with contextlib.suppress(OSError):  # a full disk must not prevent a restore
                store.point_at(steps)  # the last saver may have died before it could

    def check(self, step: int) -> None:
        """Raises unless a checkpoint may be saved at `step`."""
        if self._foreign:
            catalog.refuse_foreign(self._store)
        if self.latest is not None and step <= self.latest:
            raise CheckpointError(
                f"Cannot save step {step}: {self._store} has reached step {self.latest}. Continue "
                "from there with restore(), go back with restore(step, rollback=True), or use "
                "another folder."
            )

    def commit(
        self,
        manifest: Manifest,
        tensors: Mapping[str, tf.Tensor],
        graph: bytes,
        logs: Iterable[Any] = (),
    ) -> None:
        """Makes a checkpoint durable, after the `logs` that lead up to it."""
        with self._store.committing(manifest.step) as folder:
            bundle.write(folder / BUNDLE, tensors, graph)
            manifest.write(folder)
            for log in logs:
                log.sync()
        self.latest = manifest.step
        self._metrics[manifest.step] = manifest.metrics

    def amend(self, step: int, metrics: Mapping[str, float]) -> None:
        """Adds metrics to a committed checkpoint."""
        manifest = catalog.read_manifest(self._store, step)
        manifest.metrics |= metrics
        self._store.write(f"{folder_name(step)}/{NAME}", manifest.to_bytes(), durable=True)
        self._metrics[step] = manifest.metrics

    def prune(self) -> None:
        """Deletes what `Keep` does not want. What has no readable manifest is left alone."""
        steps = self._store.steps()
        for step in set(steps) - set(self._metrics):
            with contextlib.suppress(DamagedError):
                self._metrics[step] = catalog.read_manifest(self._store, step).metrics
        self._metrics = {step: self._metrics[step] for step in steps if step in self._metrics}
        unwanted = expired(self._metrics, self._keep)
        self._store.point_at([step for step in steps if step not in unwanted])
        for step in unwanted:
            self._store.delete(step)

    def set_aside(self, reasons: Mapping[int, str]) -> dict[int, str]:
        """Takes steps out of the run without deleting them, and returns their folders' names."""
        steps = [step for step in self._store.steps() if step not in reasons]
        self._store.point_at(steps)
        names = {step: self._store.unused_name(step, reason) for step, reason in reasons.items()}
        for step in sorted(names, reverse=True):  # a kill in between leaves a past of this run
            self._store.move(step, names[step])
        self.latest = max(steps, default=None)
        return names

    def close(self) -> None:
        self._store.release()
