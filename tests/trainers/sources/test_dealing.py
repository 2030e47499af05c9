"""The rest of an epoch, dealt out to another number of ranks."""

import itertools

import pytest

from trainers.sources.dealing import deal, rows_left


def test_only_a_sampler_that_pads_has_its_repeated_rows_left_out():
    plans = [[[0, 3], [6]], [[1, 4], [7]], [[2, 5], [0]]]

    assert rows_left(plans, 1, are_distinct=True) == [6, 7]
    assert rows_left(plans, 0, are_distinct=True) == list(range(8))
    assert rows_left(plans, 1, are_distinct=False) == [6, 7, 0]


@pytest.mark.parametrize("drop_last", [False, True])
def test_all_ranks_get_as_many_batches_and_each_row_comes_once(drop_last):
    for count, ranks, size in itertools.product(range(50), range(1, 6), range(1, 6)):
        rows = list(range(count))
        plans = [deal(rows, rank, ranks, size, drop_last=drop_last) for rank in range(ranks)]
        batches = [batch for plan in plans for batch in plan]
        dealt = sorted(row for batch in batches for row in batch)

        assert len(set(map(len, plans))) == 1
        if drop_last:
            assert all(len(batch) == size for batch in batches)
            assert dealt == rows[: count // (ranks * size) * ranks * size]
        else:
            assert all(1 <= len(batch) <= max(size, 2) for batch in batches)
            assert sorted(set(dealt)) == rows
            assert len(dealt) == (max(count, ranks) if count else 0)
