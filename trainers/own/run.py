"""`Run`, which wraps a loop that the user owns."""

import contextlib
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from checkpointing import Keep
from summaries import SummaryWriter
from trainers.errors import TrainingError
from trainers.own.block import Block
from trainers.own.results import as_floats
from trainers.own.state import State
from trainers.run.folder import RunFolder
from trainers.run.run import Options
from trainers.run.schedule import Cadence, Target
from trainers.run.settings import as_json
from trainers.sources.batches import check_batches, is_function, length
from trainers.watch.frames import callers


class Run:
    """Makes a loop of your own resume exactly, in TensorFlow, PyTorch or JAX.

    Put the loop into a `with` block, and take its epochs and batches from the run. The plain
    variables that the loop carries are saved beside the state, and come back too. Under
    `torchrun`, every rank enters the same block, and rank 0 writes for all.

    Args:
        logdir: The run's folder or URL. None trains without writing. `{id}` in it becomes a
            digest of what the block computes.
        state: The models, optimizers and environments that the loop changes, by name.
        config: A dict, a dataclass or parsed arguments: the settings that define the run.
        log_every: Steps between summaries. None is each epoch's end.
        save_every: Steps between saves. None is each epoch's end, and every ten minutes.
        keep: Which checkpoints stay. Its metric is one that `log_eval` is given.
        allow_changes: Resume although the loop, the data or a setting has changed.
        max_seconds: Save and leave the block once it has taken so long.
        quiet: Print nothing.

    Attributes:
        logdir: The run's folder or URL. `{id}` is filled in when the block begins.

    Example:
        >>> import numpy as np
        >>> total = np.zeros(1)
        >>> with Run("own", {"total": total}, quiet=True) as run:
        ...     for epoch in run.epochs(2):
        ...         for batch in run.batches([1, 2, 3]):
        ...             total += batch
        ...             run.log(total=total)
        >>> run.step, total
        (6, array([12.]))
    """

    def __init__(
        self,
        logdir: str | os.PathLike[str] | None,
        state: Mapping[str, Any],
        *,
        config: Any = None,
        log_every: int | None = 100,
        save_every: int | None = None,
        keep: Keep = Keep(),  # noqa: B008 (it is immutable)
        allow_changes: bool = False,
        max_seconds: float | None = None,
        quiet: bool = False,
    ) -> None:
        family = "" if logdir is None else RunFolder(logdir).absolute
        cadence, config = Cadence(log_every, None, save_every), as_json(config)
        self._options = Options(logdir, cadence, keep, config, allow_changes, quiet, family)
        self._state, self._max_seconds = State(state), max_seconds
        self.logdir = None if logdir is None else os.path.expanduser(logdir)
        self._latest: Block | None = None
        self._context: contextlib.AbstractContextManager | None = None

    def __enter__(self) -> Self:
        if self._context:
            raise TrainingError("This Run is open already; it needs only one with statement.")
        frame = next(callers(sys._getframe()), sys._getframe(1))
        self._latest = block = Block(self._options, self._state, frame)
        context = block.opened(self._max_seconds)
        context.__enter__()
        self._context, self.logdir = context, block.logdir
        return self

    def __exit__(self, *exception: Any) -> bool | None:
        context, self._context = self._context, None
        return context.__exit__(*exception) if context else None

    @property
    def step(self) -> int:
        """The step under way, from 1. Between steps, it is the last that was finished."""
        return self._latest.step if self._latest else 0

    @property
    def finished(self) -> bool:
        """Whether the loop has reached its target, or has been left by `break`."""
        return bool(self._latest and self._latest.finished)

    @property
    def writer(self) -> SummaryWriter:
        """Writes to `train/`, at the run's step."""
        block = self._latest or self._block("run.writer")
        return block.hand_out(block.run.writer)

    @property
    def eval_writer(self) -> SummaryWriter:
        """Writes to `eval/`, at the run's step."""
        block = self._latest or self._block("run.eval_writer")
        return block.hand_out(block.run.eval_writer)

    def epochs(self, count: int) -> "Rounds":
        """Stands in for `range(count)`, and leaves out the epochs that are done.

        `count` is the total for the whole run. `break` ends the run for good.
        """
        target = Target(None, count)
        return self._rounds("run.epochs", lambda block: block.epochs(target), count)

    def batches(self, data: Any, *, steps: int | None = None) -> "Rounds":
        """Gives the batches of one epoch, and leaves out those that are done. Each is one step.

        Args:
            data: A torch `DataLoader`, a `tf.data.Dataset`, `Arrays`, any other iterable of
                batches, or a function from the epoch's number to one of those.
            steps: For use without `epochs`: go through the data until the whole run has had this
                many steps.
        """
        if not is_function(data):
            check_batches(data, "The data")
        count = None if is_function(data) else length(data)
        if steps is None and (driver := self._block("run.batches").running):
            return self._rounds(
                "run.batches", lambda block: block.inner_batches(driver, data), count
            )
        target = Target(None, 1) if steps is None else Target(steps, None)
        return self._rounds(
            "run.batches", lambda block: block.batches(target, data), steps or count
        )

    def steps(self, count: int) -> "Rounds":
        """Gives the numbers 1 to `count`, for a loop without data, and leaves out those done."""
        target = Target(count, None)
        return self._rounds("run.steps", lambda block: block.steps(target), count)

    def log(self, scalars: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Logs numbers or tensors to `train/`, as their means over `log_every` steps.

        After the inner loop, as for an epoch's own figures, they are logged as they are.
        """
        values = {**_checked(scalars), **named} if scalars is not None else named
        block = self._block("run.log")
        if not ((driver := block.running) and driver.log(values)):
            block.remarks.add("train", block.step, as_floats(values))

    def log_eval(self, scalars: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Logs numbers or tensors to `eval/`, at this step. `Keep` ranks checkpoints by them."""
        block, values = self._block("run.log_eval"), as_floats({**_checked(scalars), **named})
        if driver := block.running:
            driver.log_eval(values)
        else:
            block.remarks.add("eval", block.step, values)

    def _rounds(
        self, name: str, start: Callable[[Block], Iterator], count: float | None
    ) -> "Rounds":
        self._block(name)
        return Rounds(lambda: start(self._block(name)), count)

    def _block(self, name: str) -> Block:
        if not (self._context and self._latest):
            raise TrainingError(f"{name} works only inside the block of `with Run(...) as run:`.")
        if self._latest.error:
            raise self._latest.error
        return self._latest


class Rounds:
    """What a `for` takes from a run. It has a length, for a progress bar, where that is known."""

    def __init__(self, start: Callable[[], Iterator], length: float | None) -> None:
        self._start, self._length = start, length

    def __iter__(self) -> Iterator:
        return self._start()

    def __len__(self) -> int:
        if self._length is None or self._length == math.inf:
            raise TypeError("The length of this data is not known.")
        return int(self._length)


def _checked(scalars: Any) -> Mapping[str, Any]:
    if not isinstance(scalars, Mapping | None):
        raise TypeError(
            f"The values to log are a {type(scalars).__name__}; give them names, as in "
            'run.log(loss=loss) or run.log({"loss/kl": kl}).'
        )
    return scalars or {}
