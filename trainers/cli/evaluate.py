"""`stepkeeper evaluate RUN`: evaluates checkpoints, beside the process that trains if need be."""

import contextlib
import inspect
import sys
from typing import Literal

from checkpointing import Checkpoint, watch
from checkpointing.internal import PrunedError
from summaries import SummaryWriter, read_run
from trainers import models
from trainers.cli.flags import parse
from trainers.cli.setup import describe_device, start_tensorflow
from trainers.models import configs
from trainers.run.folder import RunFolder


def main(args: list[str]) -> None:
    parse(evaluate, args, "evaluate")


def evaluate(
    run: str,
    /,
    *,
    step: int | Literal["best", "latest"] | None = None,
    test: bool = False,
    follow: bool = False,
    timeout: float | None = None,
    device: str = "auto",
) -> None:
    """Evaluates a run of a bundled model, and prints the results.

    Args:
        run: The run's folder or URL.
        step: The checkpoint. By default the best where there is one, else the newest.
        test: Use the held-out split, for a model that validates on another.
        follow: Evaluate each checkpoint as it appears, and log into RUN/follow (or follow-test).
        timeout: With --follow, end after this many seconds without a new checkpoint.
        device: auto (a GPU if there is one), cpu, gpu or gpu:N.
    """
    if follow and step is not None:
        raise ValueError("--follow takes every checkpoint; leave --step out.")
    configs.read(RunFolder(run))  # A wrong folder is refused before the slow import.
    start_tensorflow(device)
    from trainers.models.trained import Trained

    trained = Trained(run, step)
    if test and "test" not in inspect.signature(trained.model.build).parameters:
        raise ValueError(f"{trained.name} has only one split to evaluate on; leave --test out.")
    split = {"test": True} if test else {}
    trainer = models.make_trainer(trained.name, trained.config, seed=trained.seed, **split)
    manager = trained.manager(trainer.state)
    print(f"Device: {describe_device()}.", file=sys.stderr)

    def results_at(checkpoint: Checkpoint | int) -> dict[str, float]:
        step = manager.restore(checkpoint, only=list(trainer.state))
        results = trainer.evaluate()
        print(f"step\t{step}", *(f"{k}\t{v:.6g}" for k, v in results.items()), sep="\n", flush=True)
        return results

    if not follow:
        results_at(trained.checkpoint)
        return
    folder = trained.folder / ("follow-test" if test else "follow")
    with SummaryWriter(folder, max_queue=0) as writer:
        for step in watch(run, after=_last(folder), timeout=timeout):
            try:
                writer.scalars(results_at(step), step=step)
            except PrunedError as error:
                print(f"Passing over step {step}: {error}", file=sys.stderr)


def _last(folder: str) -> int | None:
    """The last step that an earlier follower logged."""
    with contextlib.suppress(FileNotFoundError):
        logged = read_run(folder)
        return max((int(logged.scalars(tag).steps.max()) for tag in logged.tags), default=None)
    return None
