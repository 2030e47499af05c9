"""What a checkpoint knows of its run, and how the records of earlier formats are read."""

import dataclasses
import re
import zlib
from typing import Any, Self

import msgspec

from checkpointing import Checkpoint, CheckpointError, DamagedError
from summaries.internal import mask_secrets
from trainers.run.identity import Identity
from trainers.run.progress import Phase, Progress
from trainers.run.stages import Edit, History
from trainers.sources.base import Position

OWN = "trainer"
"""The name under which a run's own state is saved beside the user's."""

KEY = f"{OWN}/ledger"
"""The record's key in a checkpoint."""

WRITERS = {"train": f"{OWN}/writer", "eval": f"{OWN}/eval_writer"}
"""The key of the writer of each folder of a run."""

STEP = "train_step"
"""The name under which `outside` has the values that the step can reach."""

FORMAT = 3


@dataclasses.dataclass(frozen=True)
class Rank:
    """What one further process of a loop of the user's own has for itself.

    Attributes:
        data: In place of the record's.
        own: Entries that replace those of the record's.
        objects: By key, the parts of the state that differ from the checkpoint's.
    """

    data: dict[str, Any]
    own: dict[str, Any]
    objects: dict[str, dict[str, Any]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Record:
    """All that a checkpoint holds besides the state.

    Attributes:
        progress: The step, and the results so far.
        data: The position in the data, as its `Source` gave it.
        settings: The config, the mode and the seed.
        environment: The versions and the hardware. None stands for a value that is not known.
        target: That of the call that saved it.
        edits: The changes that the script has made to the run, oldest first.
        hyperparameters: Their values, and those that the script has given them. None in format 1.
        optimizers: The class of each optimizer, by key.
        copies: The values of variables that differ between the workers of a cluster, by key.
        identity: What the run computes. None in formats 1 and 2.
        outside: What the user's code has changed outside the state, as `Outside` gave it.
        inexact: The first step from which the run may differ from an unbroken one, and why.
        fit: What `fit` adds, or None if the run is not one of `fit`.
        own: What a loop of the user's own adds, or None if the run has none.
        ranks: Those after rank 0, in order. All other fields are rank 0's.
    """

    progress: Progress
    data: dict[str, Any]
    settings: dict[str, Any]
    environment: dict[str, Any]
    target: str | None
    edits: list[Edit]
    hyperparameters: History | None = None
    optimizers: dict[str, str] = dataclasses.field(default_factory=dict)
    copies: dict[str, Any] = dataclasses.field(default_factory=dict)
    identity: Identity | None = None
    outside: dict[str, Any] = dataclasses.field(default_factory=dict)
    inexact: tuple[int, str] | None = None
    fit: dict[str, Any] | None = None
    own: dict[str, Any] | None = None
    ranks: list[Rank] = dataclasses.field(default_factory=list)

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        try:
            saved = checkpoint.state_dict(KEY)
        except KeyError:
            raise CheckpointError(
                f"{checkpoint} was not saved by a Trainer, so there is no run to go with it.",
                "In Python, warm_start loads its weights, and a manager's rollback restores it.",
            ) from None
        try:
            return cls._checked(upgrade(saved))
        except (
            AttributeError,
            LookupError,
            RecursionError,
            TypeError,
            ValueError,
            zlib.error,
        ) as error:
            raise DamagedError(
                f"{checkpoint} is damaged: its record of the run has a wrong value ({error}).",
                "Go on from an earlier checkpoint, with `stepkeeper rewind`.",
            ) from error

    @classmethod
    def _checked(cls, fields: dict[str, Any]) -> Self:
        """Raises unless the fields have their declared types."""
        packed = fields.pop("identity", None)
        progress = msgspec.to_builtins(fields["progress"], enc_hook=_as_python)
        record = msgspec.convert(fields | {"progress": progress}, cls)
        msgspec.convert(msgspec.to_builtins(record.position, enc_hook=_as_python), Position)
        msgspec.convert(record.config, dict[str, Any])
        if packed is None:
            return record
        return dataclasses.replace(record, identity=Identity.unpack(packed))

    @property
    def position(self) -> Position:
        return Position(**self.data["position"])

    @property
    def config(self) -> dict[str, Any]:
        return self.settings.get("config", {})

    def of_rank(self, rank: int) -> Rank:
        """All that a rank goes on from. One that the run did not have gets the last one's."""
        last = [Rank(self.data, {}, {}), *self.ranks][min(rank, len(self.ranks))]
        return dataclasses.replace(last, own=(self.own or {}) | last.own)

    def as_plain(self) -> dict[str, Any]:
        progress = vars(self.progress) | {"phase": int(self.progress.phase)}
        edits = [vars(edit) for edit in self.edits]
        plain = {
            "progress": progress,
            "edits": edits,
            "ranks": [vars(rank) for rank in self.ranks],
            "identity": self.identity and self.identity.packed,
        }
        return {"format": FORMAT, **vars(self), **plain}


def _as_python(number: Any) -> Any:
    """A result or a count may be one of NumPy's numbers, which msgspec takes for no number."""
    return number.item()


def upgrade(saved: dict[str, Any]) -> dict[str, Any]:
    """A record of any format, with the fields of the current one."""
    if "format" in saved:
        return dict(saved)
    # Formats 1 and 2 were one flat dict, to which format 2 added keys.
    saved = without_secrets(saved)
    step, fit = saved["step"], saved.get("fit")
    progress = {
        "step": step,
        "phase": Phase((saved["reported"] == step) + (saved["concluded"] == step)),
        "evaluations": saved["evaluations"],
        "eval": saved["eval"],
        "stopped_by": saved.get("stopped_by", "A hook") if saved["stopped"] else None,
        "reopened": saved.get("reopened", {}),
        "latest": dict(saved["train"]) if fit else {},
        "totals": {key: tuple(pair) for key, pair in saved["totals"].items()},
        "logged": saved["train"],
    }
    constants = (fit or {}).get("constants", {})
    if fit and fit["validation"]:
        fit = fit | {"validation": _upgrade_position(fit["validation"])}
    return {
        "format": FORMAT,
        "progress": progress,
        "data": _upgrade_position(saved),
        "settings": saved["settings"],
        "environment": {"stepkeeper": None, "op determinism": None} | saved["environment"],
        "target": saved.get("target"),
        "edits": saved["edits"],
        "hyperparameters": saved.get("hyperparameters"),
        "optimizers": saved.get("optimizers", {}),
        "copies": saved.get("copies", {}),
        "outside": {STEP: {"values": {label: {"atom": x} for label, x in constants.items()}}},
        "fit": fit and {name: value for name, value in fit.items() if name != "constants"},
    }


def without_secrets(saved: dict[str, Any]) -> dict[str, Any]:
    """A stored record, in its own format, with the secrets masked that formats 1 and 2 kept."""
    if "format" in saved:
        return saved
    # An edit quoted the settings that changed: config.api_key was "a" and is now "b"; ...
    values = re.compile(r"(config\..+?) was .*?(?=; config\.|$)")
    edits = [e | {"other": values.sub(r"\1 changed", e["other"])} for e in saved.get("edits", [])]
    return saved | {"settings": mask_secrets(saved["settings"]), "edits": edits}


def _upgrade_position(saved: dict[str, Any]) -> dict[str, Any]:
    position = saved["position"]
    if "source" not in saved:  # Format 1 had one kind of source.
        notes = {"kind": "batches", "first": position["first"], "next": position["next"]}
        notes["format_1"] = saved.get("start_values", [])
        ended = position["next"] is None
        position = {"epoch": position["epoch"], "taken": position["taken"], "ended": ended}
        return {"position": position, "source": notes}
    data = {"position": position, "source": saved["source"]}
    if "keras_epoch" not in saved:
        return data
    epoch = dict(zip(("epoch", "taken", "ended"), saved["keras_epoch"], strict=True))
    return {"position": epoch, "source": {"kind": "Keras's epochs", "passes": data}}
