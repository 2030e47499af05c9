"""Runs one job at a time on a thread, and sees to it that no failure goes unnoticed."""

import concurrent.futures.thread  # noqa: F401 (see the last line)
import os
import sys
import threading
import traceback
from collections.abc import Callable


class Job:
    """A function that is running on a thread of its own."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work: Callable[[], None] | None = work
        self._error: BaseException | None = None
        # Thread.join can take a thread for finished once Ctrl-C has interrupted it.
        self._done = threading.Event()
        self._pid = os.getpid()
        _unsettled.add(self)
        threading.Thread(target=self._run, name="checkpoint").start()

    def join(self) -> None:
        """Waits for the job to end, well or badly."""
        if os.getpid() == self._pid:  # a fork has no thread to wait for
            self._done.wait()

    def result(self) -> None:
        """Waits for the job, and raises its error if nobody has had it yet."""
        self.join()
        _unsettled.discard(self)
        error, self._error = self._error, None
        if error and os.getpid() == self._pid:
            raise error

    def _run(self) -> None:
        assert self._work
        try:
            self._work()
            _unsettled.discard(self)
        except BaseException as error:
            self._error = error
            cause: BaseException | None = error
            while cause:  # the frames would keep a snapshot alive
                cause.__traceback__ = None
                cause = cause.__cause__ or cause.__context__
        finally:
            self._work = None
            self._done.set()


_unsettled: set[Job] = set()


class _FailingStatus:
    """Sets the exit status, which exit handlers cannot do without cutting the others short."""

    def __del__(self, leave: Callable[[int], None] = os._exit) -> None:
        leave(1)


def _finish_at_exit() -> None:
    for job in list(_unsettled):
        try:
            job.result()
        except Exception as error:
            traceback.print_exception(error)
            vars(sys)["_stepkeeper_status"] = _FailingStatus()  # sys is torn down last


# By the time `atexit` runs, thread pools refuse work, and a save needs them. These handlers run
# earlier, and in reverse order: ours before that of the pools, which was registered on import.
threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]
