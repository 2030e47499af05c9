"""Which checkpoints stay, and whether a low or a high value of a metric is the better one."""

import math
import numbers
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, cast

MetricsByStep = Mapping[int, Mapping[str, float]]
Mode = Literal["min", "max"]

ENDS_STAGE = "ends_stage"
NEEDS_STEP = "needs_step"
"""The metric by which a checkpoint names an earlier one that it cannot be resumed without."""

# The words in a metric's name that tell its direction. The name's words are joined by spaces.
_WORDS = re.compile(
    r"""\b(?:
    (?P<min>\w*loss(?:es)?|\w*err(?:ors?)?|cost|regret|dist|distance|divergence|kld?|brier|ece
        |r?msl?e|mae|s?mape|huber|hinge|poisson|log\ ?cosh|cross\ ?entropy|b?ce|xent
        |nll|neg(?:ative)?\ log\ ?likelihood|perplexity|ppl|bp[bcd]|[wce]er|fid|lpips
        |false\ (?:positive|negative)s?)
    |(?P<max>acc|accuracy|\w*auc|auroc|auprc|precision|recall|sensitivity|specificity|f1|fbeta
        |true\ (?:positive|negative)s?|m?io\ ?u|dice|jaccard|m?ap|mcc|kappa|r2|similarity
        |corr|correlation|pearsonr?|spearmanr?|bleu|rouge\w*|meteor|ndcg|mrr|exact\ match
        |psnr|ssim|returns?|rewards?|success)
    |(?P<unclear>neg|std|stddev|gap|drop)
    )[0-9]*\b""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class Keep:
    """A checkpoint stays if any rule wants it. The newest always stays.

    Attributes:
        last: This many of the newest stay; None keeps all.
        best: This many of the best by `metric` stay. A save without that metric is not ranked.
        metric: A key of the `metrics` given to `save`.
        mode: Whether its lowest or its highest value is best. By default a Keras metric of that
            name says so, or else the name does, as "val_loss" and "accuracy" do.
        every: Steps that are a multiple of this stay.
        stages: This many of the newest ends of stages stay; None keeps all. Those are the
            checkpoints with the metric "ends_stage", which a Trainer adds when a script trains on.
    """

    last: int | None = 3
    best: int = 0
    metric: str | None = None
    mode: Mode | None = None
    every: int | None = None
    stages: int | None = None

    def __post_init__(self) -> None:
        for name, least in (("last", 0), ("best", 0), ("every", 1), ("stages", 0)):
            value = getattr(self, name)
            if value is None and name != "best":
                continue
            if not isinstance(value, numbers.Integral) or int(value) < least:
                raise ValueError(f"Keep({name}={value!r}): give a whole number from {least} up.")
        if self.mode not in ("min", "max", None):
            raise ValueError(f"Keep(mode={self.mode!r}): use 'min' or 'max'.")
        if self.best and not self.metric:
            raise ValueError(f"Keep(best={self.best}) needs a metric, such as metric='loss'.")


def mode_by_name(name: str) -> Mode | None:
    """The direction that a metric's name implies, or None if it implies none."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).lower())
    matches = list(_WORDS.finditer(" ".join(words)))
    if not matches:
        return "max" if "score" in words else None
    if any(match["unclear"] for match in matches if match is matches[-1] or match[0] == "neg"):
        return None
    # The last word decides, as in "reward_loss", but "loss/dice" is a term of a loss.
    is_term = "loss" in words and not matches[-1][0].startswith("acc")
    return "min" if matches[-1]["min"] or is_term else "max"


def metric_mode(name: str, mode: str | None = None) -> Mode:
    """Whether a metric is best at its "min" or its "max": as `mode` says, or else as its name does.

    Raises:
        ValueError: If neither tells.

    Example:
        >>> metric_mode("val_accuracy"), metric_mode("eval/rmse"), metric_mode("speed", "max")
        ('max', 'min', 'max')
    """
    if mode in ("min", "max"):
        return cast(Mode, mode)
    if mode is not None:
        raise ValueError(f"mode={mode!r}: use 'min' or 'max'.")
    if implied := mode_by_name(name):
        return implied
    raise ValueError(
        f"The name {name!r} does not tell whether a lower or a higher value is better. "
        "Give mode='min' or mode='max'."
    )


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
        kept.update(rank(saved, keep.metric, metric_mode(keep.metric, keep.mode))[: keep.best])
    if keep.every:
        kept.update(step for step in steps if step % keep.every == 0)
    ends = [step for step in reversed(steps) if ENDS_STAGE in saved[step]]
    kept.update(ends[: keep.stages])
    kept.update([int(saved[step][NEEDS_STEP]) for step in kept if NEEDS_STEP in saved[step]])
    return [step for step in steps if step not in kept]
