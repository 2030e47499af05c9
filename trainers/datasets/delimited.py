"""Splits delimited text into a header and rows of cells, working out its dialect."""

import collections
import csv
import dataclasses
import itertools
import re
from collections.abc import Callable
from pathlib import Path

from trainers.datasets import files

_DELIMITERS = "\t;|, "  # In a tie the first wins, since names and numbers contain the last ones.
_RULE = re.compile(r"[-=+|: \t]*(---|===)[-=+|: \t]*|sep=.|```\w*")
_MISSING = re.compile(r"|[-?.]|#?n/?a|nan|null|none|[-+]?inf(inity)?|#[a-z/0]+[!?]", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Row:
    """The cells of one line, and that line's number in the file."""

    line: int
    cells: list[str]


def read(path: Path, is_value: Callable[[str], object]) -> tuple[list[str] | None, list[Row]]:
    """Returns the names in the header, if there is one, and rows that are all of one width.

    `is_value` tells a cell of data from a name. Only these lines are passed over: blank ones,
    comments, rules, titles above the table, and repeats of the header.
    """
    lines = [(number, text) for number, text in files.lines(path) if not _RULE.fullmatch(text)]
    comments = {number: text for number, text in lines if _is_comment(text, is_value)}
    lines = [(number, text) for number, text in lines if number not in comments]
    sample = [text for _, text in lines[:: len(lines) // 100 + 1]]
    delimiter = max(_DELIMITERS, key=lambda delimiter: _fit(sample, delimiter, is_value))
    rows = [Row(number, cells) for number, text in lines if (cells := split(text, delimiter))]

    widths = collections.Counter(len(row.cells) for row in rows if any(map(is_value, row.cells)))
    if not widths:
        raise files.fault(path, "there are no rows of data in it; name another file.")
    width = max(widths, key=lambda width: (widths[width], width))
    claim = _take_counts(rows, width, is_value)
    header, rows = _take_header(path, rows, width, delimiter, is_value)
    if header is None and rows[0].line - 1 in comments:  # As `numpy.savetxt` writes its header.
        names = split(comments[rows[0].line - 1].lstrip("#/ "), delimiter)
        if len(names) == width > 1 and not any(map(is_value, names)):
            header = names

    rows = [row for row in rows if row.cells != header]
    width = len(header) if header else width
    if not rows:
        raise files.fault(path, "there is a header but no rows of data; name another file.")
    for row in rows:
        if len(row.cells) != width:
            raise files.fault(
                path,
                f"expected {width} values and found {len(row.cells)} in "
                f"{files.quote(delimiter.join(row.cells))}; "
                "mend the line, or start it with # to leave it out.",
                row.line,
            )
    if claim and int(claim.cells[0]) != len(rows):
        cause = f"the header claims {int(claim.cells[0]):,} rows and the file has {len(rows):,}"
        raise files.fault(path, f"{cause}; fetch it again, or correct the count.", claim.line)
    return _drop_row_numbers(header, rows)


def _is_comment(text: str, is_value: Callable[[str], object]) -> bool:
    # A spreadsheet's #N/A and a colour's #ff8000 start rows of data.
    start = re.match(r"\s*((#|//)[^\s,;|]*)", text)
    return bool(start and not is_value(start[1]) and not _MISSING.fullmatch(start[1]))


def split(text: str, delimiter: str) -> list[str]:
    """Returns a line's cells, without the empty ones that spreadsheets leave at its end."""
    if delimiter == " ":
        text = text.replace("\t", " ").strip()
    try:
        cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:  # A cell of over 128 kB: the wrong delimiter for a very wide table.
        cells = [text]
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _fit(sample: list[str], delimiter: str, is_value: Callable[[str], object]) -> float:
    """Returns how much of the text becomes values when it is cut at `delimiter`."""
    rows = [split(text, delimiter) for text in sample]
    shares = [
        sum(bool(is_value(cell) or _MISSING.fullmatch(cell)) for cell in cells) / len(cells)
        for cells in rows
        if len(cells) > 1 and any(map(is_value, cells))
    ]
    # Spaces also cut titles and text cells into pieces, of which some look like values.
    if delimiter == " ":
        shares = [share if share == 1 else share / 4 for share in shares]
    return sum(shares) if 3 * len(shares) >= len(rows) else 0


def _take_counts(rows: list[Row], width: int, is_value: Callable[[str], object]) -> Row | None:
    """Removes and returns the `rows,features` with which scikit-learn's files begin."""
    for index, (row, below) in enumerate(itertools.pairwise(rows)):
        if not any(map(is_value, row.cells)):
            continue
        names = row.cells[2:] or below.cells
        counts = row.cells[0].isdecimal() and row.cells[1:2] == [str(width - 1)]
        # Without names after them, two small numbers are a row of data.
        if counts and len(row.cells) != width == len(names) and not any(map(is_value, names)):
            rows[index : index + 1] = [Row(row.line, names)] if row.cells[2:] else []
            return row
        break
    return None


def _take_header(
    path: Path, rows: list[Row], width: int, delimiter: str, is_value: Callable[[str], object]
) -> tuple[list[str] | None, list[Row]]:
    """Finds where the titles end. A faulty first row must not pass for a title or a header."""
    for index, row in enumerate(rows):
        values = sum(bool(is_value(cell)) for cell in row.cells)
        missing = sum(bool(_MISSING.fullmatch(cell)) for cell in row.cells)
        if len(row.cells) == width and not values and missing < width:
            return row.cells, rows[index + 1 :]
        if len(row.cells) == width or (values and 2 * (values + missing) > len(row.cells)):
            if _is_default_header(row, rows[index + 1 :]):
                return row.cells, rows[index + 1 :]
            if index == 0 or delimiter == " ":
                return None, rows[index:]
            above = rows[index - 1]
            # One cell is a title, unless it could head one column of numbers such as 1,5.
            one_column = delimiter == "," and re.fullmatch(r"-?\d+,\d+", ",".join(row.cells))
            if len(above.cells) == 1 and not one_column:
                return None, rows[index:]
            if 1 < len(above.cells) == width - 1 and _numbered(rows[index:]):  # As R writes it.
                return ["", *above.cells], rows[index:]
            raise files.fault(
                path,
                f"this header is {len(above.cells)} wide and line {row.line} has "
                f"{len(row.cells)} values; mend one of them, or start a title with #.",
                above.line,
            )
    return None, rows


def _is_default_header(row: Row, rest: list[Row]) -> bool:
    """Whether `row` is the 0,1,2 that pandas writes above an array of floats."""
    # A mere 0,1 is as likely to be the first point of a curve.
    counting = len(row.cells) > 2 and row.cells == list(map(str, range(len(row.cells))))
    return counting and bool(rest) and not any(c.isdecimal() for r in rest for c in r.cells)


def _numbered(rows: list[Row]) -> bool:
    first = [row.cells[0] for row in rows]
    return any(first == [str(start + i) for i in range(len(rows))] for start in (0, 1))


def _drop_row_numbers(
    header: list[str] | None, rows: list[Row]
) -> tuple[list[str] | None, list[Row]]:
    """Removes a first column without a name that is empty, or counts rows as pandas and R do."""
    unnamed = header is None or not header[0]
    if unnamed and (not any(row.cells[0] for row in rows) or (header and _numbered(rows))):
        return header and header[1:], [Row(row.line, row.cells[1:]) for row in rows]
    return header, rows
