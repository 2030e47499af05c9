"""Named colours, as `name,red,green,blue` or as a name and `#rrggbb`."""

import dataclasses
import math
import re
import zlib
from pathlib import Path

import numpy as np
from PIL import ImageColor

from trainers.datasets import delimited, files, table

_Color = tuple[str, tuple[int, ...]]
_HEX = re.compile(r"#[0-9a-f]{3}|#?[0-9a-f]{6}", re.IGNORECASE)
_HEADINGS = {
    "name": r"(colou?r.?)?name|colou?r",
    "red": "r(ed)?",
    "green": "g(reen)?",
    "blue": "b(lue)?",
    "hex": r"hex.*|rgb|code",
}


@dataclasses.dataclass(frozen=True)
class Colors:
    """Lower-case names, and their colours as uint8 [count, 3]."""

    train_names: tuple[str, ...]
    train_rgb: np.ndarray
    test_names: tuple[str, ...]
    test_rgb: np.ndarray
    source: str


def load(path: Path | None = None) -> Colors:
    """Reads a folder with train.csv and test.csv, one file, or the colour names of CSS.

    Of one file, a tenth of the names is held out for testing, the same whatever their order.
    """
    if path is None:
        train, test = _hold_out([(name, ImageColor.getrgb(name)) for name in ImageColor.colormap])
    elif Path(path).is_dir():
        train, test = (
            _read(files.find(Path(path), rf"(?<![a-z]){split}\.(csv|tsv|txt)", f"{split}.csv"))
            for split in ("train", "test")
        )
    else:
        train, test = _hold_out(_read(Path(path)))
        if not train:
            raise files.fault(path, "one name is too few to train and test on; add more colours.")
    origin = "the colour names of CSS, from Pillow" if path is None else path
    source = f"{origin} ({len(train):,} + {len(test):,} colours)"
    return Colors(*_arrays(train), *_arrays(test), source)


def normalize(name: str) -> str:
    """Returns a name in the form that `load` gives it."""
    return files.compose(" ".join(name.lower().split()))


def _arrays(colors: list[_Color]) -> tuple[tuple[str, ...], np.ndarray]:
    return tuple(name for name, _ in colors), np.array([rgb for _, rgb in colors], np.uint8)


def _hold_out(colors: list[_Color]) -> tuple[list[_Color], list[_Color]]:
    names = sorted({name for name, _ in colors}, key=lambda name: (zlib.crc32(name.encode()), name))
    held = set(names[: max(1, len(names) // 10)])
    return [c for c in colors if c[0] not in held], [c for c in colors if c[0] in held]


def _read(path: Path) -> list[_Color]:
    sheet = delimited.read(path, lambda cell: table.is_number(cell) or _HEX.fullmatch(cell))
    name, *channels = _columns(path, sheet.header, sheet.rows[0])
    colors = []
    for row in sheet.rows:
        if not row.cells[name]:
            raise files.fault(path, "this colour has no name; give it one.", row.line)
        colors.append((normalize(row.cells[name]), _rgb(path, row, channels)))
    return colors


def _columns(path: Path, header: list[str] | None, first: delimited.Row) -> list[int]:
    """Returns the column of the name, then of red, green and blue, or else of the hex code."""
    places = {
        role: index
        for role, pattern in _HEADINGS.items()
        for index, heading in enumerate(header or [])
        if re.fullmatch(pattern, heading, re.IGNORECASE)
    }
    for roles in (["name", "red", "green", "blue"], ["name", "hex"]):
        if all(role in places for role in roles):
            return [places[role] for role in roles]
    if len(first.cells) == 2 and first.cells[0].startswith("#"):
        return [1, 0]
    if len(first.cells) == 2 or (len(first.cells) > 2 and first.cells[1].startswith("#")):
        return [0, 1]
    if len(first.cells) == 4 and header is None:
        return [3, 0, 1, 2] if all(map(table.is_number, first.cells[:3])) else [0, 1, 2, 3]
    cause = "cannot tell which column is which; head them name,red,green,blue or name,hex."
    raise files.fault(path, cause)


def _rgb(path: Path, row: delimited.Row, channels: list[int]) -> tuple[int, ...]:
    cells = [row.cells[index] for index in channels]
    if len(cells) == 1:
        if not _HEX.fullmatch(cells[0]):
            cause = f"{files.quote(cells[0])} is not a colour; write it as #rrggbb."
            raise files.fault(path, cause, row.line)
        return ImageColor.getrgb("#" + cells[0].removeprefix("#"))
    values = []
    for cell in cells:
        try:
            value = float(cell.replace(",", "."))
        except ValueError:
            value = math.nan
        if not (value.is_integer() and 0 <= value <= 255):
            cause = f"{files.quote(cell)} is not a channel; use a whole number from 0 to 255."
            raise files.fault(path, cause, row.line)
        values.append(int(value))
    return tuple(values)
