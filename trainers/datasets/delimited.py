"""Splits delimited text into a header and rows of cells, working out its dialect."""

import csv
import dataclasses
import itertools
import re
import statistics
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from trainers.datasets import files

IsValue = Callable[[str], object]

MOST_BYTES = 256 << 20  # Each cell becomes an object, which takes many times its bytes.

_DELIMITERS = "\t;|, "  # In a tie the first wins, since names and numbers contain the last ones.
_RULE = re.compile(r"(?=.*?(---|===))[-=+|: \t]*|sep=.|```\w*")
_COMMENT = re.compile(r"\s*(#|//)")
_MISSING = re.compile(r"|[-?.]|#?n/?a|nan|null|none|[-+]?inf(inity)?|#[a-z/0]+[!?]", re.IGNORECASE)
_YEAR = re.compile(r"(19|20)\d\d")


@dataclasses.dataclass
class Row:
    """One record: the number of its first line, its text, and its cells."""

    line: int
    text: str
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        """The cells, without the empty ones that spreadsheets leave at the end."""
        return self.cells[: max((i + 1 for i, cell in enumerate(self.cells) if cell), default=0)]


@dataclasses.dataclass(frozen=True)
class Sheet:
    """Rows that are all of one width, and what had to be left out to get them."""

    header: list[str] | None
    rows: list[Row]
    delimiter: str
    notes: list[str]


def read(path: Path, is_value: IsValue, header: bool | None = None) -> Sheet:
    """Passes over blank lines, comments, rules, titles, row labels and repeats of the header.

    Args:
        path: The file.
        is_value: Tells a cell of data from a name.
        header: Whether a first row with values in it is the header. None works that out.
    """
    if path.is_file() and files.is_larger(path, MOST_BYTES):  # A pipe can be read only once.
        cause = f"this table is over the limit of {MOST_BYTES >> 20} MiB of text"
        raise files.fault(path, f"{cause}; use fewer of its rows or columns.")
    lines = [(number, text) for number, text in files.lines(path) if not _RULE.fullmatch(text)]
    sample = [text for _, text in lines if not text.startswith(("# ", "//"))]
    delimiter = max(_DELIMITERS, key=lambda delimiter: _fit(sample[:200], delimiter, is_value))
    rows = [row for row in _records(path, lines, delimiter) if any(row.cells)]

    data = [row for row in rows if any(map(is_value, row.cells))]
    if not data:
        raise files.fault(path, "there are no rows of data in it; name another file.")
    data = [row for row in data if not _COMMENT.match(row.text)] or data
    usual = max(statistics.multimode(len(row.cells) for row in data))
    width = max(len(row.filled) for row in data if len(row.cells) == usual)
    labelled = not any(is_value(row.cells[0]) for row in data)
    comments = {row.line: row for row in rows if _is_comment(row, usual, labelled, is_value)}
    rows = [row for row in rows if row.line not in comments]

    claim = _take_counts(rows, width, is_value)
    names, rows = _take_header(path, rows, width, delimiter, is_value, header)
    if names is None and rows and (above := comments.get(rows[0].line - 1)):
        names = split(above.text.lstrip("#/ "), delimiter)  # As `numpy.savetxt` writes its header.
        names = names if len(names) == width > 1 and not any(map(is_value, names)) else None
    if not (rows := [row for row in rows if row.filled != names]):
        raise files.fault(path, "there is a header but no rows of data; name another file.")
    width = max(width, len(names or ()))
    for row in rows:
        if not len(row.filled) <= width <= len(row.cells):
            counted = f"found {len(row.filled)} in {files.quote(row.text)}"
            cause = f"expected {width} values and {counted}; mend the line, or remove it."
            raise files.fault(path, cause, row.line)
    if claim and int(claim.cells[0]) != len(rows):
        cause = f"the header claims {int(claim.cells[0]):,} rows and the file has {len(rows):,}"
        raise files.fault(path, f"{cause}; fetch it again, or correct the count.", claim.line)

    notes = []
    if count := sum(line > rows[0].line for line in comments):
        notes.append(f"{count:,} commented out")
    # Row labels, as pandas and R write them, have no name. Nor has the margin of a Markdown table.
    start = 0
    while start < width - 1 and (
        re.fullmatch(r"|Unnamed: \d+", names[start]) if names else not _column(rows, start)
    ):
        notes += ["row labels left out"] if _column(rows, start) else []
        start += 1
    for row in rows:
        row.cells = row.cells[start:width]
    return Sheet(names and (names + [""] * width)[start:width], rows, delimiter, notes)


def split(text: str, delimiter: str) -> list[str]:
    """Returns the cells of one line, without the empty ones at its end."""
    return Row(0, text, list(map(str.strip, next(_reader([text], delimiter))))).filled


def _reader(lines: Iterable[str], delimiter: str, strict: bool = False) -> Any:
    lines = (line.replace("\t", " ").strip() if delimiter == " " else line for line in lines)
    ended = (line + "\n" for line in lines)
    return csv.reader(ended, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _records(path: Path, lines: list[tuple[int, str]], delimiter: str) -> Iterator[Row]:
    texts = [text for _, text in lines]
    reader, start = _reader(texts, delimiter), 0
    try:
        for cells in reader:
            if reader.line_num > start + 1:  # A stray quote would swallow the rows below it.
                next(_reader(texts[start : reader.line_num], delimiter, strict=True))
            yield Row(*lines[start], [cell.strip().replace("\n", " ") for cell in cells])
            start = reader.line_num
    except csv.Error:
        cause = "a cell that starts here does not end; close its quote, or remove it."
        raise files.fault(path, cause, lines[start][0]) from None


def _fit(sample: list[str], delimiter: str, is_value: IsValue) -> float:
    """Returns how much of the text becomes values when it is cut at `delimiter`."""
    try:
        rows = [[cell.strip() for cell in cells] for cells in _reader(sample, delimiter)]
    except csv.Error:  # A cell of over 128 kB: the wrong delimiter for a very wide table.
        return -1
    shares = [
        sum(bool(is_value(cell) or _MISSING.fullmatch(cell)) for cell in cells) / len(cells)
        for cells in rows
        if len(cells) > 1 and any(map(is_value, cells))
    ]
    # Spaces also cut titles and text cells into pieces, of which some look like values.
    if delimiter == " ":
        shares = [share if share == 1 else share / 4 for share in shares]
    return sum(shares) if 3 * len(shares) >= len(rows) else 0


def _column(rows: list[Row], index: int) -> list[str]:
    return [cell for row in rows for cell in row.cells[index : index + 1] if cell]


def _is_comment(row: Row, width: int, labelled: bool, is_value: IsValue) -> bool:
    """A spreadsheet's #N/A, a colour's #ff8000 and a name such as #1 start rows of data."""
    if not _COMMENT.match(row.text) or is_value(row.cells[0]) or _MISSING.fullmatch(row.cells[0]):
        return False
    return not (labelled and len(row.cells) == width and any(map(is_value, row.cells)))


def _take_counts(rows: list[Row], width: int, is_value: IsValue) -> Row | None:
    """Removes and returns the `rows,features` with which scikit-learn's files begin."""
    for index, (row, below) in enumerate(itertools.pairwise(rows)):
        if not any(map(is_value, cells := row.filled)):
            continue
        names = cells[2:] or below.filled
        counts = cells[0].isdecimal() and cells[1:2] == [str(width - 1)]
        # Without names after them, two small numbers are a row of data.
        if counts and len(cells) != width == len(names) and not any(map(is_value, names)):
            rows[index : index + 1] = [Row(row.line, row.text, names)] if cells[2:] else []
            return row
        break
    return None


def _take_header(
    path: Path, rows: list[Row], width: int, delimiter: str, is_value: IsValue, given: bool | None
) -> tuple[list[str] | None, list[Row]]:
    """Finds where the titles end. A faulty first row must not pass for a title or a header."""
    for index, row in enumerate(rows):
        cells, rest = row.filled, rows[index + 1 :]
        values = sum(bool(is_value(cell)) for cell in cells)
        missing = sum(bool(_MISSING.fullmatch(cell)) for cell in cells)
        fits = width <= len(cells) <= max([width, *(len(below.cells) for below in rest[:1])])
        if fits and not values and missing < len(cells):
            return cells, rest
        if fits or (values and 2 * (values + missing) > len(cells)):
            if _has_numbers_for_names(path, row, rest, is_value) if given is None else given:
                return cells, rest
            if index == 0 or delimiter == " ":
                return None, rows[index:]
            above = rows[index - 1]
            # One cell is a title, unless it could head one column of numbers such as 1,5.
            one_column = delimiter == "," and re.fullmatch(r"-?\d+,\d+", row.text)
            if len(above.filled) == 1 and not one_column:
                return None, rows[index:]
            if 1 < len(above.cells) == width - 1 and _has_r_labels(rows[index:]):
                return ["", *above.cells], rows[index:]
            if len(above.cells) >= width > len(above.filled):  # The last column has no name.
                titled = any(map(is_value, above.cells))
                return (None, rows[index - 1 :]) if titled else (above.filled, rows[index:])
            raise files.fault(
                path,
                f"this header is {len(above.filled)} wide and line {row.line} has "
                f"{len(cells)} values; mend one of them, or start a title with #.",
                above.line,
            )
    return None, rows


def _has_numbers_for_names(path: Path, row: Row, rest: list[Row], is_value: IsValue) -> bool:
    """Whether `row` is a header of years, or the 0,1,2 that pandas writes above an array."""
    numbers = {i: cell for i, cell in enumerate(row.cells) if is_value(cell)}
    if not (numbers and rest and all(map(str.isdecimal, numbers.values()))):
        return False
    below = [cell for index in numbers for cell in _column(rest, index)]
    if list(numbers.values()) == list(map(str, range(len(numbers)))):
        # A mere 0,1 is as likely to be the first point of a curve.
        above_floats = len(numbers) > 2 and not any(map(str.isdecimal, below))
        return above_floats or (not row.cells[0] and bool(_column(rest, 0)))
    if not all(map(_YEAR.fullmatch, numbers.values())) or all(map(_YEAR.fullmatch, below)):
        return False
    gaps = {int(b) - int(a) for a, b in itertools.pairwise(numbers.values())}
    in_order = gaps in ({1}, {-1}) or (len(numbers) > 2 and len(gaps) == 1 and 0 not in gaps)
    pairs = zip(row.cells, rest[0].cells, strict=False)
    if in_order or any(is_value(cell) and not is_value(name) for name, cell in pairs):
        return True
    cause = f"{files.quote(row.text)} could be a header or a row; pass --header yes or --header no."
    raise files.fault(path, cause, row.line)


def _has_r_labels(rows: list[Row]) -> bool:
    """Whether the rows start with the labels for which R leaves no room in the header."""
    counting = (list(map(str, range(start, start + len(rows)))) for start in (0, 1))
    return _column(rows, 0) in counting or all(row.text.startswith('"') for row in rows)
