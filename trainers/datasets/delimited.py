"""Splits delimited text into a header and rows of cells, working out its dialect."""

import collections
import csv
import dataclasses
import re
from collections.abc import Callable
from pathlib import Path

from trainers.datasets import files

_DELIMITERS = "\t;|, "  # In a tie the first wins, since names and numbers contain the last ones.
# A spreadsheet's #N/A or #DIV/0! and a colour's #ff8000 are values.
_COMMENT = re.compile(r"\s*(//|#(?!N/A|[A-Z/0]+[!?]|[0-9a-fA-F]{6}\b))\s*")
_RULE = re.compile(r"[-=+|: \t]*(---|===)[-=+|: \t]*|sep=.")
_MISSING = re.compile(r"|[-?.]|#?n/?a|nan|null|none|[-+]?inf(inity)?|#[a-z/0]+[!?]", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Row:
    line: int
    cells: list[str]


def read(path: Path, is_value: Callable[[str], object]) -> tuple[list[str] | None, list[Row]]:
    """Returns the names in the header, if there is one, and rows that are all of one width.

    `is_value` tells a cell of data from a name. Only these lines are passed over: blank ones,
    comments, rules, titles above the table, and repeats of the header.
    """
    lines = [(number, text) for number, text in files.lines(path) if not _RULE.fullmatch(text)]
    comments = {number: text[m.end() :] for number, text in lines if (m := _COMMENT.match(text))}
    lines = [(number, text) for number, text in lines if number not in comments]
    sample = [text for _, text in lines[:: len(lines) // 100 + 1]]
    delimiter = max(_DELIMITERS, key=lambda delimiter: _fit(sample, delimiter, is_value))
    rows = [Row(number, cells) for number, text in lines if (cells := _split(text, delimiter))]

    widths = collections.Counter(len(row.cells) for row in rows if any(map(is_value, row.cells)))
    if not widths:
        raise files.fault(path, "there are no rows of data in it; name another file.")
    width = max(widths, key=lambda width: (widths[width], width))
    claim = _take_counts(rows, width, is_value)
    header, rows = _take_header(path, rows, width, delimiter, is_value)
    if header is None and rows[0].line - 1 in comments:  # As `numpy.savetxt` writes its header.
        names = _split(comments[rows[0].line - 1], delimiter)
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
                f"{quote_row(row)}; mend the line, or start it with # to leave it out.",
                row.line,
            )
    if claim and int(claim.cells[0]) != len(rows):
        cause = f"the header claims {int(claim.cells[0]):,} rows and the file has {len(rows):,}"
        raise files.fault(path, f"{cause}; fetch it again, or correct the count.", claim.line)
    return _drop_row_numbers(header, rows)


def quote_row(row: Row) -> str:
    return files.quote(" ".join(row.cells))


def _split(text: str, delimiter: str) -> list[str]:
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
    rows = [_split(text, delimiter) for text in sample]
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
    for index, row in enumerate(rows):
        counts, names = row.cells[:2], row.cells[2:]
        if len(row.cells) == width and all(map(is_value, row.cells)):
            break
        if (
            len(row.cells) != width
            and len(names) in (0, width)
            and not any(map(is_value, names))
            and counts[0].isdecimal()
            and counts[1:] == [str(width - 1)]
        ):
            rows[index : index + 1] = [Row(row.line, names)] if names else []
            return row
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
        if len(row.cells) == width or (values and values + missing == len(row.cells)):
            above = rows[index - 1] if index else None
            if above is None or len(above.cells) == 1 or delimiter == " ":
                return None, rows[index:]
            if len(above.cells) == width - 1 and _numbered(rows[index:]):  # As R writes it.
                return ["", *above.cells], rows[index:]
            raise files.fault(
                path,
                f"the header has {len(above.cells)} names and line {row.line} has "
                f"{len(row.cells)} values; mend one of them, or start a title with #.",
                above.line,
            )
    return None, rows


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
