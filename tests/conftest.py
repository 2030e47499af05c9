import os
from pathlib import Path

import pytest

from tests.support.s3 import s3  # noqa: F401

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


def pytest_make_parametrize_id(val, argname):
    """Keeps bytes out of test ids: gzip stamps them with the time, and all workers must agree."""
    return argname if isinstance(val, bytes) else None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Gives all S3 tests to one worker, as the server is slow to start."""
    for item in items:
        if "s3" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("s3"))


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets, which is no part of the project."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("STEPKEEPER_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip("no public data sets here; STEPKEEPER_TEST_DATA names their folder")
    return folder
