import shutil

import pytest

from checkpointing import Keep
from tests.support.toy import toy
from trainers import EarlyStopping


def make(logdir, **options):
    """Saves every 5 steps and keeps all. Eager steps spare the tests their tracing."""
    keep = Keep(last=9, best=1, metric="loss")
    hooks = [EarlyStopping("loss", 99)]
    return toy(logdir, keep=keep, hooks=hooks, **{"mode": "eager", "config": {"a": 1}} | options)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="package")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "parent"
    make(folder).train(steps=15)
    return folder


@pytest.fixture
def parent(trained, tmp_path):
    """A finished run with the checkpoints 5, 10 and 15."""
    return shutil.copytree(trained, tmp_path / "parent")
