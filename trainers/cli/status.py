"""`stepkeeper status`: one line for each run, with what is happening to it now."""

import posixpath
import shutil
import sys
from dataclasses import dataclass

from summaries import open_folder
from trainers.cli.experiments import Root, root_name
from trainers.cli.flags import parse
from trainers.cli.terminal import one_line, print_table
from trainers.folders.status import Status, duration, find_runs

_LEAST_DETAIL = 24


@dataclass(frozen=True)
class Flags:
    """Says of each run whether it is running, finished, stopped, failed or killed."""

    root: Root
    """A folder or URL with runs at any depth."""


def main(args: list[str]) -> None:
    root = parse(Flags, args, "status").root
    rows = [["run", "status", "step", "host", "detail"]]
    for name in find_runs(root):
        if status := Status.read(root if name == "." else posixpath.join(root, name)):
            title = root_name(root) if name == "." else name
            rows.append([title, status.state, _step(status), status.host, _detail(status)])
    if len(rows) == 1:
        if not open_folder(root).exists():
            raise ValueError(f"There is no folder {root}; give the one that holds your runs.")
        raise ValueError(
            f"Nothing has trained under {root}; give the logdir of fit, a Run or a Trainer, or a "
            "folder above it."
        )
    if sys.stdout.isatty():
        _shorten_details(rows, shutil.get_terminal_size().columns)
    print_table(rows)


def _step(status: Status) -> str:
    if status.total_steps:
        return f"{status.step}/{status.total_steps}"
    if status.target.startswith("steps=") and status.target != "steps=0":
        return f"{status.step}/{status.target.removeprefix('steps=')}"
    return f"{status.step} ({status.target})" if "epochs" in status.target else str(status.step)


def _detail(status: Status) -> str:
    if status.reason or status.seconds_left is None:
        return status.reason.partition("\n")[0]
    return f"{duration(status.seconds_left)} left"


def _shorten_details(rows: list[list[str]], width: int) -> None:
    """Keeps each run on one line. `show` has the whole of a reason."""
    used = sum(2 + max(len(one_line(row[index])) for row in rows) for index in range(4))
    room = max(width - used, _LEAST_DETAIL)
    for row in rows:
        text = one_line(row[-1])
        row[-1] = text if len(text) <= room else f"{text[: room - 3]}..."
