"""Deals the rest of an epoch out to another number of ranks."""

import itertools
from collections.abc import Sequence

import numpy as np

Plan = list[list[int]]
"""The rows of each batch that one rank reads in an epoch."""


def rows_left(plans: Sequence[Plan], taken: int, *, are_distinct: bool) -> list[int]:
    """The rows after the first `taken` batches, in the order in which the ranks would get to them.

    Args:
        are_distinct: A row that occurs twice is only there to give all ranks as many.
    """
    rests = (itertools.chain(*plan[taken:]) for plan in plans)
    rows = [row for each in itertools.zip_longest(*rests) for row in each if row is not None]
    if not are_distinct:
        return rows
    done = {row for plan in plans for batch in plan[:taken] for row in batch}
    return [row for row in dict.fromkeys(rows) if row not in done]


def deal(rows: list[int], rank: int, ranks: int, batch_size: int, *, drop_last: bool) -> Plan:
    """One rank's batches. All ranks get as many, and none is empty.

    The last two steps share their rows evenly, so that no batch is left with a single row. Rows are
    repeated only if there are fewer of them than ranks.
    """
    if drop_last:
        rows = rows[: len(rows) - len(rows) % (ranks * batch_size)]
    if not rows:
        return []
    rows = rows if len(rows) >= ranks else (rows * ranks)[:ranks]
    steps = min(-(-len(rows) // (ranks * batch_size)), len(rows) // ranks)
    own = rows[rank::ranks]
    full = max(steps - 2, 0)
    batches = [own[step * batch_size : (step + 1) * batch_size] for step in range(full)]
    return batches + [x.tolist() for x in np.array_split(own[full * batch_size :], steps - full)]
