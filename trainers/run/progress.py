"""How far a run has come: its step, its running means, and how much of the step is done."""

import dataclasses
import enum
from collections.abc import Collection, Mapping, Sequence


class Phase(enum.IntEnum):
    """How much of a step is done."""

    UPDATED = 0
    """Only the update. A signal during the evaluation leaves a checkpoint in this phase."""
    REPORTED = 1
    """Also the evaluation, hooks and summaries that the cadences ask for."""
    CONCLUDED = 2
    """Also the summary and the evaluation that the last step of a run gets."""


@dataclasses.dataclass
class Progress:
    """All that a run has counted so far.

    Attributes:
        step: The number of finished updates.
        phase: How much of that step is done.
        evaluations: How many there were, provisional ones aside.
        eval: The results of the evaluation at `step`, if there was one.
        stopped_by: The name of the hook that has ended the run, if one has.
        reopened: For each target, how often the run was reopened after such a stop.
        latest: The results of the last step.
        totals: The sum and the count of each result since the last summary.
        averaged: The keys among those whose summary is their mean. The others are running means
            already, so their summary is their latest value.
        logged: The last summary.
    """

    step: int = 0
    phase: int = Phase.CONCLUDED
    evaluations: int = 0
    eval: dict[str, float] | None = None
    stopped_by: str | None = None
    reopened: dict[str, int] = dataclasses.field(default_factory=dict)
    latest: dict[str, float] = dataclasses.field(default_factory=dict)
    totals: dict[str, tuple[float, int]] = dataclasses.field(default_factory=dict)
    averaged: set[str] = dataclasses.field(default_factory=set)
    logged: dict[str, float] = dataclasses.field(default_factory=dict)

    def add(
        self, count: int, results: Mapping[str, Sequence[float]], running: Collection[str]
    ) -> None:
        """Counts steps, and adds their results one by one, so that no sum depends on a cut."""
        for key, values in results.items():
            total, seen = self.totals.get(key, (0.0, 0))
            for value in values:  # Not `sum`, which compensates from Python 3.12 on.
                total += value
            self.totals[key] = total, seen + count
        self.averaged.update(key for key in results if key not in running)
        self.latest = {key: values[-1] for key, values in results.items()}
        self.step, self.phase, self.eval = self.step + count, Phase.UPDATED, None

    def summary(self) -> dict[str, float]:
        """The results since the last summary or, right after one, its own."""
        means = {key: total / count for key, (total, count) in self.totals.items()}
        running = {key: self.latest[key] for key in self.latest if key not in self.averaged}
        return means | running if means else dict(self.logged)

    def record_evaluation(self, results: dict[str, float], *, provisional: bool = False) -> None:
        self.eval = results
        self.evaluations += not provisional

    def record_report(self, *, logged: bool, stopped_by: str | None) -> None:
        if logged:
            self.logged, self.totals, self.averaged = self.summary(), {}, set()
        self.phase, self.stopped_by = Phase.REPORTED, stopped_by

    def reopen(self, target: str, times: int) -> bool:
        """Lifts a stop, unless the run was reopened that many `times` for this target already."""
        if lifts := bool(self.stopped_by) and self.reopened.get(target, 0) < times:
            self.stopped_by, self.reopened[target] = None, times
        return lifts
