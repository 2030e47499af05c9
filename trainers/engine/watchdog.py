"""Ends a parameter-server chief that would otherwise wait for ever.

Once a task has frozen, or the last worker has died, any TensorFlow call can block, the clean-up at
exit too. No exception can reach such a call, so all that is left is to end the process.
"""

import contextlib
import os
import socket
import sys
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_ANSWER_SECS = 10


class Watchdog:
    """Asks the tasks for a sign of life whenever `timeout` seconds pass without progress.

    While all of them answer, the work is just slow, and may take as long as it likes.

    Args:
        tasks: The "host:port" of each task, by its name.
    """

    def __init__(self, tasks: Mapping[str, str], timeout: float) -> None:
        if not timeout > 0:
            raise ValueError(f"peer_timeout is {timeout}; give a number of seconds above 0.")
        self._tasks = tasks
        self._timeout = min(timeout, threading.TIMEOUT_MAX)
        self._progress = threading.Event()

    def note_progress(self) -> None:
        self._progress.set()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        done = threading.Event()
        self._progress = progress = threading.Event()

        def watch() -> None:
            while not done.is_set():
                silent = [] if progress.wait(self._timeout) else self._silent_tasks()
                if silent and not progress.is_set():
                    self._give_up(silent)
                progress.clear()

        threading.Thread(target=watch, name="stepkeeper-watchdog", daemon=True).start()
        try:
            yield
        finally:
            done.set()
            progress.set()

    def _silent_tasks(self) -> list[str]:
        with ThreadPoolExecutor(len(self._tasks)) as pool:
            asked = {
                f"{name} at {address}": pool.submit(_answers, address)
                for name, address in self._tasks.items()
            }
        return [task for task, answer in asked.items() if not answer.result()]

    def _give_up(self, silent: list[str]) -> None:
        print(
            f"stepkeeper: No step has finished for {self._timeout:g} seconds, and there is no "
            f"answer from {', '.join(silent)}. Start the cluster again, and the run resumes "
            "from its latest checkpoint.",
            file=sys.stderr,
            flush=True,
        )
        os._exit(1)


def _answers(address: str) -> bool:
    """Waits for a reply, as the kernel accepts connections even for a frozen process."""
    host, _, port = address.rpartition(":")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), _ANSWER_SECS) as peer:
            peer.sendall(_HTTP2_GREETING)
            return bool(peer.recv(1))
    except OSError:
        return False
