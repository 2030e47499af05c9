"""`stepkeeper export`: every scalar point, as CSV, JSON lines or Parquet."""

import csv
import io
import itertools
import json
import math
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

import summaries
from trainers.cli import experiments
from trainers.cli.flags import parse
from trainers.cli.terminal import harmless

Curve = tuple[str, str, summaries.Series[np.ndarray]]

COLUMNS = ("run", "tag", "step", "wall_time", "value")
_ROWS_AT_A_TIME = 10_000
_FORMATS = {"jsonl": "jsonl", "ndjson": "jsonl", "parquet": "parquet", "pq": "parquet"}
_FORMATS |= dict.fromkeys(["", "csv", "txt", "dat", "log", "out", "tmp"], "csv")


@dataclass(frozen=True)
class Flags(experiments.Selection):
    """Writes every scalar point, in the columns run, tag, step, wall_time and value."""

    format: Literal["csv", "jsonl", "parquet"] | None = None
    """By default what the output's name ends in; csv for standard output."""
    output: str | None = None
    """A file or URL to write, in place of standard output."""


def main(args: list[str]) -> None:
    flags = parse(Flags, args, "export")
    formats = {"csv": _csv, "jsonl": _jsonl, "parquet": _parquet}
    encode = formats[flags.format or _format_of(flags.output or "")]
    if encode is _parquet and not flags.output and sys.stdout.isatty():
        raise ValueError("Parquet is not for a terminal; name a file with --output.")
    # The rows are too many to go through the terminal's filter. JSON escapes controls itself.
    clean = harmless if encode is _csv and not flags.output else summaries.mask_urls
    parts = encode([(clean(run), clean(tag), series) for run, tag, series in _curves(flags)])
    if flags.output:
        experiments.save(flags.output, parts)
        return
    try:
        sys.stdout.buffer.writelines(parts)
        sys.stdout.buffer.flush()
    except BrokenPipeError:  # as with `| head`; Python would complain once more at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _format_of(output: str) -> str:
    ending = os.path.splitext(output)[1][1:].lower()
    if ending.isdigit():  # a date or a version
        return "csv"
    if ending not in _FORMATS:
        raise ValueError(
            f"export writes no .{ending} files. End --output in .csv, which spreadsheets open, "
            ".jsonl or .parquet, or give --format."
        )
    return _FORMATS[ending]


def _curves(flags: Flags) -> list[Curve]:
    runs = experiments.read(flags)
    # --run a also takes a/train and a/eval.
    within = {name: list(itertools.accumulate(name.split("/"), "{}/{}".format)) for name in runs}
    keys = {
        (name, tag): ("" if name == "." else name.rpartition("/")[2], tag)
        for name in experiments.matching("run", flags.run, within)
        for tag in experiments.scalar_tags(runs[name])
    }
    wanted = set(experiments.matching_tags(flags.tag, keys.values()))
    return [(name, tag, runs[name].scalars(tag)) for name, tag in keys if keys[name, tag] in wanted]


def _points(series: summaries.Series[np.ndarray]) -> Iterator[Iterable[tuple[int, float, float]]]:
    columns = series.steps, series.wall_times, series.values
    for start in range(0, len(series), _ROWS_AT_A_TIME):
        yield zip(*(c[start : start + _ROWS_AT_A_TIME].tolist() for c in columns), strict=True)


def _csv(curves: list[Curve]) -> Iterator[bytes]:
    yield (",".join(COLUMNS) + "\n").encode()
    for run, tag, series in curves:
        line = io.StringIO()
        csv.writer(line).writerow([_as_text(run), _as_text(tag)])
        start = line.getvalue().removesuffix("\r\n")
        for points in _points(series):
            rows = (f"{start},{step},{time!r},{value!r}\n" for step, time, value in points)
            yield "".join(rows).encode(errors="replace")


def _as_text(cell: str) -> str:
    """Puts an apostrophe before what a spreadsheet would take for a formula."""
    formula = cell.startswith(("\t", "\r")) or cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if formula else cell


def _jsonl(curves: list[Curve]) -> Iterator[bytes]:
    for run, tag, series in curves:
        for points in _points(series):
            rows = ((run, tag, step, _number(time), _number(value)) for step, time, value in points)
            lines = (json.dumps(dict(zip(COLUMNS, row, strict=True))) + "\n" for row in rows)
            yield "".join(lines).encode()


def _number(value: float) -> float | str:
    """JSON has no NaN or infinity, so they become "NaN", "Infinity" and "-Infinity"."""
    return value if math.isfinite(value) else json.dumps(value)


def _parquet(curves: list[Curve]) -> list[bytes]:
    try:
        import pyarrow as pa
        from pyarrow import parquet
    except ImportError as error:
        raise ImportError("Parquet needs pyarrow: install Stepkeeper's `tables` extra.") from error

    types = pa.string(), pa.string(), pa.int64(), pa.float64(), pa.float64()
    schema = pa.schema(zip(COLUMNS, types, strict=True))
    batches = []
    for run, tag, series in curves:
        labels = [pa.repeat(run, len(series)), pa.repeat(tag, len(series))]
        numbers = [series.steps, series.wall_times, series.values]
        batches.append(pa.record_batch(labels + numbers, schema=schema))
    file = io.BytesIO()
    parquet.write_table(pa.Table.from_batches(batches, schema), file)
    return [file.getvalue()]
