"""A source gets back to any position, in a new process or in the same one."""

import threading

import numpy as np
import pytest

from tests.trainers.sources.jobs import EXACT, JOBS, Positioned, Sequence, cases, endless
from tests.trainers.sources.reading import Run
from trainers import TrainingError, set_seed
from trainers.sources.batches import fingerprint
from trainers.sources.observers import Passes


@pytest.mark.parametrize("name", cases(JOBS))
@pytest.mark.long
def test_each_job_is_exact_or_says_why_not(name):
    make, expected = JOBS[name]
    unbroken = Run(make)
    batches, records = unbroken.read_and_save(18)
    heard = []
    for stop in (3, 5, 12, 15):
        resumed = Run(make, records[stop])
        same = resumed.read(18 - stop) == batches[stop:]
        heard += (warnings := unbroken.heard.warnings + resumed.heard.warnings)
        assert same or warnings, stop

    assert [message for message in heard if expected not in message] == []
    assert bool(heard) == (expected != EXACT)


@pytest.mark.parametrize(
    "name", cases(name for name in JOBS if JOBS[name][1] == EXACT and name != "generator")
)
@pytest.mark.long
def test_seeking_backwards(name):
    run = Run(JOBS[name][0])
    batches, records = run.read_and_save(14)
    for stop in (12, 10, 3, 0, 7):
        run.source.seek(records[stop])
        assert run.read(14 - stop) == batches[stop:], stop

    assert not run.heard.warnings


def test_an_iterator_can_only_go_forwards():
    batches, records = Run(endless).read_and_save(9)
    run = Run(endless)
    run.source.prepare()
    for stop in (0, 2, 6):
        run.source.seek(records[stop])
        assert run.read(2) == batches[stop : stop + 2]

    with pytest.raises(TrainingError, match="can be read only once"):
        run.source.seek(records[3])


FINITE = [
    *("arrays", "shuffled", "shuffled, then cached", "repeated twice", "keras augmentation"),
    *("numpy map", "from_generator", "from a loader", "noisy loader", "PyDataset"),
    *("loader that shuffles in place", "loader that counts afterwards", "loader with a position"),
    *("PyDataset with a generator", "torch with a generator", "torchdata"),
]


@pytest.mark.parametrize("name", cases(FINITE))
def test_a_pass_of_evaluation_data_depends_on_its_number_alone(name):
    def read(*numbers):
        set_seed(0)
        passes, results = Passes(JOBS[name][0]()), []
        for number in numbers:
            with passes.reading(number) as batches:
                results.append([fingerprint(batch) for batch in batches.take(batches.room)])
            np.random.rand()
        return results

    in_turn = read(0, 1, 2, 3)
    numbers = [2, 2, 3, 0, 0, 3, 1]

    assert read(*numbers) == [in_turn[number] for number in numbers]
    assert (in_turn[0] == in_turn[1]) == ("cached" in name)


def test_a_loader_with_a_position_is_not_read_again():
    run = Run(Positioned)
    run.read(48)
    loader = Positioned()
    resumed = Run(lambda: loader, run.save())

    assert resumed.read(1) == run.read(1)
    assert loader.read == [(0, 0), (9, 3), (9, 4)]


def test_a_pydataset_is_read_by_its_workers_and_told_of_each_epoch():
    class Watched(Sequence):
        def __getitem__(self, index):
            threads.add(threading.get_ident())
            return super().__getitem__(index)

        def on_epoch_begin(self):
            calls.append("begin")

        def on_epoch_end(self):
            calls.append("end")

    threads, calls = set(), []
    Run(lambda: Watched(workers=2)).read(10)

    assert calls == ["begin", "end"] * 2
    assert threading.get_ident() not in threads
