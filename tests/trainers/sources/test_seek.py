"""A source gets back to any position, in a new process or in the same one."""

import pytest

from tests.trainers.sources.jobs import EXACT, JOBS, cases, endless
from tests.trainers.sources.reading import Run
from trainers import TrainingError


@pytest.mark.parametrize("name", cases(JOBS))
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
