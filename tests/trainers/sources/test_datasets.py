"""What is particular to `tf.data`: shuffles, saved iterators, noise and caches."""

import errno
import fcntl
import gc
import math
import os
import signal
import socket
import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.jobs import exit_code, forked, wait_until
from tests.support.toy import rows, shuffled
from tests.trainers.sources import jobs
from tests.trainers.sources.reading import Run
from trainers import TrainingError, set_seed
from trainers.run.record import _upgrade_position
from trainers.sources import dataset_reader, pipeline, readers, repairs, tf_internals
from trainers.sources.batches import fingerprint

Dataset = tf.data.Dataset


@pytest.fixture
def mark_always(monkeypatch):
    monkeypatch.setattr(readers, "MARK_SHARE", math.inf)


@pytest.mark.parametrize(
    "make",
    [lambda: Dataset.range(9).shuffle(9), lambda: Dataset.random(None, True)],
    ids=["shuffle", "random"],
)
def test_the_count_of_a_shuffle_can_be_read_and_set(make):
    set_seed(0)
    stage = make()
    orders = [list(stage.take(9).as_numpy_iterator()) for _ in range(3)]
    counter = tf_internals.ShuffleCounter(stage)

    assert counter.get() == 8
    for epoch in (2, 0, 1):
        counter.set(2 * epoch)
        assert list(stage.take(9).as_numpy_iterator()) == orders[epoch]


@pytest.mark.parametrize(
    "name", ["shuffled twice", "cached between shuffles", "repeated twice", "captured", "sampled"]
)
def test_epochs_come_as_in_a_plain_loop(name):
    set_seed(0)
    data = jobs.JOBS[name][0]()
    plain = [fingerprint(batch) for _ in range(3) for batch in data]

    assert Run(jobs.JOBS[name][0]).read(len(plain)) == plain


@pytest.mark.parametrize("name", ["shuffled", "peeked", "repeated twice", "generator map"])
def test_a_position_of_format_1_goes_on_as_a_plain_loop_does(name):
    def make():
        data = jobs.JOBS[name.replace("peeked", "shuffled")][0]()
        if name == "peeked":
            next(iter(data))
        return data

    set_seed(0)
    data, plain = make(), []
    variables = pipeline.Pipeline(data).variables
    for epoch in range(4):
        if epoch == 2:
            values = [variable.numpy() for variable in variables]
        plain += map(fingerprint, data)

    for taken, coming in ((3, plain[13]), (5, None)):
        position = {"epoch": 2, "taken": taken, "first": plain[10], "next": coming}
        saved = {"position": position, "start_values": values}
        run = Run(make, _upgrade_position(saved) | {"step": 10 + taken})
        assert run.read(10 - taken) == plain[10 + taken :]
        assert not run.heard.warnings


def in_a_branch(x):
    return tf.cond(tf.size(x) > 0, tf.function(lambda: jobs.noise(x)), lambda: x)


@pytest.mark.parametrize("noise", [jobs.noise, in_a_branch])
def test_a_random_map_has_other_noise_in_each_epoch(noise):
    zeros = Dataset.from_tensor_slices(np.zeros((2, 3), np.float32))

    for make in (lambda: zeros.map(noise), lambda: zeros.map(noise).repeat()):
        assert len(set(Run(make).read(8))) == 8
    assert len(set(Run(lambda: zeros.map(noise).cache()).read(8))) == 2


@pytest.mark.parametrize("name", ["shuffled", "cached between shuffles", "repeated twice"])
def test_renewing_the_noise_leaves_shuffles_and_caches_alone(name):
    make = jobs.JOBS[name][0]

    assert Run(lambda: make().map(lambda x: x + 0 * jobs.noise(x))).read(15) == Run(make).read(15)


def with_table(calls):
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1], [0.0]), 0.0)
    return zeros().map(lambda x: jobs.noise(x) + table.lookup(tf.constant(1)), calls)


def zeros():
    return Dataset.from_tensor_slices(np.zeros((6, 4, 4, 1), "float32"))


def flips_alike(x):
    steps = x + tf.range(4.0)[:, None]
    image, mask = (tf.image.random_flip_left_right(steps, seed=3) for _ in range(2))
    return jobs.noise(x) + 100 * tf.reduce_sum(tf.abs(image - mask))


NOISY = {
    "too large to copy": lambda: zeros().map(jobs.noise),
    "with a table": lambda: with_table(None),
    "parallel, with a table": lambda: with_table(4),
    "a Keras layer": lambda: zeros().map(keras.layers.RandomBrightness((0.1, 0.9), (0, 1)), 4),
    "a tf.function": lambda: zeros().map(tf.function(jobs.noise), tf.data.AUTOTUNE),
    "one seed for two ops": lambda: zeros().map(flips_alike, 4),
    "repeated": lambda: zeros().map(jobs.noise, 4).repeat(),
}


@pytest.mark.parametrize("name", NOISY)
def test_each_element_of_each_epoch_gets_its_own_noise_in_every_run(name, monkeypatch):
    monkeypatch.setattr(pipeline, "COPY_BYTES", 100)
    run = Run(NOISY[name])
    batches, records = run.read_and_save(18)

    assert len(set(batches)) == 18
    assert Run(NOISY[name], records[8]).read(10) == batches[8:]
    assert max(np.abs(batch).max() for batch in run.batches(6)) < 50
    assert run.heard.warnings == []
    stages = run.source.epochs.pipeline.stages
    assert any(stage.is_parallel for stage in stages) == (name not in list(NOISY)[:2])


def test_a_map_keeps_the_python_values_that_it_was_made_with():
    def make():
        data = zeros()
        for shift in (100, 1000):
            data = data.map(lambda x: jobs.noise(x) + shift, 4)  # noqa: B023
        return data

    assert np.mean(Run(make).batches(6)) == pytest.approx(1100, abs=5)
    assert Run(make).read(12) == Run(make).read(12)


@pytest.mark.parametrize("augments", [False, True])
@pytest.mark.parametrize(("stop", "most"), [(52, 0), (50, 2)])
def test_a_resume_reads_nothing_of_finished_epochs(augments, stop, most):
    """At an epoch's end it looks at that epoch's first batch, to check the data."""
    read = []

    def counted():
        scale = tf.Variable(1.0)  # A pipeline with a variable gets no prefetch added.
        data = shuffled().map(jobs.generator_noise() if augments else lambda x: x * scale)
        return data.filter(lambda _: tf.numpy_function(lambda: not read.append(1), [], tf.bool))

    run = Run(counted)
    run.read(stop)
    read.clear()
    resumed = Run(counted, run.save())
    assert not read, "a finished run pays nothing"
    resumed.source.prepare()

    assert len(read) <= stop % 5 + 1 + most


def test_a_file_cache_that_a_killed_run_left_unfinished_is_written_again(tmp_path):
    def make():
        return shuffled().cache(str(tmp_path / "cache"))

    first = Run(make)
    batches = first.read(2)
    record, left = first.save(), {path: path.read_bytes() for path in tmp_path.iterdir()}
    del first
    (tmp_path / "cache_0.lockfile").touch()
    for path, content in left.items():
        path.write_bytes(content)

    batches += Run(make, record).read(8)

    assert batches == Run(shuffled).read(5) * 2
    assert (tmp_path / "cache.index").exists()


def without_flock(patch, code, host):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    patch(fcntl, "flock", flock)
    patch(socket, "gethostname", lambda: host)
    patch(repairs, "LEASE_SECONDS", 2)


def cached(folder):
    return Dataset.range(5000).cache(str(folder / "cache"))


def fill_part_of_a_cache(folder, code):
    without_flock(setattr, code, "another machine")
    run = Run(lambda: cached(folder))
    run.read(2)
    (folder / "started").touch()
    time.sleep(3600)


@pytest.mark.slow
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_without_flock_a_cache_is_left_to_a_live_job_and_taken_from_a_dead_one(
    code, tmp_path, monkeypatch
):
    with forked(fill_part_of_a_cache, tmp_path, code) as process:
        without_flock(monkeypatch.setattr, code, "this machine")
        wait_until((tmp_path / "started").exists)
        theirs = {*tmp_path.glob("cache_0.*")}
        with pytest.raises(TrainingError, match="Another job is writing the cache"):
            Run(lambda: cached(tmp_path)).read(1)
        gc.collect()
        assert {*tmp_path.glob("cache_0.*")} == theirs
        process.kill()
        assert exit_code(process) == -signal.SIGKILL

    assert Run(lambda: cached(tmp_path)).batches(5001)[-2:] == [4999, 0]
    assert (tmp_path / "cache.index").exists()


def lines(folder, count):
    (folder / "lines").write_text("".join(f"{i}\n" for i in range(count)))
    return tf.data.TextLineDataset(str(folder / "lines")).batch(2)


@pytest.mark.parametrize("stop", [5, 7, 10])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda n, _: Dataset.range(n).batch(2), "had 5 batches in an epoch, and now has 6"),
        (
            lambda n, _: Dataset.range(n // 2 + 4).batch(2),
            "made from 9 elements, and is now made from 10",
        ),
        (lambda n, _: Dataset.range(n, n + 10).batch(2), "gives other batches"),
        (lambda n, folder: lines(folder, n), "had 5 batches in an epoch, and now has 6"),
        (lambda n, _: list(range(n // 2)), "had 5 batches in an epoch, and now has 6"),
    ],
    ids=["longer", "one more row", "other rows", "longer file", "longer list"],
)
def test_changed_data_is_noticed_at_and_after_an_epochs_end(make, message, stop, tmp_path):
    run = Run(lambda: make(10, tmp_path))
    run.read(stop)
    resumed = Run(lambda: make(12, tmp_path), run.save())
    resumed.read(7)

    (warning,) = resumed.heard.warnings
    assert message in warning
    assert "set_seed" not in warning


def numbers(count=7):
    return Dataset.range(count).shuffle(4)


def files(folder, reader, calls=None):
    for shard in range(3):
        with tf.io.TFRecordWriter(str(folder / f"{shard}.records")) as writer:
            for row in range(4):
                writer.write(f"{shard}{row}".encode())
        (folder / f"{shard}.text").write_text("".join(f"{shard}{row}\n" for row in range(4)))
    kind = "records" if reader is tf.data.TFRecordDataset else "text"
    return Dataset.list_files(str(folder / f"*.{kind}")).interleave(reader, 2, 1, calls)


def fixed(name):
    return tf.data.FixedLengthRecordDataset(name, 3)


def ramps():
    return numbers().map(lambda n: tf.range(n + 1))


ENDLESS = {
    "records": lambda f: files(f, tf.data.TFRecordDataset, 2).shuffle(3).repeat().batch(2),
    "partial batch": lambda _: numbers().batch(3).repeat().prefetch(4),
    "lines": lambda f: files(f, tf.data.TextLineDataset).repeat().batch(2, num_parallel_calls=2),
    "fixed": lambda f: files(f, fixed).skip(1).take(9).shard(2, 0).repeat(),
    "two shuffles": lambda _: numbers(12).shuffle(2).repeat().map(tf.square, 2),
    "padded": lambda _: ramps().filter(lambda x: tf.size(x) != 3).padded_batch(2).repeat(),
    "ragged": lambda _: ramps().repeat().ragged_batch(2),
    "buckets": lambda _: ramps().repeat().bucket_by_sequence_length(tf.size, [4], [2, 2]),
    "flat": lambda _: numbers().flat_map(Dataset.range).batch(4).unbatch().repeat(),
    "zipped": lambda _: Dataset.zip(numbers().repeat(), Dataset.from_tensors(1).repeat()),
    "sampled": lambda _: Dataset.sample_from_datasets([numbers().repeat(), numbers(5).repeat()]),
    "options": lambda _: jobs.with_options(numbers().repeat(), private_threadpool_size=1),
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (index > 1))
        for index, name in enumerate(ENDLESS)
    ],
)
def test_a_saved_iterator_equals_replay_at_every_position(name, tmp_path, mark_always):
    def make():
        return ENDLESS[name](tmp_path)

    batches, records = Run(make).read_and_save(30)
    marked = 0
    for stop in range(1, 17):
        resumed = Run(make, records[stop])
        assert resumed.read(30 - stop) == batches[stop:], stop
        assert not resumed.heard.warnings + resumed.heard.said
        marked += bool(records[stop]["source"]["marks"])

    assert marked >= 6


def test_every_stage_that_is_said_to_be_saved_exactly_is_in_that_test(tmp_path):
    pipelines = [pipeline.Pipeline(make(tmp_path)) for make in ENDLESS.values()]
    stages = [stage for one in pipelines for stage in one.stages]
    inner = {node.op.partition("Dataset")[0] for stage in stages for node in stage.nodes}

    assert not pipeline.SAVED_EXACTLY - {stage.name for stage in stages} - inner


def test_an_endless_dataset_is_not_read_again(mark_always, monkeypatch):
    def make():
        # No mark is made while a shuffle has just run out, and threads decide when that is.
        return rows().repeat().shuffle(22).batch(5)

    run = Run(make)
    run.read(41)
    record = run.save()
    coming = run.read(3)
    monkeypatch.setattr(dataset_reader.DatasetReader, "_skip", None)

    assert Run(make, record).read(3) == coming


def test_an_older_iterator_and_a_short_replay_do_when_saves_are_frequent(monkeypatch):
    monkeypatch.setattr(readers, "MARK_SHARE", 1e-9)
    batches, records = Run(lambda: rows().shuffle(9).repeat()).read_and_save(30)

    assert [mark["index"] for mark in records[25]["source"]["marks"]] == [1]
    assert Run(lambda: rows().shuffle(9).repeat(), records[25]).read(5) == batches[25:]


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: shuffled().repeat().map(jobs.noise), "a map in it draws random numbers"),
        (lambda: shuffled().repeat().map(jobs.numpy_noise), "it runs Python"),
        (lambda: shuffled().concatenate(shuffled()).repeat(), "its Concatenate stage"),
        (lambda: rows().shuffle(200_000).batch(5).repeat(), "more than 16 MiB"),
    ],
)
def test_an_endless_dataset_that_replays_says_why(make, reason):
    run = Run(make)
    batches, records = run.read_and_save(12)
    del run  # Its threads would draw from np.random too.
    resumed = Run(make, records[7])

    assert resumed.read(5) == batches[7:]
    assert reason in resumed.heard.said[0]
    assert not resumed.heard.warnings


STAGES = {
    "shuffle": lambda data: data.shuffle(5),
    "fixed shuffle": lambda data: data.shuffle(5, reshuffle_each_iteration=False),
    "cache": lambda data: data.cache(),
    "repeat twice": lambda data: data.repeat(2),
    "repeat": lambda data: data.repeat(),
    "take": lambda data: data.take(4),
    "skip": lambda data: data.skip(1),
    "prefetch": lambda data: data.prefetch(3),
    "batch": lambda data: data.batch(2).map(lambda x: x[0] + 2 * x[-1]),
    "rebatch": lambda data: data.batch(3).unbatch(),
    "filter": lambda data: data.filter(lambda x: x[0] < 1.5),
    "noise": lambda data: data.map(jobs.noise),
    "parallel noise": lambda data: data.map(jobs.noise, 2),
    "generator noise": lambda data: data.map(jobs.generator_noise()),
    "numpy noise": lambda data: data.map(jobs.numpy_noise),
    "parallel map": lambda data: data.map(tf.negative, 2),
    "concatenate": lambda data: data.concatenate(rows().take(3).shuffle(3)),
    "concatenate itself": lambda data: data.concatenate(data),
    "zip": lambda data: Dataset.zip(data, rows().shuffle(9).repeat()).map(tf.add),
    "interleave": lambda data: data.interleave(lambda x: Dataset.from_tensors(x).repeat(2), 2),
}


@settings(
    max_examples=int(os.environ.get("STEPKEEPER_PIPELINES", 8)),
    deadline=None,
    derandomize=True,
    database=None,
    phases=["generate"],
    suppress_health_check=list(HealthCheck),
)
@given(st.lists(st.sampled_from(sorted(STAGES)), min_size=2, max_size=5), st.integers(1, 20))
@pytest.mark.long
def test_no_random_pipeline_differs_in_silence(names, stop):
    def make():
        data = rows().take(8)
        for name in names:
            data = STAGES[name](data)
        return data.concatenate(rows().take(1)) if "filter" in names or "skip" in names else data

    unbroken = Run(make)
    batches, records = unbroken.read_and_save(32)
    ends = [i for i, record in enumerate(records) if i and record["position"]["ended"]]
    for position in {stop, *ends[:2]}:
        resumed = Run(make, records[position])
        same = resumed.read(32 - position) == batches[position:]
        told = unbroken.heard.warnings
        assert same or told, position
        assert told or not resumed.heard.warnings, "a false alarm"
