"""`stepkeeper stop`: asks a job, through its folder, to save and exit."""

import time
from dataclasses import dataclass

from trainers.cli.experiments import Run
from trainers.cli.flags import parse
from trainers.folders.status import Status
from trainers.run import heartbeat
from trainers.run.folder import RunFolder


@dataclass(frozen=True)
class Flags:
    """Makes the job that trains a run save and exit. Starting it again resumes the run."""

    run: Run
    """The folder or URL of a run."""
    wait: bool = False
    """Return only when the job has ended."""


def main(args: list[str]) -> int:
    flags = parse(Flags, args, "stop")
    location, folder = flags.run, RunFolder(flags.run)
    if (status := Status.read(location)) is None:
        raise ValueError(
            f"{location} holds no run; `stepkeeper status {location}` lists those below."
        )
    if status.state != "running":
        print(f"{location} is not running: its status is {status.state}, at step {status.step}.")
        return 0
    heartbeat.request_stop(folder, attempt := status.attempt)
    print(f"Asked the job on {status.host} to save and exit.", flush=True)
    if not flags.wait:
        return 0
    while status.attempt == attempt:
        time.sleep(2 if folder.is_remote else 0.2)
        if (status := Status.read(location)) is None:
            raise ValueError(f"{location} was removed before its job had ended.")
    print(f"Its status is now {status.state}, at step {status.step}.")
    return int(status.state in ("failed", "killed"))
