"""Feeds the parsers seeded mutations of sound files. Checksums are made to fit, so none hides one.

A trial passes if the file is read, or is refused with an error of ours that says where it lies.
"""

import argparse
import collections
import gzip
import json
import random
import shutil
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.unknown_fields import UnknownFieldSet
from tensorboard.compat.proto.event_pb2 import Event

import checkpointing
import summaries
from checkpointing import Checkpoint, CheckpointError, CheckpointManager
from checkpointing.format.manifest import checksum
from summaries import events, records
from trainers.datasets import table
from trainers.run.folder import RunFolder
from trainers.run.record import KEY, Record

TESTS = Path(__file__).parents[2] / "tests"
RUNS = sorted([*TESTS.glob("stored/format-*"), *TESTS.glob("stored/fit-*")])
ODD_VALUES = [None, True, -1, 0, 2**70, 1e308, "", "x", "\ud800", [], [[]], [1], {}, {"a": 1}]
ODD_VALUES += [{"$array": "x"}, {"$typed": [], "kind": "x"}, {"$groups": []}, {"$tuple": 1}]
ODD_BYTES = [b"\0", b"\xff" * 9, b"\x7f", b'"', b",", b"\n", b"\r", b"#", b"-", b" ", b"1e999"]


def mutate_json(value: Any, rng: random.Random) -> Any:
    """A copy in which one value, at any depth, is replaced or left out."""
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.1:
        return rng.choice(ODD_VALUES)
    value = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = mutate_json(value[key], rng)
    return value


def mutate_bytes(data: bytes, rng: random.Random) -> bytes:
    at = rng.randrange(len(data))
    new = rng.choice(
        [rng.randbytes(1), rng.choice(ODD_BYTES), data[rng.randrange(len(data)) :][:8]]
    )
    return data[:at] + new + data[at + rng.choice([0, len(new), len(new), len(new), 20]) :]


def rewrite_manifest(path: Path, change: Callable[[dict], Any]) -> None:
    """Changes a manifest's fields, and gives it the checksum that fits them."""
    fields = json.loads(path.read_bytes())
    del fields["checksum"]
    body = json.dumps(change(fields))[1:].encode()
    path.write_bytes(f'{{"checksum": "{checksum(body)}",\n'.encode() + body)


def _one_checkpoint(folder: Path, rng: random.Random, runs: list[Path]) -> Path:
    step = rng.choice(sorted(rng.choice(runs).glob("**/step-*")))
    return shutil.copytree(step, folder / step.name)


def _read_checkpoint(folder: Path) -> None:
    checkpointing.list_checkpoints(folder)
    checkpoint = Checkpoint.open(folder)
    checkpoint.verify()
    checkpointing.export(folder, folder / "weights.npz")
    Record.read(checkpoint)


def manifest(folder: Path, rng: random.Random) -> None:
    path = _one_checkpoint(folder, rng, RUNS) / "manifest.json"
    rewrite_manifest(path, lambda fields: mutate_json(fields, rng))
    _read_checkpoint(folder)


def record(folder: Path, rng: random.Random) -> None:
    def change(fields: dict) -> dict:
        fields["objects"][KEY] = mutate_json(fields["objects"][KEY], rng)
        return fields

    rewrite_manifest(_one_checkpoint(folder, rng, RUNS) / "manifest.json", change)
    Record.read(Checkpoint.open(folder))


def state(folder: Path, rng: random.Random) -> None:
    frames = [np.full(2, i) for i in range(20)]
    episodes = collections.deque([[(frame, 1.0) for frame in frames] * 20, {1: b"x"}, frames[:2]])
    with CheckpointManager(folder, {"buffer": episodes}) as manager:
        manager.save(1)
    path = folder / "step-1/manifest.json"
    rewrite_manifest(path, lambda fields: fields | {"objects": mutate_json(fields["objects"], rng)})
    try:
        CheckpointManager(folder, {"buffer": episodes}, read_only=True).restore()
    except checkpointing.MismatchError:
        assert len(episodes) == 3, "A refused restore has changed the state."


def index(folder: Path, rng: random.Random) -> None:
    step = _one_checkpoint(folder, rng, RUNS)
    (step / "state.index").write_bytes(
        data := mutate_bytes((step / "state.index").read_bytes(), rng)
    )

    def vouch(fields: dict) -> dict:
        fields["files"]["state.index"] = len(data)
        return fields | {"index_checksum": checksum(data)}

    rewrite_manifest(step / "manifest.json", vouch)
    Checkpoint.open(folder).verify()


def event_file(folder: Path, rng: random.Random) -> None:
    source = rng.choice(sorted(rng.choice(RUNS).rglob("*tfevents*")))
    payloads = [event.SerializeToString() for event in summaries.read_events(source)]
    first = Event.FromString(payloads[0])
    if rng.random() < 0.3 and (extra := list(UnknownFieldSet(first))):
        header = json.dumps(mutate_json(json.loads(extra[0].data), rng)).encode()
        number = extra[0].field_number
        first.DiscardUnknownFields()
        payloads[0] = first.SerializeToString() + events.bytes_field(number, header)
    else:
        at = rng.randrange(len(payloads))
        payloads[at] = mutate_bytes(payloads[at], rng)
    data = b"".join(map(records.frame, payloads))
    (folder / source.name).write_bytes(mutate_bytes(data, rng) if rng.random() < 0.1 else data)
    run = summaries.read_run(folder)
    assert isinstance(run.hparams, dict)
    readers = {"histogram": run.histograms, "image": run.images, "text": run.text}
    for tag, kind in run.tags.items():
        if kind in readers:
            readers[kind](tag)
    with summaries.SummaryWriter(folder) as writer:
        writer.load_state_dict({})
        writer.scalar("loss", 1, step=1)


def origin(folder: Path, rng: random.Random) -> None:
    fields = {"parent": "/runs/a", "given": "a", "step": 3, "complete": True}
    (folder / "fork.json").write_text(json.dumps(mutate_json(fields, rng)))
    if read := RunFolder(folder).origin():
        assert list(map(type, vars(read).values())) == [str, str, int, bool]


def weights(folder: Path, rng: random.Random) -> None:
    path = folder / rng.choice(["w.safetensors", "w.npz"])
    checkpointing.export(RUNS[0], path)
    path.write_bytes(mutate_bytes(path.read_bytes(), rng))
    checkpoint = Checkpoint.open(path)
    checkpoint.read(checkpoint.specs)


def table_file(folder: Path, rng: random.Random) -> None:
    data = rng.choice(sorted(TESTS.glob("trainers/datasets/tables/*"))).read_bytes()
    for _ in range(rng.randint(1, 3)):
        data = mutate_bytes(data, rng)
    if rng.random() < 0.1:
        data = mutate_bytes(gzip.compress(data, mtime=0), rng)
    (folder / "table.csv").write_bytes(data)
    table.read(folder / "table.csv")


PARSERS = {
    parser.__name__: parser
    for parser in (manifest, record, state, index, event_file, origin, weights, table_file)
}


def failures(parser: str, seeds: range) -> Iterator[str]:
    """Yields a line for each seed whose trial ends in a raw error."""
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            try:
                PARSERS[parser](Path(folder), random.Random(seed))
            except Exception as error:
                if not (isinstance(error, CheckpointError | ValueError) and folder in str(error)):
                    place = traceback.extract_tb(error.__traceback__)[-1]
                    line = f"{place.filename}:{place.lineno}"
                    yield f"{parser}, seed {seed}: {error!r:.150} at {line}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/fuzz", description=__doc__)
    parser.add_argument("parsers", nargs="*", metavar="PARSER", help=f"of {', '.join(PARSERS)}")
    parser.add_argument("--trials", type=int, default=2000, help="for each parser")
    parser.add_argument("--seed", type=int, default=0, help="that of the first trial")
    flags = parser.parse_args()
    if unknown := set(flags.parsers) - PARSERS.keys():
        parser.error(f"there is no parser {unknown.pop()!r}; choose from {', '.join(PARSERS)}")
    total = 0
    for name in flags.parsers or PARSERS:
        lines = list(failures(name, range(flags.seed, flags.seed + flags.trials)))
        print(
            f"{name}: {len(lines)} raw errors in {flags.trials} trials",
            *lines,
            sep="\n",
            flush=True,
        )
        total += len(lines)
    return bool(total)


if __name__ == "__main__":
    raise SystemExit(main())
