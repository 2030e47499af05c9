"""Plain values come back with their types, wherever a state holds them."""

import datetime
import enum
import random
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

from checkpointing.internal import is_plain
from tests.checkpointing.helpers import Box, load, save


class Color(enum.Enum):
    RED = "r"


EAST = datetime.timezone(datetime.timedelta(hours=2))
KEYS = [
    *(None, True, 2.5, b"\0", "$a", (1, "a"), frozenset([1]), 1j, Color.RED, Path("a/b")),
    *(np.float32(1.5), np.float64(3), np.int8(4), np.str_("é"), np.bytes_(b"b")),
    np.datetime64("2020-01-02"),
    datetime.date(2020, 1, 2),
    datetime.time(1, 2, 3, 4),
    datetime.datetime(2020, 1, 2, 3, 4, 5, 6, fold=1),
    datetime.datetime(2020, 1, 2, tzinfo=EAST),
    datetime.timedelta(-3, 2, 1),
]


def values():
    return [
        *KEYS,
        dict.fromkeys(KEYS, 1),
        *(Counter("aab"), OrderedDict(b=1, a=2), deque([1], 3), {1, 2}, tf.constant([1.5])),
        *(defaultdict(factory, a=factory()) for factory in (list, set, dict, int, float)),
    ]


@pytest.mark.parametrize("repeats", [1, 40], ids=["one by one", "by columns"])
def test_plain_values_keep_their_types_in_a_state_dict_and_in_a_record(tmp_path, repeats):
    saved = values() * repeats
    save(tmp_path, {"box": Box(all=saved), "record": SimpleNamespace(all=saved)})
    box, record = Box(), SimpleNamespace()
    load(tmp_path, {"box": box, "record": record})
    assert all(map(is_plain, values()))
    for restored in (box.contents["all"], record.all):
        assert list(map(repr, restored)) == list(map(repr, saved))


def test_what_would_not_come_back_as_it_is_is_not_plain():
    loop = []
    loop.append(loop)
    others = [object(), len, Box(), random.Random(), tf.Variable(1), tf.constant("a"), loop]
    assert not any(is_plain(value) or is_plain({"a": [value]}) for value in others)
