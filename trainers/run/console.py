"""What a person sees of a run: a progress bar or plain lines, and `train.log`."""

import contextlib
import datetime
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping

import rich.cells
import rich.console
import rich.progress
import rich.table

from summaries import mask_urls
from trainers.errors import ResumeWarning
from trainers.run.folder import RunFolder
from trainers.run.schedule import Pace
from trainers.sources.base import Source

_LINE_SECONDS = 10.0
_BAR_SECONDS = 0.2
_SLOW_SKIP_SECONDS = 3.0
_BAR_WIDTH = 16


def format_results(results: Mapping[str, float]) -> str:
    return "  ".join(f"{key} {value:.5g}" for key, value in results.items())


class Console:
    """Speaks on standard error, unless `quiet`, and keeps what it says in the folder's log.

    Attributes:
        doubt: The first reason that it has given why a resume may not be exact.
    """

    def __init__(self, quiet: bool, folder: RunFolder | None) -> None:
        self._quiet, self._log_folder = quiet, folder
        self._folder: RunFolder | None = None
        self._unwritten: list[str] = []
        self._warned: set[str] = set()
        self._bar: rich.progress.Progress | None = None
        self._said_step: int | None = None
        self._opened_at = self._line_at = self._bar_at = 0.0
        self._explained_skip = False
        self.doubt: str | None = None

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Only what is said inside goes to the log."""
        self._folder, self._said_step = self._log_folder, None
        self._opened_at = self._line_at = time.monotonic()
        try:
            yield
        except Exception as error:
            self._keep(f"{type(error).__name__}: {error}")
            raise
        finally:
            if self._bar:
                with _without_terminal():
                    self._bar.stop()
            self.write_log()
            self._folder = self._bar = None

    def say(self, message: str, *, wraps: bool = False) -> None:
        """With `wraps`, a terminal's lines break between words. That would spoil a path."""
        message = mask_urls(message)
        with _without_terminal():
            if self._bar:
                self._bar.console.print(message, markup=False, highlight=False, soft_wrap=not wraps)
            elif not self._quiet:
                print(message, file=sys.stderr, flush=True)
        self._keep(message)

    def say_resumed(self, step: int, source: Source) -> None:
        where = f", in epoch {source.epoch + 1}, after batch {source.taken}"
        if source.between_epochs:
            where = f", after epoch {source.epoch + 1}"
        self.say(f"Resumed at step {step}{'' if source.is_empty else where}.")
        self.write_log()

    def warn(self, message: str, category: type[Warning] = ResumeWarning) -> None:
        if category is ResumeWarning:
            self.doubt = self.doubt or message
        if message not in self._warned:
            self._keep(f"Warning: {message}")
            warnings.warn(mask_urls(message), category, stacklevel=2)
            self._warned.add(message)

    def write_log(self) -> None:
        """Brings `train.log` up to date. A log that cannot be written must not end a run."""
        if self._folder and self._unwritten:
            with contextlib.suppress(OSError):
                self._folder.append("train.log", "".join(self._unwritten).encode(errors="replace"))
                self._unwritten.clear()

    def say_results(
        self,
        step: int,
        epoch: int | None,
        train: Mapping[str, float],
        evaluation: Mapping[str, float],
    ) -> None:
        """Without an evaluation, it leaves out a step that has had its line."""
        if evaluation or step != self._said_step:
            self._said_step = step
            sides = {"train": train, "eval": evaluation}
            parts = [f"{side}: {format_results(each)}" for side, each in sides.items() if each]
            where = f"step {step} (epoch {epoch})" if epoch else f"step {step}"
            self.say("  ".join([where, *parts]), wraps=True)

    def show_steps(self, pace: Pace, results: Callable[[], Mapping[str, float]]) -> None:
        if (now := time.monotonic()) - self._bar_at < _BAR_SECONDS:
            return
        self._bar_at = now
        step = f"step {pace.step}/{pace.total}" if pace.total else f"step {pace.step}"
        rate = f"  {pace.rate:.{0 if pace.rate >= 100 else 2}f} steps/s" if pace.rate else ""
        rest = f"  {format_results(results())}".rstrip()
        if pace.seconds_left is not None:
            rest = f"  {datetime.timedelta(seconds=round(pace.seconds_left))} left{rest}"
        self._show(step + rate + rest, pace.step or 0, pace.total, short=step + rest)

    def show_skip(self, unit: str, done: int, total: int) -> None:
        """Shows the way back to the data position, once that turns out to take a while."""
        if time.monotonic() - self._opened_at < _SLOW_SKIP_SECONDS:
            return
        if not self._explained_skip:
            self._explained_skip = True
            self.say(
                f"Skipping {total} {unit} that were already trained on. With data as a function "
                "of the epoch, and short epochs, a resume replays one epoch at most."
            )
        self._show(f"skipped {done}/{total} {unit}", done, total)

    def _show(self, text: str, done: int, total: float | None, short: str = "") -> None:
        """A narrow terminal loses the bar first, and then gets the `short` text, which may wrap."""
        if self._bar is None and not self._quiet and sys.stderr.isatty():
            self._bar = _start_bar()
        if self._bar:
            task, room = self._bar.task_ids[0], self._bar.console.width - rich.cells.cell_len(text)
            shown = text if room >= 0 else short or text
            self._bar.columns = _columns(with_bar=room > _BAR_WIDTH)
            with _without_terminal():
                self._bar.update(task, description=shown, completed=done, total=total, refresh=True)
        if time.monotonic() - self._line_at >= _LINE_SECONDS:
            self._line_at = time.monotonic()
            (self._keep if self._bar else self.say)(text)

    def _keep(self, message: str) -> None:
        if self._folder:
            self._unwritten.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {mask_urls(message)}\n")
            if not self._folder.is_remote:
                self.write_log()


def _without_terminal() -> contextlib.AbstractContextManager:
    """A terminal that has hung up must not keep the run from saving."""
    return contextlib.suppress(OSError)


def _columns(*, with_bar: bool) -> tuple[rich.progress.ProgressColumn, ...]:
    bar = rich.progress.BarColumn(_BAR_WIDTH, table_column=rich.table.Column(width=_BAR_WIDTH))
    folding = rich.table.Column(overflow="fold", ratio=1)
    text = rich.progress.TextColumn("{task.description}", markup=False, table_column=folding)
    return (bar, text) if with_bar else (text,)


def _start_bar() -> rich.progress.Progress:
    bar = rich.progress.Progress(
        *_columns(with_bar=True),
        console=rich.console.Console(stderr=True),
        auto_refresh=False,
        transient=True,
        expand=True,
        redirect_stdout=sys.stdout.isatty(),
    )
    bar.add_task("", total=None)
    bar.start()
    bar.console.show_cursor()  # A killed run could not bring it back.
    return bar
