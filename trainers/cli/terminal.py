"""Keeps control characters and URL passwords out of all that the command prints.

Names and texts come from files that anyone may have written, and a terminal obeys the escape
sequences in them.
"""

import contextlib
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TextIO

from summaries import mask_urls

# All controls but tab and newline, those that reorder text, and bytes that were not text.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: str) -> str:
    """Returns `text` with its control characters spelled out and its URLs' passwords masked."""
    return _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], mask_urls(text))


def one_line(name: str) -> str:
    """Like `harmless`, and also spells out tabs and newlines, which could fake a row."""
    return harmless(name).replace("\t", r"\t").replace("\n", r"\n")


def print_table(rows: Iterable[Sequence[str]]) -> None:
    """Prints plain columns, so that no cell is wrapped or cut and `grep` finds them all."""
    cells = [list(map(one_line, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


class _Filter:
    """A text stream that makes what is written to it harmless."""

    def __init__(self, stream: TextIO) -> None:
        # rich writes to a stream's attribute of this name, so its own colours and bars get through.
        self.rich_proxied_file = stream

    def write(self, text: str) -> int:
        self.rich_proxied_file.write(harmless(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.rich_proxied_file, name)


@contextlib.contextmanager
def filtered(enabled: bool = True) -> Iterator[None]:
    """Filters standard output and error. Turn it off where a library draws on the terminal."""
    streams = [getattr(each, "rich_proxied_file", each) for each in (sys.stdout, sys.stderr)]
    out, err = (_Filter(each) if enabled and each else each for each in streams)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        yield
