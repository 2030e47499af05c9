"""What a loop has logged, on its way to the run's means, curves and journal."""

import math
import time
from collections.abc import Mapping
from typing import Any

from trainers.own import results
from trainers.own.keeper import Keeper
from trainers.own.ranks import Ranks, means
from trainers.run.progress import Phase
from trainers.run.run import Run


class Remarks:
    """What is logged outside the steps. Any rank may do so alone, so it waits for a `flush`."""

    def __init__(self, run: Run, ranks: Ranks) -> None:
        self._writers, self._ranks = {"train": run.writer, "eval": run.eval_writer}, ranks
        self._held: dict[tuple[int, str], dict[str, float]] = {}

    def add(self, side: str, step: int, values: Mapping[str, float]) -> None:
        self._held.setdefault((step, side), {}).update(values)
        if not self._ranks.has_peers:
            self.flush()

    def flush(self) -> None:
        everyones, self._held = self._ranks.exchange(self._held), {}
        for step, side in sorted({key for held in everyones for key in held}):
            values = means([held.get((step, side), {}) for held in everyones])
            self._writers[side].scalars(values, step=step)


class Logbook:
    """Holds the results of the latest steps, so the run's own count may lag until a `flush`.

    Attributes:
        row: What the step under way has logged.
        evaluation: What `log_eval` was given, and is not written yet.
        has_ranked: The metric that checkpoints are ranked by has had a value.
    """

    def __init__(self, run: Run, keeper: Keeper, ranks: Ranks) -> None:
        self._run, self._keeper, self._ranks = run, keeper, ranks
        self.row: results.Row = {}
        self.evaluation: dict[str, float] = {}
        self.has_ranked = False
        self._rows: list[results.Row] = []
        self._flushed_at = 0.0

    def log(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            self.row.setdefault(name, []).append(results.hold(name, value))

    def end_step(self) -> None:
        self._rows.append(self.row)
        self.row = {}

    def flush(self) -> None:
        """Counts the finished steps. This is where the loop waits for its device."""
        run, rows, self._rows, now = self._run, self._rows, [], time.monotonic()
        if not rows:
            return
        if self._ranks.has_peers:
            rows = results.over_ranks(rows, self._ranks)
        for count, values in results.blocks(rows):
            self._check(values)
            run.add_steps(count, values, ())
        if self._flushed_at:
            run.clock.record_loop(len(rows), now - self._flushed_at)
        run.clock.note_training()
        self._flushed_at, run.progress.phase = now, Phase.REPORTED
        run.show_steps()

    def write_summary(self) -> None:
        self.flush()
        if self._run.progress.totals:
            self._run.write_summary(self._run.progress.summary())
            self._run.progress.record_report(logged=True, stopped_by=None)

    def write_evaluation(self, epoch: int | None, *, is_saved: bool) -> None:
        """If the state `is_saved` as it is now, that checkpoint is ranked too."""
        run, values, self.evaluation = self._run, self.evaluation, {}
        if values := means(self._ranks.exchange(values)):
            self.flush()
            run.add_evaluation((run.progress.eval or {}) | values)
            run.eval_writer.scalars(values, step=run.progress.step)
            self._keeper.note_weights()
            run.console.say_results(run.progress.step, epoch, run.progress.summary(), values)
            if is_saved:
                run.checkpoints.add_metrics(values | self.ranking())

    def ranking(self) -> dict[str, float]:
        """The metric that checkpoints are ranked by, if this step has a new value of it."""
        run, metric = self._run, self._run.options.keep.metric or ""
        values = {f"eval/{k}": x for k, x in (run.progress.eval or {}).items()}
        values |= run.progress.eval or {}
        if not run.progress.totals or run.source.between_epochs or run.is_over:
            values |= {f"train/{k}": x for k, x in run.progress.summary().items()}
        self.has_ranked |= metric in values
        return {metric: values[metric]} if metric in values else {}

    def _check(self, values: Mapping[str, list[float]]) -> None:
        """Infinity alone is no error, since loss scaling may have skipped that update."""
        run = self._run
        for name in (name for name, column in values.items() if not math.isfinite(sum(column))):
            for step, value in enumerate(values[name], run.progress.step + 1):
                if math.isnan(value):
                    problem = f"The loop logged nan for {name!r} at step {step}."
                    error = run.non_finite(problem, step, name)
                    error.remedy += " If that value is meant, log it with run.writer.scalar."
                    raise error
            self._keeper.check()
