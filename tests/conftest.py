import gc
import os
import sys
from pathlib import Path

import pytest

from tests.support.s3 import s3  # noqa: F401

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


def pytest_make_parametrize_id(val, argname):
    """Keeps bytes out of test ids: gzip stamps them with the time, and all workers must agree."""
    return argname if isinstance(val, bytes) else None


def pytest_addoption(parser):
    parser.addoption(
        "--slow", action="store_true", help="also run the tests that are marked slow or long"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "s3" in item.fixturenames:  # All go to one worker, as the server is slow to start.
            item.add_marker(pytest.mark.xdist_group("s3"))
            item.add_marker(pytest.mark.slow)
    if not config.getoption("slow"):
        slow = {x for x in items if x.get_closest_marker("slow") or x.get_closest_marker("long")}
        items[:] = [item for item in items if item not in slow]
        config.hook.pytest_deselected(items=slow)


@pytest.fixture(autouse=True)
def _determinism_off_again():
    """The command turns op determinism on for its whole process."""
    yield
    if config := sys.modules.get("tensorflow.python.framework.config"):
        config.disable_op_determinism()


@pytest.fixture(autouse=True, scope="module")
def _small_heap():
    """Each collection, and each audit of an eager step, would walk all of TensorFlow's objects."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets, which is no part of the project."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("STEPKEEPER_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip("no public data sets here; STEPKEEPER_TEST_DATA names their folder")
    return folder
