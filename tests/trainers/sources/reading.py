"""Reads a source without a Trainer, which makes hundreds of resumes cheap."""

import itertools

from checkpointing.internal import Snapshot
from trainers import set_seed
from trainers.sources import open_source
from trainers.sources.batches import fingerprint


class Heard:
    def __init__(self):
        self.said, self.warnings = [], []
        self.say, self.warn = self.said.append, self.warnings.append
        self.data_has_changed = self.warnings.append

    def show_skip(self, unit, done, total):
        pass


class Record:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Run:
    """A program's start: it seeds, makes its data and perhaps resumes from a record."""

    def __init__(self, make, record=None):
        set_seed(0)
        self.heard = Heard()
        self.source = open_source(make(), 0, self.heard)
        if record:
            self.source.seek(record)
            self.source.batch_spec()

    def batches(self, count):
        batches = []
        while len(batches) < count:
            self.source.prepare()
            batches += self.source.take(count - len(batches))
        return batches

    def read(self, count):
        return [fingerprint(batch) for batch in self.batches(count)]

    def save(self):
        """The record, as a checkpoint gives it back."""
        record = Record(self.source.state_dict())
        Snapshot({"record": record}).restore()
        return record.state

    def read_and_save(self, count):
        """The batches, and the record before each."""
        pairs = [(self.save(), self.read(1)) for _ in range(count)]
        return list(itertools.chain(*(read for _, read in pairs))), [saved for saved, _ in pairs]
