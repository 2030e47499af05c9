"""Proof that a loop of your own resumes exactly."""

import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from trainers.folders.diff import Difference, diff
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
        make_trainer(unbroken).train(steps=steps)
        if not (unbroken / "checkpoints").is_dir():
            raise ValueError("make_trainer must pass its argument to the Trainer, as logdir=.")
        make_trainer(broken).train(steps=stops[0])
        shutil.rmtree(broken / "checkpoints")
        for stop in stops:
            trainer = make_trainer(broken)
            trainer.train(steps=stop)
            kept = shutil.copytree(broken / "checkpoints", Path(scratch, "kept"))
            trainer.train(steps=min(stop + 2, steps))
            shutil.rmtree(broken / "checkpoints")
            shutil.move(kept, broken / "checkpoints")
        make_trainer(broken).train(steps=steps)
        difference = diff(unbroken, broken, step=steps)
    phrases = [f"{key} differs from the unbroken run's" for key in difference.variables]
    if phrases := phrases + _describe_curves(difference):
        raise AssertionError(f"After restarts at steps {[0, *stops]}, {phrases[0]}.")


def curve_differences(first: Path | str, second: Path | str) -> list[str]:
    """A phrase for each tag at which two runs part. `time/` may differ."""
    return _describe_curves(diff(first, second))


def _describe_curves(difference: Difference) -> list[str]:
    parted = [f"the tag {t} differs from step {difference.parting} on" for t in difference.curves]
    return parted + [f"the tag {tag} differs: {how}" for tag, how in difference.unpaired.items()]
