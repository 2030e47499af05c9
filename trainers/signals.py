"""Holds a signal back until the run is saved, and then lets it take its course."""

import contextlib
import functools
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
_earlier: dict[int, Any] = {}  # The handlers that ours stand in for.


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
        self._may_abandon, self._abandons = may_abandon, False

    def adopt(self, number: int) -> None:
        """Treats a signal that a peer has got, if any, as this process's own."""
        self.received = number or self.received

    @contextlib.contextmanager
    def held_back(self) -> Iterator[None]:
        self.received = 0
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
        try:
            self._abandons = self._may_abandon
            if self._abandons and self.received:
                raise Abandoned
            yield
        finally:
            self._abandons = False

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
                stack.callback(_put_handlers_back)
                _release_forked_children()
            yield

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number == self.received == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = self.received or number
        if self._abandons:
            self._abandons = False
            raise Abandoned

    def _deliver(self) -> None:
        number, self.received = self.received, 0
        with contextlib.suppress(OSError):  # After SIGHUP, the terminal is gone.
            sys.stdout.flush()
        if threading.current_thread() is threading.main_thread():
            signal.raise_signal(number)
        # The earlier handler has returned, but the caller must not take the run for finished.
        raise SystemExit(128 + number)


def _put_handlers_back() -> None:
    while _earlier:
        signal.signal(*_earlier.popitem())


@functools.cache
def _release_forked_children() -> None:
    """A data loader's workers must die on SIGTERM, and their Ctrl-C is not a second one."""

    def release() -> None:
        if _earlier:
            _put_handlers_back()
            signal.set_wakeup_fd(-1)

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=release)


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
