"""Holds a signal back until the run is saved, and then lets it take its course.

Slurm, systemd and a terminal signal every process of a job, so the data's worker processes may die
of the same signal. The errors that their deaths cause must not keep the run from being saved.
"""

import contextlib
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
_earlier: dict[int, Any] = {}  # The handlers that ours stand in for.
_holders: list["Signals"] = []  # The one whose handlers are installed, if any.

STOP_REQUEST = 1000
"""Stands in for a signal when `stepkeeper stop` asks. No handler of the program's is called."""

_GRACE_SECONDS = 1
"""How long after its workers a process may get its own signal."""


class Abandoned(BaseException):
    """Cuts short work that can be done again after the restart."""


class Signals:
    """Takes over the signals that ask a job to end, for one call of `train`.

    Off the main thread, where Python allows no handlers, it does nothing. A signal that is ignored,
    as SIGHUP is under `nohup`, stays so.

    Args:
        may_abandon: False where cutting work short would leave other processes waiting.

    Attributes:
        received: The first signal that came, or 0.
    """

    def __init__(self, may_abandon: bool) -> None:
        self.received = 0
        self.may_abandon = may_abandon
        self._abandons = self._has_workers = self._had_ctrl_c = False
        self._child_handler: Any = None

    def adopt(self, number: int) -> None:
        """Treats a signal that a peer has got, if any, as this process's own."""
        self.received = number or self.received

    def request_stop(self) -> None:
        """Has the run end as on a signal. Any thread may call this."""
        self.received = self.received or STOP_REQUEST

    @contextlib.contextmanager
    def held_back(self) -> Iterator[None]:
        self.received, self._had_ctrl_c = 0, False
        try:
            with self._handling():
                yield
        except Exception:
            if not self.received:
                raise
            # A caller that catches the error, as a sweep does, must not outlive the signal.
            traceback.print_exc()
        if self.received:
            self._deliver()

    @contextlib.contextmanager
    def abandoning(self) -> Iterator[None]:
        """A signal raises `Abandoned` in the code inside."""
        if self.may_abandon and self.received:
            raise Abandoned
        with self.losing_workers(interrupt=True) if self.may_abandon else contextlib.nullcontext():
            yield

    @contextlib.contextmanager
    def losing_workers(self, *, interrupt: bool) -> Iterator[None]:
        """Raises `Abandoned` for an error that may be that of a worker which a signal has ended.

        Args:
            interrupt: Raise it as soon as a signal comes, as a loader may wait for a dead worker
                for ever.
        """
        before = self._abandons
        try:
            self._abandons = before or interrupt
            yield
        except Exception:
            if not self._is_ending_workers():
                raise
            raise Abandoned from None
        finally:
            self._abandons = before

    def notice_workers(self) -> None:
        """To be called when the data may have started processes.

        PyTorch raises from a handler of SIGCHLD when a worker dies, and so at any line of a save.
        """
        if not (self in _holders and hasattr(signal, "SIGCHLD")):
            return
        self._has_workers |= bool(multiprocessing.active_children())
        theirs = signal.getsignal(signal.SIGCHLD)
        if callable(theirs) and theirs is not self._child_handler:

            def handle(number: int, frame: FrameType | None) -> None:
                try:
                    theirs(number, frame)
                except RuntimeError:
                    self._has_workers = True
                    if not self._is_ending_workers():
                        raise

            _earlier[signal.SIGCHLD], self._child_handler = theirs, handle
            signal.signal(signal.SIGCHLD, handle)

    def _is_ending_workers(self) -> bool:
        """Whether there are workers and a signal, which may be on its way yet."""
        deadline = time.monotonic() + _GRACE_SECONDS
        while self._has_workers and not self.received and time.monotonic() < deadline:
            time.sleep(0.01)
        return self._has_workers and bool(self.received)

    @contextlib.contextmanager
    def _handling(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread() and not _earlier:
                if signal.getsignal(signal.SIGINT) is signal.default_int_handler and _is_script():
                    stack.enter_context(_exit_on_second_ctrl_c())
                for number in _SIGNALS:
                    # None is a handler from outside Python, which could not be put back.
                    if signal.getsignal(number) not in (signal.SIG_IGN, None):
                        _earlier[number] = signal.signal(number, self._handle)
                _holders.append(self)
                stack.callback(_put_handlers_back)
                self.notice_workers()
            yield

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number == self.received == signal.SIGINT and self._had_ctrl_c:  # Else it was a peer's.
            raise KeyboardInterrupt
        self._had_ctrl_c |= number == signal.SIGINT
        if self.received in (0, STOP_REQUEST):
            self.received = number
        self.notice_workers()
        if self._abandons:
            self._abandons = False
            raise Abandoned

    def _deliver(self) -> None:
        number, self.received = self.received, 0
        with contextlib.suppress(OSError):  # After SIGHUP, the terminal is gone.
            sys.stdout.flush()
        if number == STOP_REQUEST:
            raise SystemExit(128 + signal.SIGTERM)
        if threading.current_thread() is threading.main_thread():
            # A process that dies of a signal does not end its daemons, as one that exits does.
            dies = signal.getsignal(number) is signal.SIG_DFL
            for child in multiprocessing.active_children():
                if dies and child.daemon:
                    child.kill()
            signal.raise_signal(number)
        # The earlier handler has returned, but the caller must not take the run for finished.
        raise SystemExit(128 + number)


def describe(received: int) -> str:
    """What has ended a run, as the end of a sentence."""
    return "on request" if received == STOP_REQUEST else f"on {signal.Signals(received).name}"


def current() -> Signals:
    """The one that holds signals back for this thread, or else one that gets none."""
    is_held = _holders and threading.current_thread() is threading.main_thread()
    return _holders[0] if is_held else Signals(may_abandon=False)


def _put_handlers_back() -> None:
    _holders.clear()
    while _earlier:
        signal.signal(*_earlier.popitem())


def _release_forked_child() -> None:
    """A data loader's workers must die on SIGTERM, and their Ctrl-C is not a second one."""
    if _earlier:
        _put_handlers_back()
        signal.set_wakeup_fd(-1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_forked_child)


def _is_script() -> bool:
    return not (hasattr(sys, "ps1") or sys.flags.interactive or "IPython" in sys.modules)


@contextlib.contextmanager
def _exit_on_second_ctrl_c() -> Iterator[None]:
    """Counts Ctrl-Cs on a thread, as Python runs no handler while TensorFlow is in a step."""
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    earlier = signal.set_wakeup_fd(sender.fileno())

    def watch() -> None:
        count = 0
        while number := receiver.recv(1).strip(b"\0"):
            if earlier != -1:
                with contextlib.suppress(OSError):
                    os.write(earlier, number)
            count += number[0] == signal.SIGINT
            if count == 2:
                os._exit(128 + signal.SIGINT)

    watcher = threading.Thread(target=watch, name="stepkeeper-signals", daemon=True)
    watcher.start()
    with receiver, sender:
        try:
            yield
        finally:
            signal.set_wakeup_fd(earlier)
            sender.send(b"\0")
            watcher.join()
