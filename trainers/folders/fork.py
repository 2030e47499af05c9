"""Starts a new run from a checkpoint of another."""

import dataclasses
import glob
import os
import shutil
import uuid
from pathlib import Path
from typing import Literal

from checkpointing import Checkpoint, CheckpointError
from checkpointing.internal import despite_pruning, documents
from summaries import copy_run, mask_urls, open_folder
from trainers import draws
from trainers.run.folder import Origin, RunFolder
from trainers.run.record import KEY, WRITERS, Record, without_secrets

Step = int | Literal["best"] | None


def fork(
    source: str | os.PathLike[str], destination: str | os.PathLike[str], step: Step = None
) -> int:
    """Makes a new, independent run from a checkpoint of `source`, and returns its step.

    The new run has all of that checkpoint's state, and the curves up to it. Train it with
    `logdir=destination`. `source` is only read, and may still be training. Once the fork exists,
    the same call does nothing, so it can stand at the top of a script that is restarted.

    Args:
        source: The folder or URL of a run.
        destination: A folder or URL that holds no run.
        step: The step of a kept checkpoint, or "best". By default the newest.

    Raises:
        CheckpointError: There is no such checkpoint. The message lists those that were kept.
        FileExistsError: `destination` holds another run, or another fork.
    """
    parent, child = RunFolder(source), RunFolder(destination)
    given = mask_urls(os.fspath(source))  # So the fork is also known under a new password.
    if os.path.isfile(child.absolute):
        raise FileExistsError(f"{child} is a file. Choose a new folder for the fork.")
    if origin := child.origin():
        is_same = origin.parent == parent.absolute or origin.given == given
        if not is_same or step not in (None, "best", origin.step):
            raise FileExistsError(
                f"{child} is already a fork of {origin.parent} at step {origin.step}. "
                "Choose another folder for this one."
            )
        if origin.complete:
            return origin.step
    elif child.holds_a_run():
        raise FileExistsError(f"{child} already holds a run. Choose a new folder for the fork.")
    elif child.is_inside(parent):
        raise ValueError(f"{child} is inside the run {parent}. Put the fork beside it.")

    if child.is_remote or os.path.lexists(child.absolute):
        return _copy(parent, child, step, given)
    return _copy_and_rename(parent, child, step, given)


def _copy_and_rename(parent: RunFolder, child: RunFolder, step: Step, given: str) -> int:
    """Makes a local fork appear all at once. Of several processes that try, the first counts."""
    path = Path(child.absolute)
    prefix = f"{path.parent}/.{path.name}.forking-"
    aside = Path(prefix + uuid.uuid4().hex)
    try:
        _copy(parent, RunFolder(aside), step, given)
        aside.rename(path)
    except (OSError, CheckpointError):
        if not child.origin():
            raise
    finally:
        shutil.rmtree(aside, ignore_errors=True)
    open_folder(path.parent).sync("")
    for left_by_a_kill in glob.glob(glob.escape(prefix) + "[0-9a-f]" * 32):
        shutil.rmtree(left_by_a_kill, ignore_errors=True)
    return fork(parent.location, path, step)


def _copy(parent: RunFolder, child: RunFolder, step: Step, given: str) -> int:
    """Copies in place. Until `fork.json` says that all is there, no Trainer takes the folder."""
    try:
        checkpoint = Checkpoint.open(child / "checkpoints")  # From a call that was killed.
    except CheckpointError:
        checkpoint = _copy_checkpoint(parent, child, step, given)
    origin = child.origin()
    assert origin
    for name, key in WRITERS.items():
        copy_run(parent.address_to_read(name), child / name, checkpoint.state_dict(key))
    if (content := parent.read(draws.NAME)) is not None:
        child.write(draws.NAME, content)
    child.write_config(Record.read(checkpoint).config)
    child.write("train.log", f"Forked from {origin.parent} at step {origin.step}.\n".encode())
    child.record_origin(dataclasses.replace(origin, complete=True))
    return origin.step


@despite_pruning  # A parent that is training may prune its newest checkpoint for a newer one.
def _copy_checkpoint(parent: RunFolder, child: RunFolder, step: Step, given: str) -> Checkpoint:
    checkpoint = Checkpoint.open(parent.location, step)
    Record.read(checkpoint)  # Refuses one that is no Trainer's, before anything is written.
    assert checkpoint.step is not None
    child.record_origin(Origin(parent.absolute, given, checkpoint.step, complete=False))
    stored = documents(checkpoint)  # What is changed here reaches the copy, and not the parent.
    stored[KEY] = without_secrets(stored[KEY])
    checkpoint.copy_to(child / "checkpoints")
    return checkpoint
