"""`stepkeeper export`: every scalar point, as CSV, JSON lines or Parquet."""

import io
import itertools
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

import summaries
from trainers.cli import cells, experiments
from trainers.cli.flags import parse
from trainers.cli.terminal import harmless

COLUMNS = ("run", "tag", "step", "wall_time", "value")
_ROWS_AT_A_TIME = 10_000
_FORMATS = {"jsonl": "jsonl", "ndjson": "jsonl", "parquet": "parquet", "pq": "parquet"}
_FORMATS |= dict.fromkeys(["", "csv", "txt", "dat", "log", "out", "tmp"], "csv")


class Curve(NamedTuple):
    """All curves of one export have the same keys in `settings`, which are further columns."""

    run: str
    tag: str
    series: summaries.Series[np.ndarray]
    settings: dict[str, Any]


@dataclass(frozen=True)
class Flags(experiments.Selection):
    """Writes every scalar point, in the columns run, tag, step, wall_time and value."""

    format: Literal["csv", "jsonl", "parquet"] | None = None
    """By default what the output's name ends in; csv for standard output."""
    output: str | None = None
    """A file or URL to write, in place of standard output."""
    settings: bool = False
    """Add a column for each of the runs' settings."""


def main(args: list[str]) -> None:
    flags = parse(Flags, args, "export")
    formats = {"csv": _csv, "jsonl": _jsonl, "parquet": _parquet}
    encode = formats[flags.format or _format_of(flags.output or "")]
    if encode is _parquet and not flags.output and sys.stdout.isatty():
        raise ValueError("Parquet is not for a terminal; name a file with --output.")
    # The rows are too many to go through the terminal's filter. JSON escapes controls itself.
    clean = harmless if encode is _csv and not flags.output else summaries.mask_urls
    parts = encode(_curves(flags, clean))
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


def _curves(flags: Flags, clean: Callable[[str], str]) -> list[Curve]:
    runs = experiments.read(flags)
    # --run a also takes a/train and a/eval.
    within = {name: list(itertools.accumulate(name.split("/"), "{}/{}".format)) for name in runs}
    names = experiments.matching("run", flags.run, within)
    settings: dict[str, dict[str, Any]] = {}
    if flags.where or flags.settings:
        chosen = [x for x in experiments.gather(flags.root, runs) if x.parts.keys() & names]
        chosen = experiments.with_settings(chosen, flags.where)
        columns = sorted({name for x in chosen for name in x.settings if flags.settings})
        for each in chosen:
            row = {clean(cells.setting_column(k, COLUMNS)): each.settings.get(k) for k in columns}
            row = {key: clean(x) if isinstance(x, str) else x for key, x in row.items()}
            settings |= dict.fromkeys(each.parts, row)
        names = [name for name in names if name in settings]
    keys = {
        (name, tag): ("" if name == "." else name.rpartition("/")[2], tag)
        for name in names
        for tag in experiments.scalar_tags(runs[name])
    }
    wanted = set(experiments.matching_tags(flags.tag, keys.values()))
    return [
        Curve(clean(name), clean(tag), runs[name].scalars(tag), settings.get(name, {}))
        for name, tag in keys
        if keys[name, tag] in wanted
    ]


def _points(series: summaries.Series[np.ndarray]) -> Iterator[Iterable[tuple[int, float, float]]]:
    columns = series.steps, series.wall_times, series.values
    for start in range(0, len(series), _ROWS_AT_A_TIME):
        yield zip(*(c[start : start + _ROWS_AT_A_TIME].tolist() for c in columns), strict=True)


def _setting_names(curves: list[Curve]) -> list[str]:
    return list(curves[0].settings) if curves else []


def _csv(curves: list[Curve]) -> Iterator[bytes]:
    yield f"{cells.csv_line([*COLUMNS, *_setting_names(curves)])}\n".encode(errors="replace")
    for run, tag, series, settings in curves:
        start = cells.csv_line([run, tag])
        end = cells.csv_line([0, *settings.values()])[1:]
        for points in _points(series):
            rows = (f"{start},{step},{time!r},{value!r}{end}\n" for step, time, value in points)
            yield "".join(rows).encode(errors="replace")


def _jsonl(curves: list[Curve]) -> Iterator[bytes]:
    number = cells.for_json
    for run, tag, series, settings in curves:
        more = cells.for_json(settings)
        for points in _points(series):
            rows = ((run, tag, step, number(time), number(value)) for step, time, value in points)
            lines = (json.dumps(dict(zip(COLUMNS, row, strict=True)) | more) + "\n" for row in rows)
            yield "".join(lines).encode()


def _parquet(curves: list[Curve]) -> list[bytes]:
    try:
        import pyarrow as pa
        from pyarrow import parquet
    except ImportError as error:
        raise ImportError("Parquet needs pyarrow: install Stepkeeper's `tables` extra.") from error

    def _column(values: list[Any]) -> Any:
        """Settings of several types become text."""
        try:
            return pa.array(values)
        except (OverflowError, pa.ArrowException):
            return pa.array([x if isinstance(x, str | None) else json.dumps(x) for x in values])

    types = pa.string(), pa.string(), pa.int64(), pa.float64(), pa.float64()
    more = {name: _column([x.settings[name] for x in curves]) for name in _setting_names(curves)}
    schema = pa.schema([*zip(COLUMNS, types, strict=True), *((k, x.type) for k, x in more.items())])
    batches = []
    for index, (run, tag, series, _) in enumerate(curves):
        labels = [pa.repeat(run, len(series)), pa.repeat(tag, len(series))]
        numbers = [series.steps, series.wall_times, series.values]
        settings = [pa.repeat(values[index], len(series)) for values in more.values()]
        batches.append(pa.record_batch(labels + numbers + settings, schema=schema))
    file = io.BytesIO()
    parquet.write_table(pa.Table.from_batches(batches, schema), file)
    return [file.getvalue()]
