"""The owner's side of a store: commits checkpoints, prunes them, and sets them aside."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from checkpointing import catalog, replacing
from checkpointing.errors import CheckpointError, DamagedError
from checkpointing.format.bundle import Deferred
from checkpointing.format.manifest import INDEX, NAME, Manifest, checksum
from checkpointing.keep import Keep, expired, rank
from checkpointing.sharing import TensorWriter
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
        self._once_lowest: dict[int, dict[str, float]] = {}
        self._tensors = TensorWriter(store)
        store.acquire()
        try:
            replacing.settle(store)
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
                f"Cannot save step {step}: {self._store} has reached step {self.latest}.",
                "Use another folder. In Python, continue from there with restore(), or go back "
                "with restore(step, rollback=True).",
            )

    def commit(
        self,
        manifest: Manifest,
        tensors: dict[str, np.ndarray] | dict[str, Deferred],
        writers: Iterable[Any] = (),
    ) -> None:
        """Makes a checkpoint durable, after what the `writers` hold. It empties `tensors`."""
        step, steps = manifest.step, self._store.steps()
        earlier = [each for each in steps if each != step]
        unwanted = self._unwanted(earlier, {step: manifest.metrics})
        fallback = max(set(earlier).difference(unwanted), default=None)
        with self._store.committing(step) as draft:
            # At a URL, a shared file would be copied into the folder that the old ones are in.
            sources = [] if step in steps else earlier
            manifest.files = self._tensors.write(draft, step, tensors, sources, fallback)
            manifest.index_checksum = checksum((draft.folder / INDEX).read_bytes())
            (draft.folder / NAME).write_bytes(manifest.to_bytes())
            for writer in writers:
                writer.sync()
            if step in steps:
                self._store.point_at(earlier)
                self._store.move(folder_name(step), folder_name(step) + replacing.SUFFIX)
        self._tensors.committed(step)
        self.latest = manifest.step
        self._metrics[manifest.step] = manifest.metrics

    def commit_again(
        self, manifest: Manifest, tensors: dict[str, np.ndarray], writers: Iterable[Any]
    ) -> None:
        """Like `commit`, for the newest step. Its checkpoint is written only if it has changed."""
        if replacing.is_stored(self._store, manifest, tensors):
            self.amend(manifest.step, manifest.metrics)
            return
        with contextlib.suppress(DamagedError):
            earlier = catalog.read_manifest(self._store, manifest.step).metrics
            manifest.metrics = earlier | manifest.metrics
        try:
            self.commit(manifest, tensors, writers)
        finally:
            replacing.settle(self._store)
            self._store.point_at(self._store.steps())

    def amend(self, step: int, metrics: Mapping[str, float]) -> None:
        """Adds metrics to a committed checkpoint."""
        manifest = catalog.read_manifest(self._store, step)
        manifest.metrics |= metrics
        self._store.write(f"{folder_name(step)}/{NAME}", manifest.to_bytes(), durable=True)
        self._metrics[step] = manifest.metrics

    def prune(self) -> None:
        """Deletes what `Keep` does not want. What has no readable manifest is left alone."""
        steps = self._store.steps()
        unwanted = self._unwanted(steps, {})
        self._store.point_at([step for step in steps if step not in unwanted])
        for step in unwanted:
            self._store.delete(step)

    def set_aside(self, reasons: Mapping[int, str]) -> dict[int, str]:
        """Takes steps out of the run without deleting them, and returns their folders' names."""
        steps = [step for step in self._store.steps() if step not in reasons]
        self._store.point_at(steps)
        names = {step: self._store.unused_name(step, reason) for step, reason in reasons.items()}
        for step in sorted(names, reverse=True):  # a kill in between leaves a past of this run
            self._store.move(folder_name(step), names[step])
        self.latest = max(steps, default=None)
        return names

    def close(self) -> None:
        self._store.release()

    def _unwanted(self, steps: Sequence[int], coming: Mapping[int, dict[str, float]]) -> list[int]:
        """The steps that `Keep` does not want, once the `coming` ones are there too."""
        keep = self._keep
        if keep.last is None:
            return []
        # After a restart each manifest costs a request, so those that decide nothing are not read.
        settled = {s for s in steps if keep.every and s % keep.every == 0 and not keep.best}
        unread = sorted(set(steps) - settled - set(self._metrics))
        read = catalog.manifests(self._store, unread)
        known = {step: saved.metrics for step, saved in read.items()}
        self._metrics = {s: self._metrics[s] for s in steps if s in self._metrics} | known
        # What an earlier format kept as the lowest may have been meant so, whatever its name says.
        self._once_lowest |= {s: m.metrics for s, m in read.items() if m.ranking != m.meant_ranking}
        spared = rank(self._once_lowest, str(keep.metric), "min")[: keep.best]
        unwanted = expired({**{s: {} for s in settled}, **self._metrics, **coming}, keep)
        return [step for step in unwanted if step not in spared]
