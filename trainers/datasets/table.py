"""Tables of numbers: CSV and its relatives, as people and spreadsheets write them."""

import dataclasses
import math
import re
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
        if isinstance(key, str):
            found = [i for i, name in enumerate(self.columns) if name == key] or [
                i for i, name in enumerate(self.columns) if _fold(name) == _fold(key)
            ]
            if len(found) == 1:
                return found[0]
            if found:
                raise ValueError(
                    f"Columns {found} of {self.source} are all named {key!r}; give an index."
                )
        count = len(self.columns)
        if re.fullmatch(r"-?\d+", str(key)) and -count <= int(key) < count:
            return int(key) % count
        names = f"one of {', '.join(self.columns)}, or " if self.has_header else ""
        raise ValueError(
            f"There is no column {key!r} in {self.source}; "
            f"use {names}an index from 0 to {count - 1}."
        )


def read(path: Path) -> Table:
    """Reads a table of numbers. Columns with no digit in them are left out, as `source` says."""
    path = Path(path)
    header, rows = delimited.read(path, is_number)
    if any(_TOTAL.fullmatch(cell) for cell in rows[-1].cells):
        cause = "this is a row of totals; remove it, or start it with # to leave it out."
        raise files.fault(path, cause, rows[-1].line)
    names = [name or str(i) for i, name in enumerate(header or [""] * len(rows[0].cells))]
    kept = [i for i in range(len(names)) if any(re.search(r"\d", row.cells[i]) for row in rows)]
    rows = [delimited.Row(row.line, [row.cells[i] for i in kept]) for row in rows]
    columns = tuple(names[i] for i in kept)

    details = f"{len(rows):,} rows, {len(columns)} columns"
    if text := [name for i, name in enumerate(names) if i not in kept]:
        details += f"; left out for having no numbers: {', '.join(map(repr, text))}"
    return Table(columns, _values(path, rows, columns), header is not None, f"{path} ({details})")


def is_number(cell: str) -> bool:
    """Whether `cell` is a number, with a decimal point or a decimal comma."""
    return bool(_NUMBER["."].fullmatch(cell) or _NUMBER[","].fullmatch(cell))


def _values(path: Path, rows: list[delimited.Row], columns: tuple[str, ...]) -> np.ndarray:
    """Converts every cell, by the one decimal mark that the file uses."""
    mark = _decimal_mark(path, rows)
    values = np.empty((len(rows), len(columns)))
    for index, row in enumerate(rows):
        for column, cell in enumerate(row.cells):
            if not _NUMBER[mark].fullmatch(cell):
                if is_number(cell):
                    cause = f"but other cells have {mark!r} as their decimal mark; use one mark"
                else:
                    cause = "which is not a number; put one there, or remove the row or the column"
            elif math.isinf(value := float(cell.translate(_TO_PYTHON[mark]))):
                cause = "which is too large for float64; scale the column"
            else:
                values[index, column] = value
                continue
            found = files.quote(cell) if cell else "an empty cell"
            raise files.fault(path, f"column {columns[column]!r} has {found}, {cause}.", row.line)
    return values


def _decimal_mark(path: Path, rows: list[delimited.Row]) -> str:
    """Returns the mark of the first cell that can be read in one way only."""
    doubt = None
    for row in rows:
        for cell in row.cells:
            marks = [mark for mark, number in _NUMBER.items() if number.fullmatch(cell)]
            if len(marks) == 1:
                return marks[0]
            if marks and "," in cell:
                doubt = doubt or (row.line, cell)
    if doubt:
        line, cell = doubt
        whole, fraction = cell.replace(",", ""), cell.replace(",", ".")
        cause = f"{cell!r} could be {whole} or {fraction}; write the numbers in one of those ways."
        raise files.fault(path, cause, line)
    return "."


def _fold(name: str) -> str:
    return re.sub(r"[\s_]", "", name.casefold())
