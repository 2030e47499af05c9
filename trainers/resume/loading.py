"""Loads a checkpoint into a state whose optimizers or hooks have changed since it was saved."""

from collections.abc import Callable, Mapping
from typing import Any

from checkpointing import Checkpoint, Inventory, MismatchError, Snapshot
from trainers import tf_internals
from trainers.changes import optimizers
from trainers.resume.checkpointer import OWN, RECORD, Checkpointer

_HOOKS = f"{OWN}/hooks/"
_METRICS = f"{OWN}/metrics"


def optimizer_classes(found: Inventory) -> dict[str, str]:
    return {key: type(part).__name__ for key, part in optimizers.outermost(found).items()}


def load(
    checkpointer: Checkpointer,
    checkpoint: Checkpoint,
    state: Mapping[str, Any],
    *,
    may_differ: bool,
    build: Callable[[], None] | None,
) -> tuple[list[str], bool]:
    """Restores all that fits. A model that does not is refused.

    Args:
        may_differ: Optimizers and hooks that do not fit stay as the program made them.
        build: Runs an eager step, which makes its variables only by running.

    Returns:
        The keys of the parts that were left out, and whether an optimizer has new slots.
    """
    live = optimizers.outermost(Inventory(state))
    saved = checkpoint.state_dict(RECORD).get("optimizers", {})
    others = [k for k, x in live.items() if saved.get(k, type(x).__name__) != type(x).__name__]
    skip = others if may_differ else []
    rebuilt: dict[str, list] = {}  # The variables that each was built for by this program.
    while True:
        try:
            checkpointer.restore(checkpoint, skip)
            break
        except MismatchError as error:
            parts = {_part(key, [*live, *saved]) for key in error.keys}
            untried = [k for k in live if k in parts and live[k].built and k not in rebuilt]
            if None in parts and build:
                _build_unnoticed(state, build)
                build = None
            elif _METRICS not in skip and any(key.startswith(_METRICS) for key in error.keys):
                skip = [*skip, _METRICS]  # They only report, and start again with each epoch.
            elif untried and None not in parts:
                # It may have been built for other variables, as when a layer has thawed since.
                for key in untried:
                    rebuilt[key] = tf_internals.optimized_variables(live[key])
                    optimizers.unbuild(live[key])
            elif may_differ and None not in parts and not parts <= set(skip):
                skip = sorted({*skip, *filter(None, parts)})
            else:
                _rebuild(live, rebuilt, fresh=list(rebuilt))
                raise _with_remedy(error, is_part=None not in parts) from None
    _rebuild(live, rebuilt, fresh=skip)
    return skip, bool(rebuilt)


def _part(key: str, optimizer_keys: list[str]) -> str | None:
    """The key of the optimizer or hook to which a key belongs."""
    if key.startswith(_HOOKS):
        return "/".join(key.split("/")[:4])
    return next((k for k in optimizer_keys if f"{key}/".startswith(f"{k}/")), None)


def _rebuild(live: dict[str, Any], variables: dict[str, list], fresh: list[str]) -> None:
    for key, wanted in variables.items():
        if key in fresh:
            optimizers.unbuild(live[key])
        optimizers.extend(live[key], wanted)


def _build_unnoticed(state: Mapping[str, Any], build: Callable[[], None]) -> None:
    before = Snapshot(state)
    unbuilt = [x for x in optimizers.outermost(before.inventory).values() if not x.built]
    build()
    before.restore(writers=False)
    for optimizer in unbuilt:
        optimizers.unbuild(optimizer)


def _with_remedy(error: MismatchError, *, is_part: bool) -> MismatchError:
    if not is_part:
        return error
    listing = str(error).rpartition("\n")[0]
    remedy = (
        "To start that optimizer or hook afresh, go on with allow_changes=True (--allow-changes)."
    )
    return MismatchError(f"{listing}\n{remedy}", error.keys)
