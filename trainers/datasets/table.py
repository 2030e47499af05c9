"""Tables of numbers: CSV and its relatives, as people and spreadsheets write them."""

import dataclasses
import itertools
import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trainers.datasets import delimited, files


def _number(decimal: str, group: str) -> re.Pattern[str]:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{group}'\u2019\u00a0\u202f]\d{{3}})+)"
    return re.compile(rf"[-+\u2212]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?")


_NUMBER = {".": _number(".", group=","), ",": _number(",", group=".")}
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
_MARKS = {"\u2212": "-"} | dict.fromkeys("'\u2019\u00a0\u202f", "")
_TO_PYTHON = {
    ".": str.maketrans(_MARKS | {",": ""}),
    ",": str.maketrans(_MARKS | {".": "", ",": "."}),
}


@dataclasses.dataclass(frozen=True)
class Table:
    """Finite float64 `values` [rows, columns]. Without a header, columns are named "0", "1"..."""

    columns: tuple[str, ...]
    values: np.ndarray
    has_header: bool
    source: str

    def column(self, key: str | int) -> int:
        """Returns the position of a column, given its name in any letter case or its index.

        Indices count from 0, or back from -1, and may be strings, as a command line gives them.
        """
        return _position(key, self.columns, self.has_header, self.source)


class Cells:
    """A table as text, so that only the columns that are wanted need be numbers.

    Attributes:
        columns: The names.
        numeric: The positions of the columns that have a number, or an amount such as $5.
    """

    def __init__(self, path: Path, header: bool | None = None) -> None:
        self._path = Path(path)
        self._sheet = sheet = delimited.read(self._path, is_number, header)
        if any(_TOTAL.fullmatch(cell) for cell in sheet.rows[-1].cells):
            raise files.fault(path, "this is a row of totals; remove it.", sheet.rows[-1].line)
        self.has_header = sheet.header is not None
        names = sheet.header or [""] * len(sheet.rows[0].cells)
        self.columns = tuple(name or str(index) for index, name in enumerate(names))
        self.numeric = [
            index
            for index in range(len(names))
            if any(is_number(row.cells[index].strip("$€£¥% \u00a0")) for row in sheet.rows)
        ]

    def column(self, key: str | int) -> int:
        """As `Table.column`, among all of the file's columns."""
        return _position(key, self.columns, self.has_header, str(self._path))

    def table(self, columns: Sequence[int], decimal: str | None = None) -> Table:
        """Converts those columns, by the one decimal mark that they use."""
        if decimal not in (None, *_NUMBER):
            raise ValueError(f"--decimal is {decimal!r}; give '.' or ','.")
        rows, mark = self._sheet.rows, decimal or self._decimal_mark(columns)
        values = np.array([[self._value(row, i, mark) for i in columns] for row in rows])
        notes = [f"{len(rows):,} rows, {len(columns)} columns", *self._sheet.notes]
        others = [index for index in range(len(self.columns)) if index not in columns]
        for why, numeric in ("left out for having no numbers", False), ("dropped", True):
            if names := [repr(self.columns[i]) for i in others if (i in self.numeric) == numeric]:
                notes.append(f"{why}: {', '.join(names)}")
        source = f"{self._path} ({'; '.join(notes)})"
        return Table(tuple(self.columns[i] for i in columns), values, self.has_header, source)

    def _value(self, row: delimited.Row, column: int, mark: str) -> float:
        if _NUMBER[mark].fullmatch(cell := row.cells[column]):
            if not math.isinf(value := float(cell.translate(_TO_PYTHON[mark]))):
                return value
            cause = "which is too large for float64; scale the column"
        elif is_number(cell):
            cause = f"but other cells have {mark!r} as their decimal mark; use one mark"
        else:
            cause = "which is not a number; put one there, remove the row, or --drop the column"
        content = files.quote(cell) if cell else "an empty cell"
        cause = f"column {self.columns[column]!r} has {content}, {cause}."
        raise files.fault(self._path, cause, row.line)

    def _decimal_mark(self, columns: Sequence[int]) -> str:
        """Returns the mark of the first cell that can be read in one way only."""
        rows, doubts = self._sheet.rows, []
        for row, column in itertools.product(rows, columns):
            marks = [mark for mark in _NUMBER if _NUMBER[mark].fullmatch(row.cells[column])]
            if len(marks) == 1:
                return marks[0]
            if marks and re.search("[.,]", row.cells[column]):
                doubts.append((row.line, column, row.cells[column]))
        whole = {i for i in columns if any(row.cells[i].isdecimal() for row in rows)}
        for line, column, cell in doubts:
            # Programs put commas or spaces between cells, and they write no 1.250 next to a 900.
            by_program = self._sheet.delimiter in ", " and not (column in whole and cell[-1] == "0")
            if "," in cell or not by_program:
                readings = f"{re.sub('[.,]', '', cell)} or {cell.replace(',', '.')}"
                cause = f"{cell!r} could be {readings}; pass --decimal '.' or --decimal ','."
                raise files.fault(self._path, cause, line)
        return "."


def read(
    path: Path, *, drop: Sequence[str] = (), decimal: str | None = None, header: bool | None = None
) -> Table:
    """Reads a table of numbers. Columns with no number in them are left out, as `source` says.

    Args:
        path: The file.
        drop: Other columns to leave out, by name or index.
        decimal: "." or ",", for a file in which no cell tells which is the decimal mark.
        header: Whether the first row is the header, for one that could be either.
    """
    cells = Cells(path, header)
    dropped = set(map(cells.column, drop))
    if not (kept := [index for index in cells.numeric if index not in dropped]):
        raise files.fault(path, "no column of numbers is left; --drop fewer.")
    return cells.table(kept, decimal)


def is_number(cell: str) -> bool:
    """Whether `cell` is a number, with a decimal point or a decimal comma."""
    return bool(_NUMBER["."].fullmatch(cell) or _NUMBER[","].fullmatch(cell))


def _position(key: str | int, columns: Sequence[str], has_header: bool, source: str) -> int:
    if isinstance(key, str):
        named = [i for i, name in enumerate(columns) if name == key] or [
            i for i, name in enumerate(columns) if _fold(name) == _fold(key)
        ]
        if len(named) == 1:
            return named[0]
        if named:
            raise ValueError(f"Columns {named} of {source} are all named {key!r}; give an index.")
    count = len(columns)
    if re.fullmatch(r"-?\d+", str(key)) and -count <= int(key) < count:
        return int(key) % count
    names = f"one of {', '.join(columns)}, or " if has_header else ""
    raise ValueError(
        f"There is no column {key!r} in {source}; use {names}an index from 0 to {count - 1}."
    )


def _fold(name: str) -> str:
    return re.sub(r"[\s_]", "", files.compose(name).casefold())
