"""Finds the checkpoint to resume from: the newest of which every byte is sound."""

from checkpointing import catalog, saved
from checkpointing.errors import DamagedError
from checkpointing.format.keys import Selection
from checkpointing.stores import Store


def read(store: Store, step: int, selection: Selection) -> saved.Saved:
    """Opens a checkpoint, with the selected tensors in memory."""
    checkpoint = saved.open_step(store, step)
    # Damage is looked for everywhere, so that every selection arrives at the same step.
    checkpoint.verify(keep=selection.among(checkpoint.specs, checkpoint.manifest.aliases))
    return checkpoint


def read_newest(store: Store, selection: Selection) -> tuple[saved.Saved | None, dict[int, str]]:
    """The newest sound checkpoint, or None if nothing was ever saved, and the damage after it."""
    damage: dict[int, str] = {}
    # The listing is renewed each time, as a saver elsewhere may be pruning.
    while untried := [step for step in store.steps() if step not in damage]:
        try:
            return read(store, untried[-1], selection), damage
        except DamagedError as error:
            damage[untried[-1]] = str(error)
    if damage:
        raise DamagedError(
            f"No checkpoint in {store} can be restored.\n"
            + "".join(f"  {error}\n" for error in damage.values())
            + "Bring back a copy, or move the folder away to start afresh."
        )
    catalog.require_unused(store)
    return None, damage
