"""CheckpointManager: saves a state in the background, and restores it."""

import contextlib
import operator
import os
import warnings
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, Self, SupportsFloat, SupportsIndex

import tensorflow as tf

from checkpointing import catalog
from checkpointing.background import Job
from checkpointing.checkpoint import Checkpoint
from checkpointing.errors import CheckpointError, DamagedError, failing
from checkpointing.format import keys
from checkpointing.format.manifest import Manifest
from checkpointing.keep import Keep
from checkpointing.saver import Saver
from checkpointing.state import object_graph
from checkpointing.state.inventory import Inventory, State
from checkpointing.state.restore import Restoration
from checkpointing.state.snapshot import Snapshot
from checkpointing.stores import Location, open_store
from checkpointing.stores.base import folder_name


class CheckpointManager:
    """Saves and restores `state` in a folder or under an fsspec URL.

    Args:
        directory: where the checkpoints lie. It is made and locked at once, unless `read_only`.
        state: a dict of Keras layers, models, optimizers, metrics and seed generators; tf.Modules
            and variables; random generators of TensorFlow, NumPy and Python; objects with
            `state_dict` and `load_state_dict`; and lists and dicts of these. It is searched anew
            at each save and restore.
        keep: which checkpoints stay.
        read_only: only restore, beside a saver or without write access.
    """

    def __init__(
        self,
        directory: Location,
        state: State,
        keep: Keep = Keep(),  # noqa: B008 (it is immutable)
        read_only: bool = False,
    ) -> None:
        if not isinstance(keep, Keep):
            raise TypeError(f"keep={keep!r}: give a Keep, such as Keep(last=3).")
        Snapshot(state)  # refuses now what could not be saved later
        self._state = state
        self._store = open_store(directory)
        self._ranking = {"metric": keep.metric, "mode": keep.mode} if keep.metric else None
        self._job: Job | None = None
        self._graph: tuple[object, bytes] = (None, b"")
        self._closed = False
        self._saver = None
        if not read_only:
            with failing(f"Cannot save into {self._store}"):
                self._saver = Saver(self._store, keep)
            self._unlock = weakref.finalize(self, _unlock, self._saver, os.getpid())

    @property
    def steps(self) -> list[int]:
        """The saved steps in ascending order. Waits for a save in flight."""
        with self._reading():
            return self._store.steps()

    @property
    def latest_step(self) -> int | None:
        """The last of `steps`, or None."""
        return max(self.steps, default=None)

    @property
    def best_step(self) -> int | None:
        """The best step by `keep.metric`, or else by the saver's; None if no step is ranked."""
        with self._reading():
            return catalog.best_step(self._store, self._ranking)

    def save(self, step: SupportsIndex, metrics: Mapping[str, SupportsFloat] | None = None) -> None:
        """Takes a snapshot and returns; a thread writes it. First waits for the save before it.

        Args:
            step: higher than any saved so far.
            metrics: numbers to store with the checkpoint, by which `Keep` ranks it.
        """
        saver = self._owner("save")
        if not tf.executing_eagerly():
            raise CheckpointError("save() cannot be traced; call it outside the tf.function.")
        step, scores = _as_step(step), _as_floats(metrics or {})
        self.wait()
        saver.check(step)
        snapshot = Snapshot(self._state)
        found = snapshot.inventory
        manifest = Manifest(
            step,
            metrics=scores,
            ranking=self._ranking,
            aliases=found.aliases,
            classes=found.classes,
            optimizers=found.optimized(),
            logs=sorted(found.writers),
            objects=snapshot.documents,
        )
        logs = [found.objects[key] for key in manifest.logs]
        graph = self._object_graph(found)

        def write() -> None:
            with failing(f"Could not save step {step} in {self._store}", (Exception,)):
                saver.commit(manifest, snapshot.tensors(), graph, logs)
            with failing(f"Saved step {step}, but could not tidy {self._store}"):
                saver.prune()

        self._job = Job(write)  # it holds this manager, and so the lock

    def open(self, step: catalog.Step = None) -> Checkpoint | None:
        """Reads and verifies a checkpoint, so that it can be looked at before it is restored.

        Args:
            step: A number or "best". By default it is the newest checkpoint that is not damaged;
                damaged ones after it are set aside, with a warning.

        Returns:
            The checkpoint, or None if nothing was ever saved.
        """
        checkpoint, damage = self._open(step)
        self._pass_over(damage, checkpoint)
        return checkpoint

    def restore(
        self,
        step: Checkpoint | catalog.Step = None,
        *,
        only: str | Iterable[str] | None = None,
        skip: str | Iterable[str] = (),
        rollback: bool = False,
    ) -> int | None:
        """Restores a checkpoint, completely or not at all.

        Args:
            step: A number, "best", or what `open` returned, which is not read again. By default
                it is the newest checkpoint that is not damaged.
            only: Names in the state, or key prefixes. The rest is ignored on both sides.
            skip: Key prefixes that are ignored on both sides.
            rollback: Continue the run from `step`. Later checkpoints are set aside, and writers
                go back too. Without it, an older step leaves both alone.

        Returns:
            The restored step, or None if nothing was ever saved.
        """
        if rollback:
            self._owner("roll back")
        owns = bool(self._saver) and not self._closed
        selected, skipped = None if only is None else keys.prefixes(only), keys.prefixes(skip)
        checkpoint, damage = (step, {}) if isinstance(step, Checkpoint) else self._open(step)
        if checkpoint is None:
            if owns:
                self._reset_writers(selected, skipped)
            return None
        resumes = owns and (
            rollback or step is None or (step != "best" and checkpoint.step == self.latest_step)
        )
        Restoration(
            self._state, checkpoint, only=selected, skip=skipped, with_writers=resumes
        ).apply()
        self._pass_over(damage, checkpoint)
        if rollback:
            self.rollback(checkpoint.step)
        return checkpoint.step

    def rollback(self, step: catalog.Step) -> int:
        """Sets the checkpoints after `step` aside, and returns its number. It deletes nothing.

        The state is not touched, so it may be empty.
        """
        saver = self._owner("roll back")
        with self._reading():
            chosen = catalog.choose(self._store, step, self._ranking)
            later = [found for found in self._store.steps() if found > chosen]
            saver.set_aside(dict.fromkeys(later, "abandoned"))
        return chosen

    def add_metrics(self, step: int, metrics: Mapping[str, SupportsFloat]) -> None:
        """Adds metrics to a checkpoint that was saved before they were known."""
        self.wait()
        with failing(f"Could not rank step {step} in {self._store}"):
            self._owner("rank").amend(catalog.choose(self._store, step), _as_floats(metrics))

    _amend = add_metrics

    def wait(self) -> None:
        """Returns once the last save is durable, or raises its error."""
        if self._job:
            self._job.result()

    def close(self) -> None:
        """Waits for the last save and unlocks the folder. Restoring still works afterwards."""
        if self._job:
            self._job.join()  # if this is interrupted, the save still needs its lock
        self._closed = True
        if self._saver:
            self._unlock()
        self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _owner(self, action: str) -> Saver:
        if self._saver is None or self._closed:
            why = "closed" if self._saver else "read-only"
            raise CheckpointError(f"Cannot {action}: this manager of {self._store} is {why}.")
        return self._saver

    def _reading(self) -> contextlib.AbstractContextManager[None]:
        if self._job:
            self._job.join()
        return failing(f"Cannot read {self._store}")

    def _open(self, step: catalog.Step) -> tuple[Checkpoint | None, dict[int, str]]:
        """Reads `step` or the newest sound checkpoint, and notes the damage of those after it."""
        damage: dict[int, str] = {}
        with self._reading():
            if step is not None:
                return self._read(catalog.choose(self._store, step, self._ranking)), damage
            # The listing is renewed each time, as a saver elsewhere may be pruning.
            while untried := [step for step in self._store.steps() if step not in damage]:
                try:
                    return self._read(untried[-1]), damage
                except DamagedError as error:
                    damage[untried[-1]] = str(error)
                except _PrunedError:
                    continue
            if not damage:
                catalog.require_unused(self._store)
                return None, damage
        raise DamagedError(
            f"No checkpoint in {self._store} can be restored.\n"
            + "".join(f"  {error}\n" for error in damage.values())
            + "Bring back a copy, or move the folder away to start afresh."
        )

    def _read(self, step: int) -> Checkpoint:
        where = f"Checkpoint {step} in {self._store}"
        try:
            manifest = catalog.read_manifest(self._store, step)
            reader = catalog.open_bundle(self._store, folder_name(step), manifest)
            checkpoint = Checkpoint(where, manifest, reader, self._store)
            checkpoint.load()
        except DamagedError:
            if step in self._store.steps():
                raise
            raise _PrunedError(f"{where} was pruned while it was being read.") from None
        return checkpoint

    def _pass_over(self, damage: dict[int, str], taken: Checkpoint | None) -> None:
        """Warns of damaged checkpoints. Their owner also sets them aside."""
        names = {}
        if damage and self._saver and not self._closed:
            with self._reading():
                names = self._saver.set_aside(dict.fromkeys(damage, "damaged"))
        for step, error in damage.items():
            assert taken
            moved = f" It was set aside as {names[step]}." if names else ""
            warnings.warn(f"{error}{moved} Restored step {taken.step} instead.", stacklevel=3)

    def _reset_writers(self, only: list[str] | None, skip: list[str]) -> None:
        """Has each writer hide what an attempt that never saved has written."""
        found = Inventory(self._state)
        roots = [""] if only is None else keys.reachable(only, found.aliases)
        for key in sorted(found.writers):
            if keys.under(key, roots) and not keys.under(key, skip):
                found.objects[key].load_state_dict({})

    def _object_graph(self, found: Inventory) -> bytes:
        layout = (list(found.variables), found.aliases)
        if layout != self._graph[0]:
            self._graph = (layout, object_graph.serialize(self._state, found))
        return self._graph[1]


class _PrunedError(CheckpointError):
    pass


def _unlock(saver: Saver, pid: int) -> None:
    if os.getpid() == pid:  # a fork must not unlock its parent's folder
        saver.close()


def _as_step(step: Any) -> int:
    try:
        number = operator.index(step.numpy() if hasattr(step, "numpy") else step)
    except TypeError:
        raise TypeError(f"step={step!r}: give a whole number.") from None
    if number < 0:
        raise ValueError(f"step={number}: steps start at 0.")
    return number


def _as_floats(metrics: Mapping[str, SupportsFloat]) -> dict[str, float]:
    try:
        return {str(name): float(value) for name, value in metrics.items()}
    except (AttributeError, TypeError, ValueError):
        raise TypeError(
            f"metrics={metrics!r}: give a dict of single numbers, such as {{'loss': 0.3}}."
        ) from None
