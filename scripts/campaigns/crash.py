"""Kills training jobs at seeded moments, and compares each finished run with an unbroken one.

Attempts are forked from a process that has imported TensorFlow, which saves seconds on each. They
report the phases that they enter and leave, so that a kill can be aimed and its hit recorded.
"""

import argparse
import collections
import contextlib
import functools
import multiprocessing
import random
import statistics
import tempfile
import time
import warnings
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from checkpointing import CheckpointManager
from checkpointing.saver import Saver
from scripts.campaigns import jobs
from trainers import ResumeWarning
from trainers.fitting.program import FitProgram
from trainers.fitting.validation import Validation
from trainers.observers import Observers
from trainers.own.driver import Driver
from trainers.testing import curve_differences
from trainers.trainer import TrainerProgram

PHASES = ("start-up", "restoring", "steps", "evaluation", "saving", "pruning")


def train(job: str, logdir: Path, reports: Connection) -> None:
    """One attempt. A warning ends it, since every one of these jobs is exact."""
    reports.send(("start-up", True))
    warnings.simplefilter("error", ResumeWarning)
    _report_phases(reports)
    getattr(jobs, job)(logdir)


def _report_phases(reports: Connection) -> None:
    def wrap(owner: type, name: str, phase: str) -> None:
        method = getattr(owner, name)

        @functools.wraps(method)
        def reporting(*args: Any, **kwargs: Any) -> Any:
            reports.send((phase, True))  # Short enough to be atomic between threads.
            try:
                return method(*args, **kwargs)
            finally:
                reports.send((phase, False))

        setattr(owner, name, reporting)

    wrap(CheckpointManager, "restore", "restoring")
    wrap(TrainerProgram, "run_steps", "steps")
    wrap(FitProgram, "run_steps", "steps")
    wrap(Driver, "_finish_step", "steps")
    wrap(Driver, "log_eval", "evaluation")
    wrap(Observers, "evaluate", "evaluation")
    wrap(Validation, "run", "evaluation")
    wrap(Saver, "commit", "saving")
    wrap(Saver, "prune", "pruning")


class Campaign:
    def __init__(self, folder: Path, seed: int) -> None:
        self._folder = folder
        self._random = random.Random(seed)
        self._processes = multiprocessing.get_context("forkserver")
        self._processes.set_forkserver_preload(
            ["scripts.campaigns.jobs", "trainers.fitting", "trainers.testing"]
        )
        self._durations: dict[str, list[float]] = collections.defaultdict(list)
        self.hits: collections.Counter[str] = collections.Counter()
        self.kills_by_job: collections.Counter[str] = collections.Counter()
        self.kills = self.runs = 0
        self.differences: list[str] = []

    def run(self, kills: int) -> None:
        """Takes the jobs in turn. Each is killed and restarted until it finishes."""
        while self.kills < kills:
            job = jobs.JOBS[self.runs % len(jobs.JOBS)].__name__
            unbroken, logdir = self._folder / job, self._folder / f"{job}-{self.runs}"
            if not unbroken.exists():
                self._attempt(job, unbroken, aim=None)
            while not self._attempt(
                job, logdir, PHASES[self.kills % 6] if self.kills < kills else None
            ):
                self.kills += 1
                self.kills_by_job[job] += 1
            self.runs += 1
            self.differences += [f"{logdir.name}: {found}" for found in _compare(unbroken, logdir)]

    def _attempt(self, job: str, logdir: Path, aim: str | None) -> bool:
        """Starts the job, and kills it in the phase `aim`. Returns whether it finished first."""
        reports, sender = self._processes.Pipe(duplex=False)
        process = self._processes.Process(target=train, args=(job, logdir, sender))
        process.start()
        sender.close()
        to_pass = self._random.randrange({"start-up": 1, "restoring": 1, "steps": 12}.get(aim, 4))
        delay = self._random.random() * statistics.median(self._durations[aim] or [0])
        entered: dict[str, float] = {}
        with reports, contextlib.suppress(EOFError):
            while True:
                phase, enters = reports.recv()
                if phase == "steps" and "start-up" in entered:
                    self._durations["start-up"].append(time.monotonic() - entered.pop("start-up"))
                if not enters:
                    self._durations[phase].append(time.monotonic() - entered.pop(phase))
                    continue
                entered[phase] = time.monotonic()
                if phase == aim and (to_pass := to_pass - 1) == -1:
                    time.sleep(delay)
                    process.kill()
        process.join()
        if process.exitcode > 0:
            raise RuntimeError(f"An attempt in {logdir} failed by itself.")
        if process.exitcode:
            # Saving and pruning run beside the steps; the rarer phase gets the credit.
            self.hits[max(entered, key=PHASES.index, default="between phases")] += 1
        return process.exitcode == 0


def _compare(unbroken: Path, logdir: Path) -> list[str]:
    ours, theirs = saved_tensors(unbroken), saved_tensors(logdir)
    unequal = [f"{key} differs" for key in ours | theirs if ours.get(key) != theirs.get(key)]
    return unequal + list(curve_differences(unbroken, logdir))


def saved_tensors(logdir: Path) -> dict[str, bytes]:
    """The last checkpoint's variables, by TensorFlow's own reader."""
    reader = tf.train.load_checkpoint(tf.train.latest_checkpoint(logdir / "checkpoints"))
    keys = [key for key in reader.get_variable_to_shape_map() if key.endswith("VARIABLE_VALUE")]
    # The notes on the data, such as saved iterators, depend on when the saves fell.
    keys = [key for key in keys if not key.startswith("trainer/ledger/.state/data")]
    return {key: np.asarray(reader.get_tensor(key)).tobytes() for key in keys}


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/crash-campaign", description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        campaign = Campaign(Path(folder), flags.seed)
        campaign.run(flags.kills)
    print(f"{campaign.kills} kills in {campaign.runs} runs.")
    for title, counts in (("Jobs", campaign.kills_by_job), ("Phases", campaign.hits)):
        print(f"{title}: {', '.join(f'{name} {count}' for name, count in counts.most_common())}.")
    print(*campaign.differences or ["No difference from the unbroken run."], sep="\n")
    return bool(campaign.differences)


if __name__ == "__main__":
    raise SystemExit(main())
