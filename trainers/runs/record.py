"""Reads what a Trainer has recorded about its run in a checkpoint."""

from typing import Any

from checkpointing import Checkpoint, CheckpointError

RECORD = "trainer/ledger"
WRITERS = {"train": "trainer/writer", "eval": "trainer/eval_writer"}
"""The key of the writer of each folder of a run."""


def read_record(checkpoint: Checkpoint) -> dict[str, Any]:
    """The record, which has the run's "settings" and its "environment"."""
    try:
        return checkpoint.state_dict(RECORD)
    except KeyError:
        raise CheckpointError(
            f"{checkpoint} was not saved by a Trainer, so there is no run to go with it. "
            "In Python, warm_start loads its weights, and a manager's rollback goes back to it."
        ) from None


def read_config(checkpoint: Checkpoint) -> dict[str, Any]:
    return read_record(checkpoint)["settings"].get("config", {})
