"""The stages of a script that trains, changes something, and trains on."""

import dataclasses
from typing import Any, NamedTuple

from trainers.run.progress import Phase, Progress
from trainers.run.schedule import Target

Values = dict[str, Any]
"""Hyperparameters by key."""

History = dict[str, Values]
"""Under "values", each hyperparameter's value; under "given", all that the script has given it."""


class Change(NamedTuple):
    """The `new` values that the script has set, and the hyperparameters `before` that."""

    before: History
    new: Values


@dataclasses.dataclass(frozen=True)
class Edit:
    """A change that the script made to a run, between two steps.

    Attributes:
        step: The last step before the change.
        stage: The target of the call of `train` that ended there, if the next call had another.
        before: Under "given", what the script had first given the `new` ones. Format 2 kept no
            checkpoint of a stage, and has the whole `History` here instead.
        new: The hyperparameters that the script set.
        other: What else the script changed, which a replay cannot do again.
    """

    step: int
    stage: str | None
    before: History
    new: Values
    other: str


class Stages:
    """Follows the calls of `train`, so that a restarted script finds the stage that it was in.

    Attributes:
        target: That of the call under way.
        previous: The target of the call that last trained the run, in this process or another.
        reopens: The call under way may lift a stop.
        edits: All of the run's, oldest first.
    """

    def __init__(self) -> None:
        self.target, self.reopens = Target(0, None), False
        self.previous: str | None = None
        self.edits: list[Edit] = []
        self._reopened_for: list[Target] = []

    def begin(self, target: Target, reopen: bool) -> None:
        self.previous, self.target, self.reopens = str(self.target), target, reopen
        self._reopened_for += [target] * reopen

    def end_of_this_stage(self) -> Edit | None:
        """The edit that followed an earlier call with the same target, if there was one."""
        if self.reopens:
            return None
        return next((edit for edit in self.edits if edit.stage == str(self.target)), None)

    def log(self, progress: Progress, change: Change, other: str, *, follows: bool) -> None:
        """Logs what the script changed between two calls, and reopens a stopped run if asked.

        Args:
            follows: This process has had a call that ended at this step.
        """
        target = str(self.target)
        reopened = self.reopens and progress.reopen(target, self._reopened_for.count(self.target))
        ended = progress.phase == Phase.CONCLUDED and self.previous != target
        if change.new or other or reopened or (ended and follows):
            given = {key: change.before["given"][key][:1] for key in change.new}
            stage = self.previous if ended else None
            self.edits.append(Edit(progress.step, stage, {"given": given}, change.new, other))
