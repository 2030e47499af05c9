"""Loads a checkpoint into a state whose optimizers or hooks have changed since it was saved."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from checkpointing import Checkpoint, MismatchError
from checkpointing.internal import Inventory, Snapshot
from trainers import keras_private
from trainers.changes import optimizers
from trainers.run.checkpoints import Checkpoints
from trainers.run.record import OWN

_HOOKS = f"{OWN}/hooks/"
_METRICS = f"{OWN}/metrics"
_RNG = f"{OWN}/rng"


def optimizer_classes(inventory: Inventory) -> dict[str, str]:
    return {key: type(part).__name__ for key, part in optimizers.outermost(inventory).items()}


class Loader:
    """Restores all that fits. A model that does not fit is refused.

    Args:
        classes: Those of the checkpoint's optimizers, by key.
        hooks_may_differ: The run's identity has shown that such a hook only reports.

    Attributes:
        has_rebuilt: An optimizer has got new slots, so the step must be traced again.
    """

    def __init__(
        self,
        checkpoints: Checkpoints,
        checkpoint: Checkpoint,
        state: Mapping[str, Any],
        classes: Mapping[str, str],
        hooks_may_differ: bool,
    ) -> None:
        self._hooks_may_differ = hooks_may_differ
        self._checkpoints, self._checkpoint = checkpoints, checkpoint
        self._state, self._classes = state, classes
        self._optimizers = optimizers.outermost(Inventory(state))
        self.has_rebuilt = False

    def build_model(self, run_step: Callable[[], None]) -> bool:
        """Runs an eager step and undoes it, if the model lacks variables that a step may make."""
        misfits = self._parts(self._checkpoints.mismatches(self._checkpoint, ()))
        if lacks := not misfits.isdisjoint([None, _METRICS]):
            before = Snapshot(self._state)
            unbuilt = [optimizer for optimizer in self._optimizers.values() if not optimizer.built]
            run_step()
            before.restore(writers=False)
            for optimizer in unbuilt:
                optimizers.unbuild(optimizer)
        return lacks

    def load(self, *, may_differ: bool) -> list[str]:
        """If `may_differ`, leaves out the optimizers and hooks that do not fit, and names them."""
        live = self._optimizers
        replaced = [
            k for k, x in live.items() if self._classes.get(k) not in (None, type(x).__name__)
        ]
        skip = replaced if may_differ else []
        misfits = self._parts(self._checkpoints.mismatches(self._checkpoint, skip))
        if _METRICS in misfits:
            skip.append(_METRICS)  # They only report, and start again with each epoch.
        if _RNG in misfits:
            skip.append(_RNG)  # Only TensorFlow's backend has one.
        if self._hooks_may_differ:
            skip += [part for part in misfits if part and part.startswith(_HOOKS)]

        # An optimizer may have been built for other variables, as when a layer has thawed since.
        # Without its slots, it is built as the checkpoint has it, and then takes on the rest.
        stale = [key for key in live if key in misfits and live[key].built and None not in misfits]
        wanted = {key: keras_private.optimized_variables(live[key]) for key in stale}
        for key in stale:
            optimizers.unbuild(live[key])
        not_restored = stale
        try:
            not_restored = self._restore(skip, may_differ)
        finally:
            for key, variables in wanted.items():
                if key in not_restored:
                    optimizers.unbuild(live[key])
                optimizers.extend(live[key], variables)
        self.has_rebuilt = bool(stale)
        return not_restored

    def _restore(self, skip: list[str], may_differ: bool) -> list[str]:
        """Only a restore shows whether a hook takes its state, or an optimizer its slots."""
        try:
            self._checkpoints.restore(self._checkpoint, skip)
        except MismatchError as error:
            if None in (parts := self._parts(error.keys)):
                raise
            if may_differ and not parts <= {*skip}:
                return self._restore(sorted({*skip, *filter(None, parts)}), may_differ)
            error.remedy = (
                "To start that optimizer or hook afresh, go on with allow_changes=True "
                "(--allow-changes)."
            )
            raise
        return skip

    def _parts(self, keys: Iterable[str]) -> set[str | None]:
        """The optimizers, hooks and metrics that these keys belong to. None is the model."""
        known = [_METRICS, _RNG, *self._optimizers, *self._classes]
        return {
            "/".join(key.split("/")[:4])
            if key.startswith(_HOOKS)
            else next((part for part in known if f"{key}/".startswith(f"{part}/")), None)
            for key in keys
        }
