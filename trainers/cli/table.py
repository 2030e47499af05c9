"""Prints columns: on one line for each row in a pipe, and within the width of a terminal."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from trainers.cli.terminal import one_line

_GAP = 2  # between two columns
_MOST_NAMED = 8


class Column(NamedTuple):
    title: str
    subtitle: str
    cells: list[str]

    @property
    def width(self) -> int:
        return max(map(cell_len, (self.title, self.subtitle, *self.cells)))


class Group(NamedTuple):
    """Columns that stay together. Where not all groups fit, those of a lower `rank` come first."""

    columns: list[Column]
    rank: int


def column(title: str, subtitle: str, values: Sequence[Any]) -> Column:
    cells = [f"{x:.5g}" if isinstance(x, float) else str(x) for x in values]
    return Column(one_line(title), one_line(subtitle), list(map(one_line, cells)))


def show(names: Column, groups: list[Group], *, everything: bool) -> None:
    """What does not fit into a terminal goes into further tables, or is only named."""
    if not sys.stdout.isatty():
        columns = itertools.chain.from_iterable(group.columns for group in groups)
        Console(width=1_000_000).print(_table([names, *columns]))
        return
    console = Console()
    left = min(names.width, console.width // 3)
    groups = [_with_one_title(group) for group in groups]
    shown = groups if everything else _foremost(groups, console.width - left)
    for number, block in enumerate(_blocks(shown, console.width - left)):
        table = _table([names, *block], skip_empty=bool(number))
        table.columns[0].max_width = left
        console.line(bool(number))
        console.print(table)
    if rest := [x.columns[0].title or x.columns[0].subtitle for x in groups if x not in shown]:
        more = f" and {len(rest) - _MOST_NAMED} more" * (len(rest) > _MOST_NAMED)
        console.print(
            Text(f"\nNot shown: {', '.join(rest[:_MOST_NAMED])}{more}. Use --tag or --all.")
        )


def _with_one_title(group: Group) -> Group:
    first, *others = group.columns
    return Group([first, *(each._replace(title="") for each in others)], group.rank)


def _needed(group: Group) -> int:
    return sum(_GAP + each.width for each in group.columns)


def _foremost(groups: list[Group], room: int) -> list[Group]:
    """All of rank 0, and of each further rank as many of the first as fit."""
    chosen, full = [], set()
    for group in sorted(groups, key=lambda group: group.rank):
        if not group.rank or (group.rank not in full and _needed(group) <= room):
            chosen.append(group)
            room -= _needed(group)
        else:
            full.add(group.rank)
    return [group for group in groups if group in chosen]


def _blocks(groups: list[Group], width: int) -> Iterator[list[Column]]:
    """Yields the columns of tables that each fit. Long text is folded, and no number is cut."""
    block: list[Column] = []
    room = width
    for group in groups:
        if block and _needed(group) > room:
            yield block
            block, room = [], width
        block += group.columns
        room -= _needed(group)
    yield block


def _table(columns: list[Column], skip_empty: bool = False) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for number, each in enumerate(columns):
        header = Text(f"{each.title}\n{each.subtitle}".lstrip("\n"))
        table.add_column(header, justify="right" if number else "left", overflow="fold")
    for row in zip(*(each.cells for each in columns), strict=True):
        if any(row[1:]) or not skip_empty:
            table.add_row(*map(Text, row))
    return table
