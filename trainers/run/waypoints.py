"""Tells weights that a run has had from any others, since a script may load its own save."""

import contextlib
import time

from trainers.run.folder import RunFolder

NAME = "train/weights.log"
_UPLOAD_SECONDS = 10.0


class Waypoints:
    """The `measure` of one weight, at each moment at which the user's code may have saved it."""

    def __init__(self, folder: RunFolder | None) -> None:
        self._folder = folder
        self._latest, self._unwritten, self._written_at = "", "", 0.0

    def add(self, key: str, measure: float) -> None:
        if self._folder and (line := _line(key, measure)) != self._latest:
            self._latest, self._unwritten = line, f"{self._unwritten}\n{line}"
            if not self._folder.is_remote or time.monotonic() - self._written_at > _UPLOAD_SECONDS:
                self.flush()

    def flush(self) -> None:
        if self._folder and self._unwritten:
            with contextlib.suppress(OSError):
                self._folder.append(NAME, self._unwritten.encode())
            self._unwritten, self._written_at = "", time.monotonic()

    def has_any(self, measures: dict[str, float]) -> bool:
        content = self._folder.read(NAME) if self._folder else None
        lines = {*(content or b"").decode(errors="replace").splitlines()}
        return any(_line(key, measure) in lines for key, measure in measures.items())


def _line(key: str, measure: float) -> str:
    return f"{key} {measure:.11g}"
