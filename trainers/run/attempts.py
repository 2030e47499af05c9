"""The history of a run: when, where and with what each attempt ran, and how it ended.

`attempts.jsonl` has a JSON object on each line. Lines with the same "id" add up to one attempt.
It holds no source text and no environment, and secrets are masked.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import platform
import shlex
import shutil
import socket
import subprocess
import sys
import time
import types
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from summaries import mask_urls
from summaries.internal import mask_secrets
from trainers.run.folder import RunFolder
from trainers.watch.description import is_authored

NAME = "attempts.jsonl"
_MOST_SOURCES = 50


@dataclasses.dataclass
class Attempt:
    """One call that trained a run, or would have.

    Attributes:
        started, ended: Seconds since the epoch. An attempt that was killed has no end.
        process: By this, the same machine can tell whether the attempt is alive.
        commit: That of the git repository which holds the script, if there is one.
        dirty: Its tracked files differed from that commit.
        sources: A digest of each of the user's source files that was imported.
        total_steps: The step at which the target is reached, if that was known.
        outcome: "finished", "stopped", "refused" or "failed".
        reason: Why it was stopped, or the error.
        allowed: The changes that it was allowed, each with the step and a key.
    """

    id: str
    started: float = 0
    host: str = ""
    process: str = ""
    command: str = ""
    commit: str | None = None
    dirty: bool = False
    sources: dict[str, str] = dataclasses.field(default_factory=dict)
    versions: dict[str, Any] = dataclasses.field(default_factory=dict)
    target: str = ""
    first_step: int | None = None
    last_step: int | None = None
    total_steps: int | None = None
    ended: float | None = None
    outcome: str | None = None
    reason: str = ""
    allowed: list[dict[str, Any]] = dataclasses.field(default_factory=list)


def read_attempts(folder: RunFolder) -> list[Attempt]:
    """Oldest first. A line that a kill has cut is left out."""
    attempts: dict[str, Attempt] = {}
    for line in (folder.read(NAME) or b"").splitlines():
        with contextlib.suppress(KeyError, RecursionError, TypeError, ValueError):
            fields = json.loads(line)
            attempt = attempts.get(fields["id"]) or Attempt(fields["id"])
            if is_well_formed(attempt := dataclasses.replace(attempt, **fields)):
                attempts[attempt.id] = attempt
    return list(attempts.values())


def is_well_formed(record: Any) -> bool:
    """Whether a dataclass that was read from a file has the types that it declares."""
    for field in dataclasses.fields(record):
        value, kind = getattr(record, field.name), field.type
        kinds: Any = kind.__origin__ if isinstance(kind, types.GenericAlias) else kind
        if isinstance(value, int | float) and not abs(value) < 2**63:
            return False
        if not (isinstance(value, kinds) or (type(value) is int and isinstance(0.0, kinds))):
            return False
    return True


class AttemptLog:
    """Records the attempt under way, if this process writes the folder."""

    def __init__(self, folder: RunFolder | None) -> None:
        self._folder, self.id = folder, ""

    def begin(self, target: str, versions: dict[str, Any], process: str) -> None:
        self.id = uuid.uuid4().hex[:12]
        versions = versions | {"python": platform.python_version()}
        if self._folder:
            commit, dirty = _git_state(_script().parent)
            about = {"host": socket.gethostname(), "command": _command(), "sources": _sources()}
            self.note(
                started=time.time(),
                process=process,
                target=target,
                versions=versions,
                commit=commit,
                dirty=dirty,
                **about,
            )

    def end(self, outcome: str, reason: str, step: int, total_steps: int | None) -> None:
        steps = {"last_step": step, "total_steps": total_steps}
        self.note(ended=time.time(), outcome=outcome, reason=mask_urls(reason), **steps)

    def note(self, **fields: Any) -> None:
        """A history that cannot be written must not end a run."""
        if self._folder and self.id:
            line = json.dumps({"id": self.id, **fields})
            with contextlib.suppress(OSError):
                self._folder.append(NAME, f"\n{line}".encode())


def _script() -> Path:
    """The script's file, or a file in the working folder for a notebook or an installed command."""
    path = Path(getattr(sys.modules["__main__"], "__file__", None) or "notebook").absolute()
    return Path("command").absolute() if path.is_relative_to(sys.prefix) else path


def _command() -> str:
    """The code after `python -c` is source text, so it is left out."""
    program = ["python", "-c", "..."] if sys.argv[:1] == ["-c"] else [os.path.basename(sys.argv[0])]
    return shlex.join([*program, *_masked(sys.argv[1:])])


def _masked(arguments: list[str]) -> Iterator[str]:
    """Takes `--api-key VALUE`, `--api-key=VALUE` and `api_key=VALUE` alike."""
    for before, argument in zip(["", *arguments], arguments, strict=False):
        name, equals, value = argument.partition("=")
        if equals and "://" not in name:
            argument = f"{name}={mask_secrets(value, name.lstrip('-'))}"
        is_value = before.startswith("-") and "=" not in before and not argument.startswith("--")
        yield mask_secrets(argument, before.lstrip("-") if is_value else "")


@functools.cache
def _git_state(folder: Path) -> tuple[str | None, bool]:
    git = shutil.which("git")
    if not git or not any((each / ".git").exists() for each in (folder, *folder.parents)):
        return None, False
    command = [git, "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None, False
    lines = done.stdout.decode(errors="replace").splitlines()
    return lines[0].split()[-1], any(not line.startswith("#") for line in lines)


def _sources() -> dict[str, str]:
    """The user's modules in and below the script's folder."""
    script = _script()
    root, installed = f"{script.parent}{os.sep}", sys.prefix + os.sep
    files = {name: getattr(x, "__dict__", {}).get("__file__") for name, x in [*sys.modules.items()]}
    below = {name: x for name, x in files.items() if str(x).startswith(root)}
    own = {
        str(x)
        for name, x in below.items()
        if not str(x).startswith(installed) and is_authored(name)
    }
    paths = sorted(filter(os.path.isfile, own), key=lambda path: (path != str(script), path))
    return {path.removeprefix(root): _file_digest(path) for path in paths[:_MOST_SOURCES]}


def _file_digest(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:12]
