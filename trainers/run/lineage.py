"""What one call leaves in the user's objects, for a later call in the same process to know.

`fit` makes its loop anew for each call, and a script may make a new Trainer for each stage.
"""

import dataclasses
import weakref
from collections.abc import Iterable
from typing import Any

from trainers.run.folder import RunFolder
from trainers.run.identity import Identity
from trainers.watch.description import Description


@dataclasses.dataclass
class Leftover:
    """How a call has left the objects that it trained.

    Attributes:
        objects: Those objects.
        folder: The run's.
        identity: As the script gave it to that call.
        left: The description at the end of the call, with what training has changed.
        step: That of the checkpoint which the objects were last saved to or restored from.
        finished: The call has reached its target.
        more: What only the framework's side understands.
    """

    objects: list[weakref.ref]
    folder: RunFolder
    identity: Identity
    left: Description
    step: int | None
    finished: bool
    more: Any = None


_by_logdir: dict[str, list[Leftover]] = {}
_finished: dict[str, int | None] = {}


def earlier_call(logdir: str, objects: Iterable[Any], *, every: bool = False) -> Leftover | None:
    """The latest call with this `logdir`, `{id}` not filled in, and one or `every` object."""
    live = set(map(id, objects))
    for leftover in _by_logdir.get(logdir, ()):
        shared = live & {id(ref()) for ref in leftover.objects}
        if shared and (shared == live or not every):
            return leftover
    return None


def leave(logdir: str, leftover: Leftover) -> None:
    objects = {id(ref()) for ref in leftover.objects}
    others = [x for x in _by_logdir.get(logdir, ()) if _lives_apart(x, objects)]
    _by_logdir[logdir] = [leftover, *others]
    _finished[leftover.folder.absolute] = leftover.step if leftover.finished else None


def was_used(folder: str) -> bool:
    """Whether an earlier call in this process has had that folder, with whatever objects."""
    return folder in _finished


def finished_at(folder: str) -> int | None:
    """The step at which the latest such call has reached its target, if it has."""
    return _finished.get(folder)


def forget(folder: str) -> None:
    """For a folder that turns out to hold no run."""
    _finished.pop(folder, None)


def _lives_apart(leftover: Leftover, objects: set[int]) -> bool:
    alive = {id(each) for ref in leftover.objects if (each := ref()) is not None}
    return bool(alive) and alive.isdisjoint(objects)
