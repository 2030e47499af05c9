"""How far a run has come: its step, its running means, and what is still due."""

import enum
import math
from collections.abc import Collection
from typing import Any, NamedTuple

from trainers.errors import NonFiniteError
from trainers.schedule import Cadence


class Phase(enum.IntEnum):
    """How much of a step is done."""

    UPDATED = 0
    """Only the update. A signal during the evaluation leaves a checkpoint in this phase."""
    REPORTED = 1
    """Also the evaluation, hooks and summaries that the cadences ask for."""
    CONCLUDED = 2
    """Also the summary and the evaluation that the last step of a run gets."""


class Due(NamedTuple):
    """What the cadences ask for after a step, and how much of that is done."""

    log: bool
    evaluate: bool
    save: bool
    done: Phase


class Progress:
    """All that a run has counted so far. Only its own methods change it.

    Attributes:
        step: The number of finished updates.
        phase: How much of that step is done.
        evaluations: How many there were, provisional ones aside.
        eval: The results of the evaluation at `step`, if there was one.
        stopped_by: The name of the hook that has ended the run, if one has.
    """

    def __init__(self) -> None:
        self.step, self.phase = 0, Phase.CONCLUDED
        self.evaluations = 0
        self.eval: dict[str, float] | None = None
        self.stopped_by: str | None = None
        self._reopened: dict[str, int] = {}  # How often, for each target.
        self._totals: dict[str, tuple[float, int]] = {}  # Sum and count since the last summary.
        self._logged: dict[str, float] = {}

    def add(self, count: int, results: dict[str, list[float]], exempt: Collection[str]) -> None:
        """Counts steps, and adds their results one by one, so that no sum depends on a cut."""
        first_bad: list[tuple[int, str, float]] = []
        for key, values in results.items():
            total, seen = self._totals.get(key, (0.0, 0))
            for value in values:  # Not `sum`, which compensates from Python 3.12 on.
                total += value
            self._totals[key] = total, seen + count
            if not math.isfinite(total) and key not in exempt:
                first_bad += [(i, key, v) for i, v in enumerate(values) if not math.isfinite(v)][:1]
        if first_bad:
            index, key, value = min(first_bad)
            step = self.step + index + 1
            raise NonFiniteError(
                f"train_step returned {value} for {key!r} at step {step}.", step, key
            )
        self.step, self.phase, self.eval = self.step + count, Phase.UPDATED, None

    def means(self) -> dict[str, float]:
        """The means since the last summary or, right after one, its own."""
        return {key: total / n for key, (total, n) in self._totals.items()} or dict(self._logged)

    def due(self, cadence: Cadence, ends_epoch: bool) -> Due:
        log, evaluate, save = (
            ends_epoch if every is None else self.step % every == 0
            for every in (cadence.log_every, cadence.evaluate_every, cadence.save_every)
        )
        return Due(log, evaluate, save, self.phase)

    def record_evaluation(self, results: dict[str, float], *, provisional: bool) -> None:
        self.eval = results
        self.evaluations += not provisional

    def record_report(self, *, logged: bool, stopped_by: str | None) -> None:
        if logged:
            self._logged, self._totals = self.means(), {}
        self.phase, self.stopped_by = Phase.REPORTED, stopped_by

    def record_conclusion(self) -> None:
        self.phase = Phase.CONCLUDED

    def reopen(self, target: str, times: int) -> bool:
        """Lifts a stop, unless the run was reopened that many `times` for this target already."""
        if lifts := bool(self.stopped_by) and self._reopened.get(target, 0) < times:
            self.stopped_by, self._reopened[target] = None, times
        return lifts

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "reported": self.step - (self.phase < Phase.REPORTED),
            "concluded": self.step - (self.phase < Phase.CONCLUDED),
            "evaluations": self.evaluations,
            "stopped": bool(self.stopped_by),
            "stopped_by": self.stopped_by,
            "reopened": dict(self._reopened),
            "totals": {key: list(pair) for key, pair in self._totals.items()},
            "train": self._logged,
            "eval": self.eval,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.evaluations = state["step"], state["evaluations"]
        self.phase = Phase((state["reported"] == self.step) + (state["concluded"] == self.step))
        self.eval, self._logged = state["eval"], state["train"]
        self.stopped_by = state.get("stopped_by", "A hook") if state["stopped"] else None
        self._reopened = dict(state.get("reopened", {}))
        self._totals = {key: (total, count) for key, (total, count) in state["totals"].items()}
