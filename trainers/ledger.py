"""The Trainer's own account of a run, which is saved in every checkpoint."""

import copy
import dataclasses
import math
from collections.abc import Collection
from typing import Any

from trainers.errors import NonFiniteError


@dataclasses.dataclass
class Ledger:
    """All that a run has counted so far.

    Attributes:
        step: The number of finished updates.
        reported: The last step whose evaluation, hooks and summaries are done. It is behind `step`
            in a checkpoint that a signal forced during the evaluation.
        concluded: The last step at which the run ended and had its closing summary.
        evaluations: How many there were, provisional ones aside.
        totals: For each key, its sum and its count since the last summary.
        train: The means at the latest report.
        eval: The results of the evaluation at `step`, if there was one.
        position: The feed's.
        start_values: The feed's too.
        settings: What must stay the same for a resume.
        environment: What should stay the same for an exact one.
        copies: The state that differs between workers.
    """

    step: int = 0
    reported: int = 0
    concluded: int = 0
    evaluations: int = 0
    stopped: bool = False
    totals: dict[str, list] = dataclasses.field(default_factory=dict)
    train: dict[str, float] = dataclasses.field(default_factory=dict)
    eval: dict[str, float] | None = None
    position: dict[str, Any] = dataclasses.field(default_factory=dict)
    start_values: list = dataclasses.field(default_factory=list)
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    environment: dict[str, Any] = dataclasses.field(default_factory=dict)
    copies: dict[str, Any] = dataclasses.field(default_factory=dict)

    def add(self, count: int, results: dict[str, list[float]], exempt: Collection[str]) -> None:
        """Counts steps, and adds their results one by one, so that no sum depends on a cut."""
        first_bad: list[tuple[int, str, float]] = []
        for key, values in results.items():
            total, seen = self.totals.get(key, (0.0, 0))
            for value in values:  # Not `sum`, which compensates from Python 3.12 on.
                total += value
            self.totals[key] = [total, seen + count]
            if not math.isfinite(total) and key not in exempt:
                first_bad += [(i, key, v) for i, v in enumerate(values) if not math.isfinite(v)][:1]
        if first_bad:
            index, key, value = min(first_bad)
            raise NonFiniteError(
                f"train_step returned {value} for {key!r} at step {self.step + index + 1}. "
                f"Lower the learning rate, or exempt the key with allow_non_finite=[{key!r}]."
            )
        self.step += count
        self.eval = None

    def means(self) -> dict[str, float]:
        """The means since the last summary or, right after one, its own."""
        return {key: total / count for key, (total, count) in self.totals.items()} or self.train

    def state_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(copy.deepcopy(state))
