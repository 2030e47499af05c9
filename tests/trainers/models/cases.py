"""How the conformance suite runs a model. Each model's test module has one, named CASE."""

import dataclasses
import importlib
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from checkpointing import Checkpoint
from checkpointing.internal import Inventory, Snapshot
from trainers import ResumeWarning, models
from trainers.folders.diff import diff


@dataclasses.dataclass(frozen=True)
class Case:
    config: dict[str, Any]
    """Settings that make the model tiny."""
    steps: int
    """How long it trains to show that it learns."""
    learned: Callable[[dict], bool]
    """Given `read_runs` of that run, whether it has learned."""
    tags: dict[str, str]
    """The promised tags, as "train/loss", and the kind of each."""
    predict: Callable[[Path], list[str]]
    """Given a scratch folder, the arguments for `stepkeeper predict RUN`."""
    prints: str
    """A pattern that its output must contain."""


@dataclasses.dataclass(frozen=True)
class Unbroken:
    """A run that was never stopped, and the state with which it started."""

    logdir: Path
    start: dict[str, Any]


def case_of(name):
    """A model without a test module, or without a CASE in it, fails here."""
    return importlib.import_module(f"{__package__}.test_{name}").CASE


def stop_of(name):
    """A step after the first evaluation, and between two summaries."""
    return 3 * (case_of(name).steps // 4) - 1


def make(name, logdir, changes=(), **options):
    case = case_of(name)
    config = models.load(name).Config(**case.config | dict(changes))
    cadences = {"log_every": case.steps // 4, "evaluate_every": case.steps // 2}
    options = cadences | {"save_every": stop_of(name)} | options
    return models.make_trainer(name, config, logdir=logdir, quiet=True, **options)


def layout_of(model):
    """What a checkpoint must match."""
    inventory = Inventory({"model": model})
    return list(inventory.variables), inventory.classes


def values_of(trainer):
    return {key: np.asarray(value) for key, value in Snapshot(trainer.state).tensors().items()}


def train(name, logdir, changes=()):
    trainer = make(name, logdir, changes)
    start = values_of(trainer)
    with warnings.catch_warnings(action="error", category=ResumeWarning):
        trainer.train(steps=case_of(name).steps)
    return Unbroken(logdir, start)


def assert_resumes_exactly(name, unbroken, logdir, changes=()):
    """Builds the model again, and runs it in a copy that has lost its last checkpoint to a kill.

    Tracing is most of the cost, so this takes two builds where `assert_resumable` takes four.
    """
    steps = case_of(name).steps
    shutil.copytree(unbroken.logdir, logdir)
    shutil.rmtree(logdir / "checkpoints" / f"step-{steps}")
    assert Checkpoint.open(logdir).step == stop_of(name)
    trainer = make(name, logdir, changes)
    np.testing.assert_equal(values_of(trainer), unbroken.start)  # As after a kill before any save.

    with warnings.catch_warnings(action="error", category=ResumeWarning):
        trainer.train(steps=steps)

    difference = diff(unbroken.logdir, logdir)
    assert difference.checkpoint == steps
    assert not difference, difference
