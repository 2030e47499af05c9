"""Which checkpoints stay."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

MetricsByStep = Mapping[int, Mapping[str, float]]


@dataclass(frozen=True)
class Keep:
    """A checkpoint stays if any rule wants it. The newest always stays.

    Attributes:
        last: This many of the newest stay; None keeps all.
        best: This many of the best by `metric` stay. A save without that metric is not ranked.
        metric: A key of the `metrics` given to `save`.
        mode: Whether its lowest or its highest value is best.
        every: Steps that are a multiple of this stay.
    """

    last: int | None = 3
    best: int = 0
    metric: str | None = None
    mode: Literal["min", "max"] = "min"
    every: int | None = None

    def __post_init__(self) -> None:
        for name, least in (("last", 0), ("best", 0), ("every", 1)):
            value = getattr(self, name)
            if value is None and name != "best":
                continue
            if not isinstance(value, numbers.Integral) or int(value) < least:
                raise ValueError(f"Keep({name}={value!r}): give a whole number from {least} up.")
        if self.mode not in ("min", "max"):
            raise ValueError(f"Keep(mode={self.mode!r}): use 'min' or 'max'.")
        if self.best and not self.metric:
            raise ValueError(f"Keep(best={self.best}) needs a metric, such as metric='loss'.")


def rank(saved: MetricsByStep, metric: str, mode: str) -> list[int]:
    """The steps that have `metric`, best first. NaN comes last; of equals, the earlier wins."""
    sign = 1 if mode == "min" else -1
    scores = {step: sign * metrics[metric] for step, metrics in saved.items() if metric in metrics}
    order = [(math.isnan(x), 0 if math.isnan(x) else x, step) for step, x in scores.items()]
    return [step for *_, step in sorted(order)]


def expired(saved: MetricsByStep, keep: Keep) -> list[int]:
    """The steps that no rule wants."""
    if keep.last is None:
        return []
    steps = sorted(saved)
    kept = set(steps[-max(keep.last, 1) :])
    if keep.metric:
        kept.update(rank(saved, keep.metric, keep.mode)[: keep.best])
    if keep.every:
        kept.update(step for step in steps if step % keep.every == 0)
    return [step for step in steps if step not in kept]
