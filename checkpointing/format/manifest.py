"""`manifest.json`: all that a checkpoint holds besides its tensors."""

import json
import re
import time
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import google_crc32c
import msgspec
import numpy as np

from checkpointing.errors import CheckpointError, DamagedError
from checkpointing.format import keys
from checkpointing.keep import mode_by_name

FORMAT = 3
NAME = "manifest.json"
BUNDLE = "state"
INDEX = f"{BUNDLE}.index"
MOST_BYTES = 256 << 20
DEEPEST = 500  # levels of JSON; a state within `encoding.DEEPEST` takes fewer

_NO_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


class _Details(msgspec.Struct):
    """What a file must hold beyond what the types of `Manifest` say."""

    class Ranking(msgspec.Struct):
        metric: str
        mode: Literal["min", "max"]

    step: Annotated[int, msgspec.Meta(ge=0)]
    time: Annotated[float, msgspec.Meta(ge=0, le=1e11)] = 0
    metrics: dict[str, float] = {}
    ranking: Ranking | None = None
    labels: dict[str, dict[int, tuple[str, str, str]]] = {}


@dataclass
class Manifest:
    """docs/checkpoint-format.md describes each field."""

    step: int
    time: float = field(default_factory=time.time)
    metrics: dict[str, float] = field(default_factory=dict)
    ranking: dict[str, str] | None = None
    files: dict[str, int] = field(default_factory=dict)
    index_checksum: str = ""
    aliases: dict[str, str] = field(default_factory=dict)
    classes: dict[str, str] = field(default_factory=dict)
    optimizers: dict[str, list[str | None]] = field(default_factory=dict)
    logs: list[str] = field(default_factory=list)
    objects: dict[str, Any] = field(default_factory=dict)
    roles: dict[str, str] = field(default_factory=dict)
    shared: dict[str, str] = field(default_factory=dict)
    replaced: list[str] = field(default_factory=list)
    labels: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    drops_gradients: bool | None = None
    format: int = field(default_factory=lambda: FORMAT)  # a copy keeps that of its original

    def to_bytes(self) -> bytes:
        """JSON with one field a line. The first is a checksum of the lines after it."""
        metrics = {name: repr(value) for name, value in self.metrics.items()}  # JSON has no NaN
        fields = {"format": self.format, **vars(self), "metrics": metrics}
        lines = [f' "{name}": {json.dumps(value)}' for name, value in fields.items()]
        body = (",\n".join(lines) + "}\n").encode()
        if len(data := _first_line(body) + b"\n" + body) > MOST_BYTES:
            largest = max(self.objects, key=lambda key: len(json.dumps(self.objects[key])))
            raise CheckpointError(
                f"Cannot save step {self.step}: what is no array in the state, such as text, takes "
                f"more than {MOST_BYTES >> 20} MiB. The largest part is {largest!r}.",
                "Keep that data in NumPy arrays, which have no limit.",
            )
        return data

    @classmethod
    def parse(cls, data: bytes, where: str) -> "Manifest":
        """Reads a manifest. `where` names its checkpoint in errors."""
        first, _, body = data.partition(b"\n")
        sound = first == _first_line(body)
        if _is_too_deep(data):
            raise DamagedError(f"{where} is damaged: {NAME} is nested over {DEEPEST} levels deep.")
        try:
            fields = json.loads(data)
            version = fields["format"]
        except (ValueError, TypeError, KeyError, RecursionError):
            raise DamagedError(f"{where} is damaged: {NAME} is cut or is no manifest.") from None
        # A later format may do without our first line. Where it stands, it vouches for the number.
        believable = sound or len(first) != len(_first_line(body))
        if believable and isinstance(version, int) and version > FORMAT:
            raise CheckpointError(
                f"{where} has format {version}, and this Stepkeeper reads up to format {FORMAT}.",
                "Upgrade Stepkeeper.",
            )
        if not sound:
            raise DamagedError(f"{where} is damaged: {NAME} does not match its checksum.")
        try:
            details = msgspec.convert(fields, _Details, strict=False)  # metrics are text
            manifest = msgspec.convert(fields | {"metrics": details.metrics}, cls)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise DamagedError(f"{where} is damaged: {NAME} has a wrong value ({error}).") from None
        for name in manifest.files:
            if not is_ours(name):
                raise CheckpointError(
                    f"{where} is refused: its manifest names {name!r}, which is outside the "
                    "checkpoint.",
                    "Stepkeeper did not write it; move it away.",
                )
        return manifest

    @property
    def meant_ranking(self) -> dict[str, str] | None:
        """`ranking`, with the mode that the name implies where "min" may be a mere default."""
        if self.ranking and self.format < 3 and mode_by_name(self.ranking["metric"]) == "max":
            return self.ranking | {"mode": "max"}
        return self.ranking

    def labels_at(self, key: str) -> dict[str, list[str]]:
        """The labels of the items in the list that has this key, by position."""
        return self.labels.get(keys.resolve(key, self.aliases), {})

    def data_files(self) -> dict[str, int]:
        """The size of each data file by its name, in the order of their numbers."""
        return {name: size for name, size in sorted(self.files.items()) if name != INDEX}

    def check_index(self, table: bytes, where: str) -> bytes:
        """Returns the index if it is the one that was saved. It in turn vouches for each tensor."""
        if checksum(table) != self.index_checksum:
            raise DamagedError(f"{where} is damaged: {INDEX} does not match its checksum.")
        return table


def is_ours(name: str) -> bool:
    """Whether a save makes files of this name in a checkpoint's folder, if only for a moment."""
    return name == NAME or bool(re.fullmatch(rf"{BUNDLE}\.(index|data-|shard-)[\w.-]*", name))


def checksum(data: bytes) -> str:
    return f"{google_crc32c.value(data):08x}"


def _is_too_deep(data: bytes) -> bool:
    """Counts the open brackets outside strings, without parsing."""
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NO_STRUCTURE)
    if len(marks) <= DEEPEST:
        return False
    depth = quotes = 0
    for start in range(0, len(marks), 1 << 20):
        piece = np.frombuffer(marks[start : start + (1 << 20)], np.uint8)
        counts = quotes + np.cumsum(piece == ord('"'))
        changes = np.isin(piece, list(b"[{")).astype(int) - np.isin(piece, list(b"]}"))
        depths = depth + np.cumsum(changes * (counts % 2 == 0))
        if depths.max() > DEEPEST:
            return True
        depth, quotes = depths[-1], counts[-1]
    return False


def _first_line(body: bytes) -> bytes:
    return f'{{"checksum": "{checksum(body)}",'.encode()
