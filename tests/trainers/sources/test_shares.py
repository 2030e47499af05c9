"""Workers that divide a dataset's files. Threads stand in for them here, and take turns."""

import collections
import functools
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from checkpointing.internal import Snapshot
from tests.trainers.sources.reading import Heard, Record
from trainers import set_seed
from trainers.engine.replicas import first_row
from trainers.sources import open_source

Dataset, Policy = tf.data.Dataset, tf.data.experimental.AutoShardPolicy
LENGTHS = [17, 3, 9, 6, 11]
ROWS, BATCH = sum(LENGTHS), 7


class Worker:
    """One worker's source, as a program's start makes it."""

    own_rows = None

    def __init__(self, rank, count, exchange):
        self.rank, self.has_peers, self._count = rank, count > 1, count
        self.exchange = functools.partial(exchange, rank)
        self.heard = Heard()

    def highest(self, *values):
        return tuple(map(max, zip(*self.exchange(values), strict=True)))

    def open(self, make, record=None):
        set_seed(0)
        self.source = open_source(make(), 0, self.heard, self)
        if record:
            self.source.seek(record)
            self.source.batch_spec()

    def step(self):
        """The global batch as the replicas put it together, each from its own worker's rows."""
        self.source.prepare()
        (batch,) = self.source.take(1)
        start, stop = (first_row(self.rank + i, self._count, len(batch)) for i in (0, 1))
        return np.concatenate(self.exchange(batch[start:stop].numpy())).tolist()

    def epoch(self):
        batches = [self.step()]
        while not self.source.between_epochs:
            batches.append(self.step())
        return batches

    def save(self):
        record = Record(self.source.state_dict())
        Snapshot({"record": record}).restore()
        return record.state


def job(count, program):
    """The chief's result of a function of the `Worker`."""
    turn, barrier, board = threading.Lock(), threading.Barrier(count), [None] * count

    def exchange(rank, value):
        board[rank] = value
        turn.release()
        try:
            barrier.wait(120)
            values = list(board)
            barrier.wait(120)
        finally:
            turn.acquire()
        return values

    def run(rank):
        with turn:
            return program(Worker(rank, count, exchange))

    with ThreadPoolExecutor(count) as pool:
        chief, *_ = pool.map(run, range(count))
    return chief


def read(make, count, steps=None, record=None):
    """An epoch or some steps, the record after them, and the warnings."""

    def program(worker):
        worker.open(make, record)
        batches = [worker.step() for _ in range(steps)] if steps else worker.epoch()
        return batches, worker.save(), worker.heard.warnings

    return job(count, program)


def flat(batches):
    return list(itertools.chain(*batches))


@pytest.fixture
def files(tmp_path):
    """Text files of unequal lengths, whose lines are the numbers of their rows."""
    paths = [tmp_path / f"{number}.txt" for number in range(len(LENGTHS))]
    for path, rows in zip(paths, np.split(np.arange(ROWS), np.cumsum(LENGTHS)), strict=False):
        path.write_text("".join(f"{row}\n" for row in rows))
    return list(map(str, paths))


def number(line):
    return tf.strings.to_number(line)


def numbers(files, **options):
    return tf.data.TextLineDataset(files, **options).map(number)


def interleaved(files):
    def without_header(path):
        return tf.data.TextLineDataset(path).skip(1)

    return Dataset.list_files(files).interleave(without_header, 2, num_parallel_calls=2).map(number)


def by_policy(dataset, policy):
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = policy
    return dataset.with_options(options)


def in_python(row):
    return tf.ensure_shape(tf.numpy_function(np.negative, [row], tf.float32), [])


def counted(rows):
    count = tf.Variable(0.0)
    return rows.map(lambda row: count.assign_add(1.0))


def centred(batch):
    return batch - tf.reduce_mean(batch)


def lengths_of(files):
    paths = Dataset.from_tensor_slices(files * 4)
    return paths.map(lambda path: tf.strings.length(tf.io.read_file(path)))


SPLIT = {
    "lines": lambda x: numbers(x).batch(BATCH),
    "interleaved": lambda x: interleaved(x).shuffle(20).batch(BATCH).prefetch(2),
    "filtered and cached": lambda x: numbers(x).filter(lambda n: n % 3 > 0).cache().batch(BATCH),
    "parsed by batch": lambda x: tf.data.TextLineDataset(x).batch(BATCH).map(number),
    "twice, then batches": lambda x: numbers(x).shuffle(9).repeat(2).batch(BATCH),
    "batches, twice": lambda x: numbers(x).batch(BATCH).repeat(2),
    "a file for each row": lambda x: lengths_of(x).batch(BATCH),
    "Python, on demand": lambda x: by_policy(numbers(x).map(in_python).batch(BATCH), Policy.FILE),
}
WHOLE = {
    "take": lambda x: numbers(x).take(30).batch(BATCH),
    "skip": lambda x: numbers(x).skip(1).batch(BATCH),
    "take of batches": lambda x: numbers(x).batch(BATCH).take(3),
    "enumerate": lambda x: numbers(x).enumerate().map(lambda i, n: i).batch(BATCH),
    "zip": lambda x: Dataset.zip(numbers(x), numbers(x[::-1])).map(tf.subtract).batch(BATCH),
    "windows": lambda x: numbers(x).batch(2, drop_remainder=True).batch(BATCH),
    "one file": lambda x: numbers(x[:1]).batch(BATCH),
    "a share without rows": lambda x: numbers(x[:2]).filter(lambda n: n < 17).batch(BATCH),
    "a counter": lambda x: counted(numbers(x)).batch(BATCH),
    "Python": lambda x: numbers(x).map(in_python).batch(BATCH),
    "a map of whole batches": lambda x: numbers(x).batch(BATCH).map(centred),
    "policy OFF": lambda x: by_policy(numbers(x).batch(BATCH), Policy.OFF),
    "policy DATA": lambda x: by_policy(numbers(x).batch(BATCH), Policy.DATA),
}


@pytest.mark.parametrize("name", SPLIT)
def test_an_epoch_of_shares_has_the_rows_and_the_batch_sizes_of_the_dataset(name, files):
    make = functools.partial(SPLIT[name], files)
    expected = [batch.numpy().tolist() for batch in make()]

    batches, record, warnings = read(make, 3)

    assert record["source"]["kind"] == "split by file"
    assert sorted(flat(batches)) == sorted(flat(expected))
    assert list(map(len, batches)) == list(map(len, expected))
    assert not warnings


@pytest.mark.parametrize("name", WHOLE)
def test_a_dataset_whose_meaning_could_change_is_read_whole(name, files):
    make = functools.partial(WHOLE[name], files)

    batches, _, warnings = read(make, 2)

    assert batches == [batch.numpy().tolist() for batch in make()]
    assert not warnings


def test_a_split_that_is_demanded_and_would_be_wrong_is_declined_with_the_reason(files):
    _, record, (warning,) = read(lambda: by_policy(WHOLE["take"](files), Policy.FILE), 2)

    assert record["source"]["kind"] == "batches"
    assert "its Take stage" in warning


def test_files_that_the_user_has_divided_are_not_divided_again(files):
    def program(worker):
        worker.open(lambda: numbers(files).filter(lambda n: n % 2 == worker.rank).batch(BATCH))
        return worker.epoch()

    assert sorted(flat(job(2, program))) == list(range(ROWS))


@pytest.mark.parametrize("drop_remainder", [False, True])
def test_unequal_shares_of_an_endless_dataset_give_each_row_once_a_pass(files, drop_remainder):
    def make():
        return numbers(files).shuffle(9).repeat().batch(BATCH, drop_remainder)

    batches = read(make, 2, steps=ROWS // 2)[0]

    assert {*map(len, batches)} == {BATCH}
    for steps in range(1, len(batches)):
        uses = collections.Counter(flat(batches[:steps]))
        assert max(uses.values()) - min(uses[row] for row in range(ROWS)) <= 1


def test_only_the_global_remainder_is_dropped(files):
    batches = read(lambda: numbers(files).batch(BATCH, drop_remainder=True), 3)[0]

    assert list(map(len, batches)) == [BATCH] * (ROWS // BATCH)
    assert len({*flat(batches)}) == ROWS - ROWS % BATCH


def test_a_share_interleaves_its_files_as_the_dataset_does(files):
    (batch,), *_ = read(lambda: numbers(files, num_parallel_reads=5).batch(6), 2, steps=1)

    assert batch == [0, 20, 35, 17, 29, 18]


def noisy(files, kind):
    layer = keras.layers.GaussianNoise(1.0)
    draw = {"op": lambda n: tf.random.normal([]), "layer": lambda n: layer(0 * n, training=True)}
    return numbers(files).map(draw[kind]).batch(BATCH)


@pytest.mark.parametrize("kind", ["op", "layer"])
def test_no_two_shares_or_epochs_draw_the_same_noise(files, kind):
    def program(worker):
        worker.open(lambda: noisy(files, kind))
        return flat(worker.epoch() + worker.epoch()), worker.save()

    draws, record = job(2, program)

    assert record["source"]["kind"] == "split by file"
    assert len({*draws}) == 2 * ROWS


def test_a_later_call_gets_other_orders(files):
    def after(steps, worker):
        worker.open(lambda: numbers(files).shuffle(ROWS).batch(BATCH))
        worker.source.skip_orders(steps)
        return worker.epoch()

    assert job(2, functools.partial(after, 0)) != job(2, functools.partial(after, 7))


RESUMED = {
    "interleaved": SPLIT["interleaved"],
    "listed": lambda x: numbers(Dataset.list_files(x), num_parallel_reads=-1).batch(BATCH),
    "endless": lambda x: numbers(x).shuffle(9).repeat().batch(BATCH),
    "full batches, twice": lambda x: numbers(x).shuffle(9).batch(BATCH, True).repeat(2),
    "noise": lambda x: noisy(x, "layer"),
}


@pytest.mark.parametrize("name", RESUMED)
@pytest.mark.long
def test_any_number_of_workers_goes_on_from_any_step_with_the_same_batches(name, files):
    make = functools.partial(RESUMED[name], files)

    def program(worker):
        worker.open(make)
        return [(worker.step(), worker.save()) for _ in range(16)]

    batches, records = zip(*job(2, program), strict=True)

    for step, count in zip(range(13), itertools.cycle([2, 1, 2, 3]), strict=False):
        resumed, _, warnings = read(make, count, steps=3, record=records[step])
        assert (resumed, warnings) == (list(batches[step + 1 : step + 4]), [])


def test_a_run_that_began_with_all_the_files_goes_on_so(files):
    make = functools.partial(SPLIT["interleaved"], files)
    batches = read(make, 1, steps=10)[0]

    resumed, _, warnings = read(make, 2, steps=8, record=read(make, 1, steps=2)[1])

    assert (resumed, warnings) == (batches[2:], [])


def test_a_share_whose_rows_have_changed_is_reported(files):
    def make():
        layer = keras.layers.GaussianNoise(1.0)
        return numbers(files).map(lambda n: layer(n, training=True)).batch(BATCH)

    record = read(make, 2, steps=2)[1]
    Path(files[0]).write_text("1\n" * LENGTHS[0])

    assert read(make, 2, steps=1, record=record)[2] == ["the data gives other batches than before"]


def test_a_split_run_whose_data_can_no_longer_be_split_has_changed(files):
    record = read(lambda: SPLIT["lines"](files), 2, steps=2)[1]

    warnings = read(lambda: WHOLE["policy OFF"](files), 2, steps=1, record=record)[2]

    assert warnings == ["the data was split by file, and is now batches"]
