import os
from pathlib import Path

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets, which is no part of the project."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("STEPKEEPER_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip("no public data sets here; STEPKEEPER_TEST_DATA names their folder")
    return folder
