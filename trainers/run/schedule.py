"""When to log, evaluate, save and stop, and how long the next compiled loop may be."""

import dataclasses
import math
import numbers
import time
from typing import NamedTuple

from trainers.sources.base import Position, Source

SAVE_SECONDS = 600.0
"""The time between saves in a run with no `save_every`."""

LOOP_SECONDS = 0.5
"""How long a compiled loop should take. Signals and the progress bar wait for its end."""


def check_count(name: str, value: object, lowest: int) -> None:
    if value is not None and (not isinstance(value, numbers.Integral) or int(value) < lowest):
        raise ValueError(f"{name} is {value!r}; give a whole number, {lowest} or more.")


class Due(NamedTuple):
    """What the cadences ask for after a step."""

    log: bool
    evaluate: bool
    save: bool


@dataclasses.dataclass(frozen=True)
class Cadence:
    """Steps between summaries, evaluations and saves. None means at each epoch's end."""

    log_every: int | None
    evaluate_every: int | None
    save_every: int | None

    def __post_init__(self) -> None:
        for name, every in vars(self).items():
            check_count(name, every, lowest=1)

    def due(self, step: int, ends_epoch: bool) -> Due:
        return Due(*(step % every == 0 if every else ends_epoch for every in vars(self).values()))

    def steps_to_next(self, step: int) -> float:
        gaps = (every - step % every for every in vars(self).values() if every)
        return min(gaps, default=math.inf)


def finished_epochs(source: Source | Position) -> int:
    return source.epoch + source.between_epochs


@dataclasses.dataclass(frozen=True)
class Target:
    """Where a run ends, counted from its very start."""

    steps: int | None
    epochs: int | None

    def __post_init__(self) -> None:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("Give either steps= or epochs=, as the total for the whole run.")
        for name, count in vars(self).items():
            check_count(name, count, lowest=0)

    def __str__(self) -> str:
        return f"steps={self.steps}" if self.epochs is None else f"epochs={self.epochs}"

    def is_reached(self, step: int, source: Source | Position) -> bool:
        if self.epochs is None:
            return step >= (self.steps or 0)
        return finished_epochs(source) >= self.epochs

    def is_passed(self, step: int, source: Source | Position) -> bool:
        """Whether an earlier run with a higher target has gone beyond this one."""
        if self.epochs is None:
            return step > (self.steps or 0)
        return finished_epochs(source) + (not source.between_epochs) > self.epochs

    def steps_left(self, step: int) -> float:
        return math.inf if self.steps is None else self.steps - step

    def last_step(self, step: int, source: Source) -> float | None:
        """The step at which the run will end, if that is known."""
        if self.epochs is None:
            return self.steps
        if source.is_empty or source.length == math.inf:
            raise ValueError(
                f"epochs is {self.epochs}, but this data never ends; give steps= (--steps)."
            )
        return source.length and step + (self.epochs - source.epoch) * source.length - source.taken


class Pace:
    """How far a call has come, and how long it will yet take. Another thread may read it.

    Attributes:
        step: None until a step has been done.
        total: The step at which the run will end, if that is known.
        rate: Steps a second, without the first loop, which compiles.
    """

    def __init__(self) -> None:
        self.step: int | None = None
        self.total: int | None = None
        self.rate: float | None = None
        self.seconds_left: float | None = None
        self._first: tuple[int, float] | None = None

    def update(self, step: int, target: Target, source: Source) -> None:
        now, total = time.monotonic(), target.steps
        if total is None and source.length and source.length < math.inf and not source.is_empty:
            total = int(target.last_step(step, source) or 0)
        elif total is None and source.between_epochs and (done := finished_epochs(source)):
            total = round(step * (target.epochs or 0) / done)  # If the epochs stay so long.
        self.step, self.total = step, total or self.total
        first_step, since = self._first = self._first or (step, now)
        if step > first_step and now > since:
            self.rate = (step - first_step) / (now - since)
            self.seconds_left = self.total and max(self.total - step, 0) / self.rate


class Clock:
    """Everything that depends on time. It moves cuts and saves, and never a result."""

    def __init__(self, max_seconds: float | None = None) -> None:
        if not (
            max_seconds is None or (isinstance(max_seconds, numbers.Real) and max_seconds >= 0)
        ):
            raise ValueError(f"max_seconds is {max_seconds!r}; give a number, 0 or more.")
        self.loop_length = 1
        self._saved_at = time.monotonic()
        self.deadline = self._saved_at + (math.inf if max_seconds is None else max_seconds)
        self.has_trained = False
        self._steps = 0
        self._seconds = 0.0

    def record_loop(self, steps: int, seconds: float) -> None:
        self.has_trained = True
        self._steps += steps
        self._seconds += seconds
        fitting = int(LOOP_SECONDS * steps / max(seconds, 1e-9))
        self.loop_length = max(1, min(fitting, 8 * self.loop_length))

    def note_training(self) -> None:
        self.has_trained = True

    def limit_loop(self, length: int) -> None:
        self.loop_length = min(self.loop_length, length)

    def take_rate(self) -> float | None:
        """Steps a second spent in training, since this was last asked."""
        rate = self._steps / self._seconds if self._seconds else None
        self._steps, self._seconds = 0, 0.0
        return rate

    def record_save(self) -> None:
        self._saved_at = time.monotonic()

    def time_is_up(self) -> bool:
        """Never before the first step, or a job with a slow start would get nowhere."""
        return self.has_trained and time.monotonic() >= self.deadline

    def save_is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= SAVE_SECONDS
