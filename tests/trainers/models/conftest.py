import functools

import pytest
import tensorflow as tf

from tests.trainers.models import cases
from trainers import models


@pytest.fixture(scope="session")
def unbroken_runs(tmp_path_factory):
    return functools.cache(lambda name: cases.train(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def trained(unbroken_runs):
    """Gives a model's `Unbroken` run, which is trained once for all tests. They only read it."""
    # As the command does. It changes some kernels, so it must not come between two builds.
    tf.config.experimental.enable_op_determinism()
    return unbroken_runs


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Sends the tests that share a run to one worker."""
    for item in items:
        if item.path.parent.name == "models" and "trained" in item.fixturenames:
            in_file = item.path.stem.removeprefix("test_")
            name = in_file if in_file in models.MODELS else item.callspec.params["name"]
            item.add_marker(pytest.mark.xdist_group(name))
