"""Whether a start may go on from a checkpoint, given what has changed since that was saved."""

import shlex
from collections.abc import Iterable
from typing import Any

from trainers import draws
from trainers.errors import ChangedError
from trainers.run.attempts import AttemptLog, read_attempts
from trainers.run.checkpoints import Peers
from trainers.run.console import Console
from trainers.run.folder import RunFolder
from trainers.seeding import is_seeded
from trainers.watch.digests import digest

_SHOWN = 8
_SAME, _ALLOWED, _REFUSED = range(3)


class Admission:
    """Refuses changes, or announces and records them if they are allowed.

    They are allowed by the user's flag, by an earlier start that had the flag and the same changes,
    and in a fork that has not trained yet.

    Attributes:
        allowed: The changes that this start has been allowed.
    """

    def __init__(
        self, flag: bool, folder: RunFolder | None, peers: Peers, console: Console, log: AttemptLog
    ) -> None:
        self._flag, self._folder, self._peers = flag, folder, peers
        self._console, self._log = console, log
        self.begin(0, None)

    def begin(self, step: int, program: object) -> None:
        """Starts to judge a start from `step`. `program` tells it from others by its `repr`."""
        self._step, self._program = step, program
        self._entries: list[dict[str, Any]] = []
        self.allowed: list[str] = []

    @property
    def permits(self) -> bool:
        """Whether this start may differ from its checkpoint."""
        return self._flag or bool(self.allowed)

    def judge(self, changes: Iterable[str], *, alone: bool = False) -> None:
        """Raises `ChangedError` unless there are no changes, or they are allowed.

        Args:
            alone: Else the chief judges for all peers, and every peer must call this.
        """
        changes = list(dict.fromkeys(changes)) if alone or self._peers.is_chief else []
        key = digest(self._step, self._program, changes)
        verdict = _SAME if not changes else _ALLOWED if self._is_allowed(key) else _REFUSED
        if not alone:
            (verdict,) = self._peers.highest(verdict)
        changes = changes or ["the chief has found a change"]
        if verdict == _REFUSED:
            raise self._refusal(changes)
        if verdict == _ALLOWED:
            self.allowed += _abridged(changes)
            self._entries.append({"step": self._step, "changes": _abridged(changes), "key": key})
            self._console.say(f"Continuing with changes: {'; '.join(_abridged(changes))}.")

    def keep(self) -> None:
        """Records what was allowed, so that a restart needs no flag even before the next save."""
        if self._entries:
            self._log.note(allowed=self._entries)

    def _is_allowed(self, key: str) -> bool:
        if self._flag or not self._folder:
            return True
        origin = self._folder.origin()
        earlier = (entry for attempt in read_attempts(self._folder) for entry in attempt.allowed)
        return bool(origin and origin.step == self._step) or any(x["key"] == key for x in earlier)

    def _refusal(self, changes: list[str]) -> ChangedError:
        folder = str(self._folder)
        listed = "".join(f"\n  {change}" for change in _abridged(changes))
        remedy = (
            'To train anew, use another logdir; "runs/{id}" gives each version of a script its '
            "own. To go on from this run with the changes, do so in a fork (stepkeeper fork "
            f"{shlex.quote(folder)} NEW), or here with allow_changes=True (--allow-changes). "
            "Weights of other shapes need another logdir, and warm_start loads those that fit."
        )
        has_seed = is_seeded() or draws.numpy_is_seeded()
        is_suspect = not has_seed or any("data" in change for change in changes)
        if self._folder and is_suspect and draws.differ_from(self._folder):
            remedy += (
                "\nIf the script drew that from random or np.random without a seed, this line "
                "brings its draws back. Put it right after the import of trainers:\n"
                f"  import trainers; trainers.restore_draws({folder!r})"
            )
        problem = f"The run in {folder} has changed since step {self._step}:{listed}\n"
        return ChangedError(problem, remedy, changes)


def _abridged(changes: list[str]) -> list[str]:
    return changes[:_SHOWN] + [f"and {len(changes) - _SHOWN} more"] * (len(changes) > _SHOWN)
