"""What is happening to a run now, as far as its folder shows."""

import dataclasses
import posixpath
import time
from typing import Literal, Self

from summaries import open_folder
from trainers.folders.history import History
from trainers.run import attempts, heartbeat
from trainers.run.attempts import Attempt
from trainers.run.folder import ORIGIN, RunFolder
from trainers.run.progress import Phase

State = Literal["running", "finished", "stopped", "failed", "killed"]


@dataclasses.dataclass(frozen=True)
class Status:
    """A run's state, step and target.

    Attributes:
        total_steps: The step at which it will end, if that is known.
        target: As the script gave it, such as "epochs=10".
        reason: Why it has ended, or what it is doing other than steps.
        attempt: The id of the attempt that is running.
    """

    state: State
    step: int
    total_steps: int | None = None
    target: str = ""
    seconds_left: float | None = None
    reason: str = ""
    host: str = ""
    attempt: str = ""

    @classmethod
    def read(cls, location: str, history: History | None = None) -> Self | None:
        """None for a folder in which nothing has trained. It takes no lock."""
        history = history or History.read(location)
        record, last = history.record, _deciding(history.attempts)
        saved = record.progress.step if record else 0
        if last is None:  # A fork that has not begun, or a run of a release without attempts.
            if record is None:
                return None
            if history.origin and history.origin.step == saved:
                return cls("stopped", saved, reason="forked, and not trained since")
            is_over = record.progress.phase == Phase.CONCLUDED
            return cls("finished" if is_over else "stopped", saved, target=record.target or "")
        known = cls("failed", saved, last.total_steps, last.target, host=last.host)
        if last.outcome is None:
            return known._of_open_attempt(RunFolder(location), last)
        step = saved if last.first_step is None else last.last_step or 0
        if last.outcome not in ("finished", "stopped"):
            return dataclasses.replace(known, step=step, reason=last.reason)
        if last.outcome == "finished" and record and saved < step:
            return dataclasses.replace(known, state="stopped", reason=f"rewound from step {step}")
        state: State = "finished" if last.outcome == "finished" else "stopped"
        return dataclasses.replace(known, state=state, step=saved or step, reason=last.reason)

    def _of_open_attempt(self, folder: RunFolder, attempt: Attempt) -> Self:
        beat = heartbeat.read_beat(folder, attempt.id)
        beat = beat or heartbeat.Beat(attempt.id, attempt.started)
        step = max(self.step, beat.step or 0)
        known = dataclasses.replace(self, step=step, total_steps=beat.total_steps)
        silence, is_alive = time.time() - beat.time, heartbeat.is_alive(attempt.process)
        if is_alive or (is_alive is None and silence < heartbeat.SILENT_SECONDS):
            reason = "starting" if beat.step is None else ""
            reason = "stopping" if heartbeat.stop_is_requested(folder, attempt.id) else reason
            return dataclasses.replace(
                known,
                state="running",
                seconds_left=beat.seconds_left,
                reason=reason,
                attempt=attempt.id,
            )
        if any(x.id == attempt.id and x.outcome for x in attempts.read_attempts(folder)):
            return self.read(folder.location) or self  # It has ended while this was reading.
        saved = f"saved at step {self.step}" if self.step else "nothing saved"
        reason = f"silent for {duration(silence)}, {saved}"
        return dataclasses.replace(known, state="killed", reason=reason)


def _deciding(every: list[Attempt]) -> Attempt | None:
    """The last attempt. A finished run stays so, though, when an edited script is refused."""
    admitted = [attempt for attempt in every if attempt.outcome != "refused"]
    if admitted and admitted[-1].outcome == "finished":
        return admitted[-1]
    return every[-1] if every else None


def find_runs(root: str) -> list[str]:
    """The folders at any depth in which something has trained. `root` itself is "."."""
    marks = (attempts.NAME, ORIGIN, "train.log")
    paths = map(posixpath.split, open_folder(root).walk())
    return sorted({parent or "." for parent, name in paths if name in marks})


def duration(seconds: float) -> str:
    """In its two largest units, as in 3h50m."""
    minutes, seconds = divmod(max(round(seconds), 0), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days or hours:
        return f"{days}d{hours:02}h" if days else f"{hours}h{minutes:02}m"
    return f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"
