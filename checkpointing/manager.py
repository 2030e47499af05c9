"""CheckpointManager: saves a state in the background, and restores it."""

import contextlib
import dataclasses
import operator
import os
import sys
import warnings
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, Self, SupportsFloat, SupportsIndex

from checkpointing import catalog, recovery
from checkpointing.background import Job
from checkpointing.checkpoint import Checkpoint, unwrap, wrap
from checkpointing.errors import CheckpointError, failing
from checkpointing.format import keys
from checkpointing.keep import Keep, metric_mode
from checkpointing.saved import Saved
from checkpointing.saver import Saver
from checkpointing.state.frameworks import adapter
from checkpointing.state.inventory import Inventory, State
from checkpointing.state.live import LiveState
from checkpointing.state.restore import Restoration
from checkpointing.stores import Location, Store, open_store

# The managers that save, by their store's address.
_savers: "weakref.WeakValueDictionary[str, CheckpointManager]" = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_savers.clear)


class CheckpointManager:
    """Saves and restores `state` in a folder or under an fsspec URL.

    Args:
        directory: Where the checkpoints lie. It is made and locked at once, unless `read_only`.
            A manager that this process has left open there, outside a `with` block, is closed.
        state: A dict of models, optimizers, metrics and variables; random generators; arrays,
            dataclasses and queues; objects with `state_dict` and `load_state_dict`; and lists and
            dicts of these. It is searched anew at each save and restore.
        keep: Which checkpoints stay.
        read_only: Only restore, beside a saver or without write access. `directory` may then also
            be a run's folder.

    Example:
        >>> from types import SimpleNamespace
        >>> progress = SimpleNamespace(total=0)
        >>> with CheckpointManager("sums", {"progress": progress}) as manager:
        ...     for step in range((manager.restore() or 0) + 1, 6):
        ...         progress.total += step
        ...         manager.save(step)
        >>> manager.steps, progress.total
        ([3, 4, 5], 15)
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
        inventory = Inventory(state)
        self._live = LiveState(state)
        self._live.note_ready(inventory)  # refuses now what could not be saved later
        self._ranking: dict[str, str] | None = None
        if keep.metric:
            mode = keep.mode
            if mode is None and inventory.variables:
                mode = adapter("keras").metric_direction(inventory.parts, keep.metric)
            mode = metric_mode(keep.metric, mode)
            keep = dataclasses.replace(keep, mode=mode)
            self._ranking = {"metric": str(keep.metric), "mode": mode}
        self._store = open_store(directory)
        self._job: Job | None = None
        self._closed = self._entered = False
        self._saver = None
        self._step: int | None = None  # the last that the whole state was saved at or restored from
        if not read_only:
            # A notebook's cell that is run again has left its earlier manager open.
            if (earlier := _savers.get(self._store.address)) and not earlier._entered:
                earlier.close()
            with failing(f"Cannot save into {self._store}"):
                self._saver = Saver(self._store, keep)
            if sys.modules.get("torch"):
                self._live.usage = adapter("gradients").Usage()
            self._release = weakref.finalize(
                self, _release, self._saver, self._live.usage, os.getpid()
            )
            _savers[self._store.address] = self
            self._writers(inventory)

    @property
    def steps(self) -> list[int]:
        """The saved steps in ascending order. Waits for a save in flight."""
        with self._reading():
            return self._source().steps()

    @property
    def latest_step(self) -> int | None:
        """The last of `steps`, or None."""
        return max(self.steps, default=None)

    @property
    def best_step(self) -> int | None:
        """The best step by `keep.metric`, or else by the saver's; None if no step is ranked."""
        with self._reading():
            return catalog.best_step(catalog.survey(self._source()), self._ranking)

    def save(self, step: SupportsIndex, metrics: Mapping[str, SupportsFloat] | None = None) -> None:
        """Takes a snapshot and returns; a thread writes it. First waits for the save before it.

        Args:
            step: Higher than any saved so far, or the one that was just saved or restored. That one
                then gets the new metrics, and the state as it is now.
            metrics: Numbers to store with the checkpoint, by which `Keep` ranks it.
        """
        saver = self._owner("save")
        if sys.modules.get("tensorflow") and adapter("tensorflow").is_tracing():
            raise CheckpointError("save() cannot be traced.", "Call it outside the tf.function.")
        step, scores = _as_step(step), _as_floats(metrics or {})
        self.wait()
        is_again = step == self._step == saver.latest
        if not is_again:
            saver.check(step)
        inventory = self._live.inventory()
        manifest, hand_over = self._live.snapshot(inventory, step)
        manifest.metrics, manifest.ranking = scores, self._ranking
        writers = self._writers(inventory)

        def write() -> None:
            with failing(f"Could not save step {step} in {self._store}", (Exception,)):
                commit = saver.commit_again if is_again else saver.commit
                commit(manifest, hand_over(), writers)
            with failing(f"Saved step {step}, but could not tidy {self._store}"):
                saver.prune()

        self._step = step
        self._job = Job(write)  # it holds this manager, and so the lock

    def open(self, step: catalog.Step = None) -> Checkpoint | None:
        """Reads and verifies a checkpoint, so that it can be looked at before it is restored.

        Its tensors stay in memory for as long as the result does.

        Args:
            step: A number or "best". By default it is the newest checkpoint that is not damaged;
                damaged ones after it are set aside, with a warning.

        Returns:
            The checkpoint, or None if nothing was ever saved.
        """
        saved, damage = self._open(step, keys.Selection(None, []))
        self._pass_over(damage, saved)
        return wrap(saved) if saved else None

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
        selection = keys.Selection.of(only, skip)
        saved: Saved | None
        saved, damage = (
            (unwrap(step), {}) if isinstance(step, Checkpoint) else self._open(step, selection)
        )
        if saved is None:
            if self._owns:
                self._start_afresh(selection)
            return None
        chosen = saved.manifest.step
        resumes = self._owns and (
            rollback or step is None or (step != "best" and chosen == self.latest_step)
        )
        restoration = self._restoration(saved, selection, resumes)
        restoration.prepare(saved.where)
        tensors = saved.read(selection.among(saved.specs, saved.manifest.aliases))
        if self._owns:
            self._live.note_ready(restoration.live)
        restoration.apply(tensors)
        self._step = chosen if selection == (None, []) else None
        self._live.note_restored(saved.manifest)
        self._pass_over(damage, saved)
        if rollback:
            self.rollback(chosen)
        return chosen

    def mismatches(
        self,
        checkpoint: Checkpoint,
        *,
        only: str | Iterable[str] | None = None,
        skip: str | Iterable[str] = (),
    ) -> dict[str, str]:
        """For each key that would make `restore` refuse a checkpoint, what does not fit.

        It reads no tensor and changes nothing. So it cannot tell whether an object's own
        `load_state_dict` will refuse, or which slots an optimizer that is not built yet will have.

        Args:
            checkpoint: What `open` returned.
            only: As for `restore`.
            skip: As for `restore`.
        """
        saved = unwrap(checkpoint)
        resumes = self._owns and saved.manifest.step == self.latest_step
        return self._restoration(saved, keys.Selection.of(only, skip), resumes).mismatches()

    def rollback(self, step: catalog.Step) -> int:
        """Sets the checkpoints after `step` aside, and returns its number. It deletes nothing.

        The state is not touched, so it may be empty.
        """
        saver = self._owner("roll back")
        with self._reading():
            chosen = catalog.choose(self._store, step, self._ranking)
            later = [each for each in self._store.steps() if each > chosen]
            saver.set_aside(dict.fromkeys(later, "abandoned"))
        return chosen

    def add_metrics(self, step: int, metrics: Mapping[str, SupportsFloat]) -> None:
        """Adds metrics to a checkpoint that was saved before they were known."""
        self.wait()
        with failing(f"Could not rank step {step} in {self._store}"):
            self._owner("rank").amend(catalog.choose(self._store, step), _as_floats(metrics))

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
            self._release()
            if _savers.get(self._store.address) is self:
                del _savers[self._store.address]
        self.wait()

    def __enter__(self) -> Self:
        self._entered = True
        return self

    def __exit__(self, *exception: object) -> None:
        self._entered = False
        self.close()

    @property
    def _owns(self) -> bool:
        return self._saver is not None and not self._closed

    def _restoration(self, saved: Saved, selection: keys.Selection, resumes: bool) -> Restoration:
        if not saved.is_ours:
            raise CheckpointError(f"{saved.where} is not Stepkeeper's.", "Load it with warm_start.")
        return Restoration(self._live.inventory, saved.manifest, saved.specs, selection, resumes)

    def _owner(self, action: str) -> Saver:
        if self._saver is None or self._closed:
            why = "closed, or a newer one has taken its place" if self._saver else "read-only"
            raise CheckpointError(f"Cannot {action}: this manager of {self._store} is {why}.")
        return self._saver

    def _reading(self) -> contextlib.AbstractContextManager[None]:
        if self._job:
            self._job.join()
        return failing(f"Cannot read {self._store}")

    def _source(self) -> Store:
        """Where to read. A run may make its `checkpoints` folder after its reader was made."""
        return self._store if self._saver else catalog.find_checkpoints(self._store)

    @catalog.despite_pruning
    def _open(
        self, step: catalog.Step, selection: keys.Selection
    ) -> tuple[Saved | None, dict[int, str]]:
        with self._reading():
            store = self._source()
            if step is None:
                return recovery.read_newest(store, selection)
            return recovery.read(store, catalog.choose(store, step, self._ranking), selection), {}

    def _pass_over(self, damage: dict[int, str], taken: Saved | None) -> None:
        """Warns of damaged checkpoints. Their owner also sets them aside."""
        names = {}
        if damage and self._saver and self._owns:
            with self._reading():
                names = self._saver.set_aside(dict.fromkeys(damage, "damaged"))
        for step, error in damage.items():
            assert taken
            moved = f" It was set aside as {names[step]}." if names else ""
            warnings.warn(
                f"{error}{moved} Restored step {taken.manifest.step} instead.", stacklevel=3
            )

    def _writers(self, inventory: Inventory) -> list[Any]:
        """The writers in the state, which are told to stop once another job has taken over."""
        writers = [inventory.objects[key] for key in sorted(inventory.writers)]
        for writer in writers:
            if hasattr(writer, "upload_while"):
                writer.upload_while(self._store.is_owner)
        return writers

    def _start_afresh(self, selection: keys.Selection) -> None:
        """Has each writer hide what an attempt that never saved has written."""
        inventory = self._live.inventory()
        self._live.note_ready(inventory)
        for key in selection.among(sorted(inventory.writers), inventory.aliases):
            inventory.objects[key].load_state_dict({})


def _release(saver: Saver, usage: Any, pid: int) -> None:
    if usage:
        usage.stop()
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


def accept_new_parts(manager: CheckpointManager) -> None:
    """Lets a manager save the arrays that have joined its state since it was made."""
    manager._live.note_ready(manager._live.inventory())
