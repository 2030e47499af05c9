"""What hooks are given, and what `Trainer.train` returns."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

from summaries import SummaryWriter
from trainers.suggestions import did_you_mean


@dataclasses.dataclass(kw_only=True)
class Report:
    """The run at one step.

    Attributes:
        step: The number of finished updates.
        epoch: The number of finished epochs.
        train: The mean of each of the step's results since the last summary.
        eval: The results of the evaluation, or None unless one just ran.
        writer: Writes to `train/`, at this step.
        eval_writer: Writes to `eval/`, at this step.
        logdir: The run's folder, if it has one.
        provisional: The run ends here, at a step that was not due to be logged or evaluated.
            What the hook changes is undone, and what it logs is hidden if training continues.
        stopped: A hook has ended the run.
        finished: The run has reached its target, or a hook has stopped it. It is False in what
            `train` returns when `max_seconds` ran out first.
    """

    step: int
    epoch: int
    train: dict[str, float]
    eval: dict[str, float] | None
    writer: SummaryWriter = dataclasses.field(repr=False)
    eval_writer: SummaryWriter = dataclasses.field(repr=False)
    logdir: str | None = dataclasses.field(default=None, repr=False)  # It may hold a password.
    provisional: bool = False
    stopped: bool = False
    finished: bool = False
    _logs: bool = dataclasses.field(default=True, repr=False)
    _has_evaluator: bool = dataclasses.field(default=True, repr=False)
    _directions: Callable[[], Mapping[str, str]] = dataclasses.field(default=dict, repr=False)

    def stop(self) -> None:
        """Ends the run at this step, and saves that. `train(..., reopen=True)` goes on."""
        self.stopped = True

    def metric(self, name: str) -> float | None:
        """A result that is new at this step, or None if this step has no such summary.

        A plain name means the evaluation's, or the step's in a run without evaluation. The
        prefixes "train/" and "eval/" choose.
        """
        side, _, key = name.partition("/")
        if side not in ("train", "eval"):
            side, key = "eval" if self._has_evaluator else "train", name
        if side == "eval" and not self._has_evaluator:
            raise ValueError(f"The metric {name!r} needs a Trainer with evaluate=.")
        results = self.eval if side == "eval" else self.train if self._logs else None
        if results is None:
            return None
        if key not in results:
            choices = ", ".join(f"{side}/{known}" for known in results) or "none"
            hint = did_you_mean(key, results)
            raise ValueError(f"There is no metric {name!r}; this run has {choices}.{hint}")
        return results[key]


Hook = Callable[[Report], object]


def direction(name: str, directions: Mapping[str, str]) -> Any:
    """Whether a result is best at its "min" or "max", if it comes from one of these Keras metrics.

    Its name may have the prefix of an evaluator, of the validation or of a model's output.
    """
    metrics = [metric for metric in directions if re.search(rf"(^|[/_]){re.escape(metric)}$", name)]
    return directions[max(metrics, key=len)] if metrics else None
