"""How a job shows that it is alive, and hears that it should stop: through two small files.

A thread does both, since a step, an evaluation or the way back to the data may take any time.
"""

import contextlib
import dataclasses
import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from summaries import Folder, open_folder
from trainers.run.attempts import is_well_formed
from trainers.run.folder import RunFolder
from trainers.run.schedule import Pace

BEAT = "heartbeat.json"
STOP = "stop-request"

DISK_SECONDS, URL_SECONDS = 1.0, 10.0
"""The time between two beats."""

SILENT_SECONDS = 60.0
"""A job on another machine that has been silent for this long counts as killed."""


@dataclasses.dataclass(frozen=True)
class Beat:
    """Where an attempt was at some time, in seconds since the epoch."""

    attempt: str
    time: float
    step: int | None = None
    total_steps: int | None = None
    seconds_left: float | None = None


def read_beat(folder: RunFolder, attempt: str) -> Beat | None:
    with contextlib.suppress(RecursionError, TypeError, ValueError):
        beat = Beat(**json.loads(folder.read(BEAT) or b""))
        if beat.attempt == attempt and is_well_formed(beat):
            return beat
    return None


def request_stop(folder: RunFolder, attempt: str) -> None:
    """The request names an attempt, so one that a kill leaves behind stops no later start."""
    folder.write(STOP, attempt.encode())


def stop_is_requested(folder: RunFolder, attempt: str) -> bool:
    return folder.read(STOP) == attempt.encode()


@contextlib.contextmanager
def beating(
    folder: RunFolder | None, attempt: str, pace: Pace, on_stop: Callable[[], None]
) -> Iterator[None]:
    """Inside, the folder shows `pace`. A folder that cannot be reached must not end a run."""
    if folder is None:
        yield
        return
    files, ended = open_folder(folder.location), threading.Event()
    written: set[str] = set()

    def listen() -> None:
        with contextlib.suppress(OSError):
            if stop_is_requested(folder, attempt):
                written.add(STOP)
                on_stop()

    def keep_beating() -> None:
        while not ended.wait(URL_SECONDS if files.is_remote else DISK_SECONDS):
            listen()
            written.add(BEAT)
            _publish(files, Beat(attempt, time.time(), pace.step, pace.total, pace.seconds_left))

    with contextlib.suppress(OSError):
        files.tidy()
    thread = threading.Thread(target=keep_beating, name="stepkeeper-heartbeat", daemon=True)
    thread.start()
    try:
        yield
        listen()  # A request that came just now must still keep a script from its next stage.
    finally:
        ended.set()
        thread.join()
        with contextlib.suppress(OSError):
            for name in written:
                files.remove(name)


def _publish(files: Folder, beat: Beat) -> None:
    with contextlib.suppress(OSError):
        if files.is_remote or files.exists():  # A folder that was deleted stays so.
            files.publish(BEAT, [json.dumps(vars(beat)).encode()], durable=False)


def this_process() -> str:
    """Names this process so that `is_alive` can find it. Empty where there is no /proc."""
    machine = _machine()
    return machine and f"{machine} {os.getpid()} {_started(os.getpid())}"


def is_alive(process: str) -> bool | None:
    """None if that cannot be seen from here, as for a process on another machine."""
    match process.rsplit(" ", 2):
        case [machine, pid, started] if machine == _machine() and pid.isdecimal():
            return _started(int(pid)) == started
    return None


def _machine() -> str:
    """The same for processes that see each other. Other users' may be hidden."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
        return f"{boot}-{os.stat('/proc/self/ns/pid').st_ino}-{os.getuid()}"
    except OSError:
        return ""


def _started(pid: int) -> str | None:
    """When a living process began, which tells it from a later one with its number."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except OSError:
        return None
    return None if fields[0] in "ZX" else fields[19]
