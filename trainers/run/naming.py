"""Fills in the `{id}` of a logdir, so that each version of a script has a folder of its own."""

import itertools
import os
from collections.abc import Callable
from typing import Any

from checkpointing import Checkpoint, CheckpointError
from checkpointing.internal import despite_pruning
from trainers.run.folder import RunFolder
from trainers.run.identity import Identity, Start
from trainers.run.record import Record
from trainers.run.settings import without_paths
from trainers.run.waypoints import Waypoints
from trainers.watch.digests import digest

ID = "{id}"


def has_id(logdir: str | os.PathLike[str] | None) -> bool:
    return logdir is not None and ID in os.fspath(logdir)


def fill_in(
    logdir: str | os.PathLike[str],
    identity: Identity,
    choices: Any,
    even_by_chance: Callable[[str], bool] = lambda folder: False,
) -> str:
    """The folder for a run. Runs that differ only in their starting weights get -2, -3 and so on.

    Args:
        choices: What else defines the run, such as its config, its seed and its rates.
        even_by_chance: Tells the folders whose run is another one even if its weights are random.
    """
    name = digest(identity.digest, without_paths(choices))[1:9]
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    folders = (RunFolder(os.fspath(logdir).replace(ID, each)) for each in names)
    return next(
        folder.location
        for folder in folders
        if not other_weights(
            folder, _start_in(folder), identity.start, even_by_chance(folder.absolute)
        )
    )


def other_weights(folder: RunFolder, old: Start, new: Start, even_by_chance: bool) -> list[str]:
    """The keys of the starting weights that differ, unless the script has loaded the run's own."""
    keys = old.changed_keys(new, even_by_chance=even_by_chance)
    is_own = keys and Waypoints(folder).has_any({key: new.measures[key] for key in keys})
    return [] if is_own else keys


def _start_in(folder: RunFolder) -> Start:
    address = folder.address_to_read("checkpoints")
    try:
        record = despite_pruning(lambda: Record.read(Checkpoint.open(address)))()
    except CheckpointError:
        return Start()
    return record.identity.start if record.identity else Start()
