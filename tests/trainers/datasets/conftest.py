import pytest


@pytest.fixture
def write(tmp_path):
    """Writes text or bytes to a file in the test's folder, and returns its path."""

    def write(content, name="data.txt"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def refusal():
    """Calls a reader that must refuse, and returns its message, which must be one line."""

    def refusal(reader, *args):
        with pytest.raises((ValueError, OSError)) as caught:
            reader(*args)
        assert "\n" not in str(caught.value)
        return str(caught.value)

    return refusal
