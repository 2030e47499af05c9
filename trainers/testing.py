"""Proof that a loop of your own resumes exactly."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from checkpointing import Snapshot
from summaries import read_runs
from trainers.seeding import keeping_generators
from trainers.trainer import Trainer

__all__ = ["assert_resumable"]


@keeping_generators()
def assert_resumable(
    make_trainer: Callable[[Path], Trainer], *, steps: int = 12, stops: Sequence[int] | None = None
) -> None:
    """Trains once unbroken and once with restarts, and compares all state and all curves.

    The broken run loses its first attempt before any checkpoint. After each stop it trains a little
    further and loses that too, as a killed run does. Each restart calls `make_trainer` again.

    Args:
        make_trainer: Takes a logdir. Does all that the program does before `train`, from `set_seed`
            on, and returns the Trainer.
        steps: The length of the run. Let it span an epoch's end, a summary and an evaluation.
        stops: The steps at which to resume. By default, near a third and two thirds of the way.

    Raises:
        AssertionError: It names the first variable, or else the first tag, that differs.
    """
    stops = sorted({steps // 3, 2 * steps // 3 + 1} - {0, steps} if stops is None else set(stops))
    if not stops or not 0 < stops[0] <= stops[-1] < steps:
        raise ValueError(f"stops is {stops}; give steps above 0 and below steps={steps}.")
    with tempfile.TemporaryDirectory() as scratch:
        unbroken, broken = Path(scratch, "unbroken"), Path(scratch, "broken")
        expected = _finish(make_trainer, unbroken, steps)
        make_trainer(broken).train(steps=stops[0])
        shutil.rmtree(broken / "checkpoints")
        for stop in stops:
            trainer = make_trainer(broken)
            trainer.train(steps=stop)
            kept = shutil.copytree(broken / "checkpoints", Path(scratch, "kept"))
            trainer.train(steps=min(stop + 2, steps))
            shutil.rmtree(broken / "checkpoints")
            shutil.move(kept, broken / "checkpoints")
        found = _finish(make_trainer, broken, steps)
        for difference in (*_differences(expected, found), *curve_differences(unbroken, broken)):
            raise AssertionError(f"After restarts at steps {[0, *stops]}, {difference}.")


def curve_differences(expected: Path | str, found: Path | str) -> Iterator[str]:
    """A phrase for each tag whose points are not the same in two runs. `time/` may differ."""
    ours, theirs = _curves(expected), _curves(found)
    for tag in {**ours, **theirs}:
        if (a := ours.get(tag, [])) != (b := theirs.get(tag, [])):
            unequal = [min(x[0], y[0]) for x, y in zip(a, b, strict=False) if x != y]
            step = unequal[0] if unequal else max(a, b, key=len)[min(len(a), len(b))][0]
            yield f"the tag {tag} differs from step {step} on"


def _finish(make_trainer: Callable[[Path], Trainer], logdir: Path, steps: int) -> dict[str, Any]:
    """Trains to the end, and returns the state by key."""
    trainer = make_trainer(logdir)
    trainer.train(steps=steps)
    if not (logdir / "checkpoints").is_dir():
        raise ValueError("make_trainer must pass its argument to the Trainer, as logdir=.")
    snapshot = Snapshot(trainer._state)
    skipped = snapshot.inventory.writers  # The curves speak for these.
    objects = {key: repr(value) for key, value in snapshot.documents.items() if key not in skipped}
    tensors = {key: _comparable(np.asarray(value)) for key, value in snapshot.tensors().items()}
    return tensors | objects


def _differences(expected: dict[str, Any], found: dict[str, Any]) -> Iterator[str]:
    for key in {**expected, **found}:
        if expected.get(key) != found.get(key):
            yield f"{key} differs from the unbroken run's"


def _curves(logdir: Path | str) -> dict[str, list[tuple[int, Any]]]:
    curves = {}
    for name, run in read_runs(logdir).items():
        readers: dict[str, Callable] = {
            "scalar": run.scalars,
            "histogram": run.histograms,
            "image": run.images,
            "audio": run.audio,
            "text": run.text,
        }
        for tag, kind in run.tags.items():
            if kind != "hparams" and not tag.startswith("time/"):
                series = readers.get(kind, run.tensors)(tag)
                # A graph's bytes hold names that TensorFlow numbers within the process.
                values = [None if kind == "graph" else _comparable(v) for v in series.values]
                curves[f"{name}/{tag}"] = list(zip(series.steps.tolist(), values, strict=True))
    return curves


def _comparable(value: Any) -> Any:
    """A form that `==` compares bit for bit, NaN included."""
    if isinstance(value, tuple):
        return [_comparable(part) for part in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist() if value.dtype.hasobject else (value.shape, value.tobytes())
    return value
