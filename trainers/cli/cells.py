"""Values as other programs take them: in CSV, and in JSON."""

import csv
import io
import json
import math
from collections.abc import Collection, Iterable
from typing import Any


def csv_line(values: Iterable[Any]) -> str:
    """One row, without its line ending."""
    line = io.StringIO()
    csv.writer(line).writerow(map(_cell, values))
    return line.getvalue().removesuffix("\r\n")


def _cell(value: Any) -> Any:
    """Puts an apostrophe before text that a spreadsheet would take for a formula."""
    if isinstance(value, list | dict):
        return json.dumps(value)
    if not isinstance(value, str):
        return value
    formula = value.startswith(("\t", "\r")) or value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if formula else value


def for_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become "NaN", "Infinity" and "-Infinity"."""
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, dict):
        return {key: for_json(item) for key, item in value.items()}
    return list(map(for_json, value)) if isinstance(value, list) else value


def setting_column(name: str, taken: Collection[str]) -> str:
    """A setting's own name, unless another column has that."""
    return f"config.{name}" if name in taken else name
