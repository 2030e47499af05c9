"""A file that is too large, too deep or of the wrong types is refused quickly, and is named."""

import gzip
import json
import os
import resource
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from tensorboard.compat.proto.event_pb2 import Event

from checkpointing import Checkpoint, CheckpointError, DamagedError
from checkpointing.format import manifest
from scripts.benchmarks.costs import restore, save
from scripts.campaigns import fuzz
from summaries import DamageWarning, SummaryWriter, events, open_folder, read_run, records
from trainers import cli
from trainers.datasets import table
from trainers.run.folder import RunFolder
from trainers.run.record import KEY, Record


def last_words(code, folder):
    """The last line that `code` prints as an error, within 1 GiB and 30 seconds of CPU time."""

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))

    code = f"import pathlib; folder = pathlib.Path({str(folder)!r})\n{code}"
    options = {"cwd": fuzz.TESTS.parent, "env": os.environ | {"OPENBLAS_NUM_THREADS": "1"}}
    command = [sys.executable, "-W", "error::UserWarning", "-c", code]
    done = subprocess.run(command, preexec_fn=cap, capture_output=True, text=True, **options)
    return done.stderr.rstrip().rpartition("\n")[2]


READ_TABLE = "from trainers.datasets import table; table.read(folder / 'table')"


@pytest.fixture
def stored(tmp_path):
    """The manifest of a Trainer's checkpoint, alone in `tmp_path`."""
    step = fuzz.TESTS / f"stored/format-{manifest.FORMAT}/checkpoints/step-10"
    return shutil.copytree(step, tmp_path / step.name) / "manifest.json"


def test_a_manifest_of_four_gigabytes_is_not_read(tmp_path, stored):
    os.truncate(stored, 4 << 30)
    words = last_words("import checkpointing; checkpointing.Checkpoint.open(folder)", tmp_path)
    assert f"{tmp_path} is damaged: manifest.json is over the limit of 256 MiB" in words


def test_a_fork_json_of_four_gigabytes_is_not_read(tmp_path):
    with (tmp_path / "fork.json").open("wb") as file:
        file.truncate(4 << 30)
    words = last_words("from trainers.run.folder import *; RunFolder(folder).origin()", tmp_path)
    assert "fork.json is over the limit of 64 MiB" in words


@pytest.mark.parametrize("size", [0, 5, 6, 3 << 20, (3 << 20) + 1])
def test_the_size_of_a_file_at_a_url_is_limited_too(tmp_path, size):
    (folder := open_folder(f"memory://{tmp_path}")).publish("file", [data := b"x" * size])
    for most in (5, 3 << 20):
        assert folder.read_at_most("file", most) == (data if size <= most else None)
    folder.remove("file")


def test_an_event_of_three_gigabytes_is_passed_over(tmp_path):
    with (tmp_path / "tfevents").open("wb") as file:
        file.write(records._head(3 << 30))
        file.seek((3 << 30) + records.OVERHEAD)
        file.write(events.scalar_record("loss", 1.0, 7))
    words = last_words("import summaries; summaries.read_run(folder)", tmp_path)
    assert "tfevents is damaged at byte 0 (the record is over the limit of 512 MiB)" in words
    with pytest.warns(DamageWarning):
        assert read_run(tmp_path).scalars("loss").steps.tolist() == [7]


@pytest.mark.parametrize(
    ("piece", "mebibytes", "cause"),
    [
        (b"1", 1200, "table: this table is over the limit of 256 MiB"),
        (b"1\n", 1200, "table: this table is over the limit of 256 MiB"),
        (b"1", 200, "table:1: this line is over the limit of 16,777,216 characters"),
    ],
)
def test_a_small_file_that_expands_to_a_huge_table_is_refused(tmp_path, piece, mebibytes, cause):
    (tmp_path / "table").write_bytes(gzip.compress(piece * ((1 << 20) // len(piece))) * mebibytes)
    assert cause in last_words(READ_TABLE, tmp_path)


def test_a_million_dashes_and_a_letter_are_refused_within_the_cap(tmp_path):
    (tmp_path / "table").write_text("a,b\n1,2\n" + "-" * 1_000_000 + "x\n")
    assert "table:3: " in last_words(READ_TABLE, tmp_path)


def test_a_long_rule_is_passed_over(tmp_path):
    (tmp_path / "table").write_text("a,b\n" + "-" * 40_000 + "\n1,2\n")
    assert table.read(tmp_path / "table").values.tolist() == [[1, 2]]


def nested(depth, wrap):
    value = 0
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: {1: x}, lambda x: SimpleNamespace(x=x)])
def test_the_deepest_state_that_is_saved_can_be_restored(tmp_path, wrap):
    save(tmp_path, {"a": SimpleNamespace(x=nested(99, wrap))})
    restore(tmp_path, {"a": (a := SimpleNamespace(x=None))})
    assert a.x == nested(99, wrap)
    with pytest.raises(CheckpointError, match=r"'a': it is nested too deeply \(more than 100"):
        save(tmp_path, {"a": SimpleNamespace(x=nested(100, wrap))}, step=2)


def test_brackets_count_as_nesting_only_outside_strings(tmp_path, stored):
    fuzz.rewrite_manifest(stored, lambda fields: fields | {"later": ["\\", '"', "[" * 600]})
    assert Checkpoint.open(tmp_path).step == 10
    fuzz.rewrite_manifest(stored, lambda fields: fields | {"more": nested(500, lambda x: [x])})
    with pytest.raises(DamagedError, match="nested over 500 levels"):
        Checkpoint.open(tmp_path)


def test_nothing_is_written_that_could_not_be_read(tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "MOST_BYTES", 2000)
    monkeypatch.setattr(records, "MOST_BYTES", 2000)
    with pytest.raises(CheckpointError, match=r"largest part is 'b'.*NumPy arrays"):
        save(tmp_path, {"a": SimpleNamespace(), "b": SimpleNamespace(text="x" * 2000)})
    assert not list(tmp_path.glob("*step*"))
    with SummaryWriter(tmp_path) as writer, pytest.raises(ValueError, match="log less"):
        writer.text("notes", "x" * 2000, step=0)


@pytest.mark.parametrize(
    "wrong", [{"metrics": []}, {"files": 3}, {"ranking": {"metric": "a"}}, {"step": "10"}], ids=str
)
def test_a_wrong_type_in_a_manifest_is_damage(tmp_path, stored, wrong):
    fuzz.rewrite_manifest(stored, lambda fields: fields | wrong)
    (name,) = wrong
    with pytest.raises(DamagedError, match=rf"manifest.json has a wrong value.*\$\.{name}"):
        Checkpoint.open(tmp_path)


def test_a_wrong_type_in_a_record_is_damage(tmp_path, stored):
    def change(fields):
        fields["objects"][KEY]["progress"]["step"] = "ten"
        return fields

    fuzz.rewrite_manifest(stored, change)
    with pytest.raises(DamagedError, match=r"Checkpoint 10 .*\$\.progress\.step.*rewind"):
        Record.read(Checkpoint.open(tmp_path))


def test_a_wrong_type_in_fork_json_is_named(tmp_path):
    fields = {"parent": "a", "given": "a", "step": [], "complete": True}
    (tmp_path / "fork.json").write_text(json.dumps(fields))
    with pytest.raises(ValueError, match=r"fork.json is damaged.*\$\.step"):
        RunFolder(tmp_path).origin()


def test_a_wrong_type_in_an_event_header_costs_only_that_record(tmp_path):
    fields = {"format": 1, "suffix": "", "stream": "a", "offset": 0, "limits": [1]}
    header = events.record(source_metadata={"writer": f"stepkeeper {json.dumps(fields)}"})
    (tmp_path / "tfevents").write_bytes(header + events.scalar_record("loss", 1.0, 7))
    with pytest.warns(DamageWarning, match=r"tfevents is damaged at byte 0 .*\$\.limits"):
        assert read_run(tmp_path).scalars("loss").steps.tolist() == [7]


@pytest.mark.parametrize(
    ("plugin", "tensor"),
    [
        ({"plugin_name": "scalars"}, {"dtype": 1, "tensor_content": b"abc"}),
        ({"plugin_name": "hparams", "content": b"\xff"}, {"dtype": 1}),
    ],
)
def test_a_malformed_tensor_is_named_and_ends_no_listing(tmp_path, capsys, plugin, tensor):
    value = {"tag": "odd", "metadata": {"plugin_data": plugin}, "tensor": tensor}
    odd = records.frame(Event(summary={"value": [value]}).SerializeToString())
    for name, start, loss in ("bad", odd, 0.25), ("good", b"", 0.75):
        (tmp_path / name).mkdir()
        (tmp_path / name / "tfevents").write_bytes(start + events.scalar_record("loss", loss, 1))
    with pytest.warns(DamageWarning, match=r"bad/tfevents is damaged at byte 0 .*'odd'"):
        assert cli.main(["runs", str(tmp_path)]) == 0
    assert {"0.25", "0.75"} <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize("parser", fuzz.PARSERS)
def test_mutated_files_end_in_no_raw_error(parser):
    assert list(fuzz.failures(parser, range(40))) == []


@pytest.mark.parametrize("parser", ["manifest", "record", "index", "event_file"])
@pytest.mark.filterwarnings("error::summaries.DamageWarning")
def test_the_fuzzer_gets_past_the_checksums(tmp_path, monkeypatch, parser):
    monkeypatch.setattr(fuzz, "mutate_json", lambda value, rng: value)
    monkeypatch.setattr(fuzz, "mutate_bytes", lambda data, rng: data)
    fuzz.PARSERS[parser](tmp_path, fuzz.random.Random(1))
